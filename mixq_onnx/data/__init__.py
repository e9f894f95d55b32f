"""Users' calibration and evaluation data, in any supported form, as checked feeds."""

from mixq_onnx.data.feeds import Feed, Feeds
from mixq_onnx.data.load import DataSource, load_feeds

__all__ = ["DataSource", "Feed", "Feeds", "load_feeds"]

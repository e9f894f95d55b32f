"""Two models side by side under Polygraphy's comparator, one sample at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import onnx
from polygraphy.backend.onnxrt import OnnxrtRunner
from polygraphy.comparator import Comparator
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from mixq_onnx.data import Feed, Feeds
from mixq_onnx.errors import MixQError
from mixq_onnx.execution.cpu import open_session, runtime_errors
from mixq_onnx.graph.model import Model


class CpuRunner(OnnxrtRunner):
    """Polygraphy's ONNX Runtime runner on our session options."""

    def __init__(self, model: Model, feeds: Feeds) -> None:
        super().__init__(lambda: open_session(model), name=model.name)
        self._ranks = {name: array.ndim for name, array in feeds[0].items()}

    def get_input_metadata_impl(self) -> Any:
        # The samples' shapes have been checked, and Polygraphy would take an unknown rank for a scalar.
        metadata = super().get_input_metadata_impl()
        for name, rank in self._ranks.items():
            metadata.add(name, metadata[name].dtype, [-1] * rank)
        return metadata


def _cuda_runner(model: Model, feeds: Feeds) -> Any:
    from mixq_onnx.execution.runners import cuda_runner

    return cuda_runner(_as_given(model), feeds)


def _trt_runner(model: Model, feeds: Feeds) -> Any:
    from mixq_onnx.execution.runners import trt_runner

    return trt_runner(_as_given(model), feeds)


def _as_given(model: Model) -> str | onnx.ModelProto:
    return str(model.files[0]) if model.files else model.to_proto()


BACKENDS: dict[str, Callable[[Model, Feeds], Any]] = {"ort": CpuRunner, "cuda": _cuda_runner, "trt": _trt_runner}


def run_together(runners: Sequence[Any], feeds: Feeds) -> Iterator[tuple[Feed, list[dict[str, np.ndarray]]]]:
    """Each feed with every runner's outputs, which last only until the next step."""
    # Polygraphy has no NumPy bfloat16. fp32 holds those values exactly.
    widened = (
        {name: array.astype(np.float32) if array.dtype.name == "bfloat16" else array for name, array in feed.items()}
        for feed in feeds
    )
    with closing(Comparator.run(runners, data_loader=widened, streaming=True)) as results:
        for index, feed in enumerate(feeds):
            with _quiet(f"{feeds.origin(index)}: the models can't run this sample"):
                outputs = [dict(iterations[0].items()) for iterations in next(results).values()]
            yield feed, outputs


@contextmanager
def _quiet(what: str) -> Iterator[None]:
    """Polygraphy logs every step, and prints an error as well as raising it."""
    try:
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1), runtime_errors(what):
            yield
    except PolygraphyException as error:
        raise MixQError(f"{what}: {error}") from error

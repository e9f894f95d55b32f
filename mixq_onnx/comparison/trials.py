"""Choosing and judging the trials, in which text is fed as padded batches and as a long row."""

import numpy as np

from mixq_onnx.comparison.report import Trial
from mixq_onnx.comparison.running import Outputs
from mixq_onnx.data import Feed, Feeds
from mixq_onnx.data.feeds import Sample
from mixq_onnx.data.inputs import Input, conform, is_float
from mixq_onnx.data.trials import Shapes, longest_trial
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import model_nodes
from mixq_onnx.metrics.outputs import Accumulator
from mixq_onnx.ops import Attention
from mixq_onnx.ops.builder import is_mixq
from mixq_onnx.sources.samples import Samples
from mixq_onnx.support.choices import announce
from mixq_onnx.support.errors import MixQError


def trials_for(given: Samples, graph: str, feeds: Feeds, quantized: Model, longest: int | None) -> list[Sample]:
    """Return the trials that fit the inputs of both models."""
    settings = given.source.settings
    pads_left = not any(map(_may_need_right_padding, (given.models[graph], quantized)))
    shapes = Shapes(longest_trial(settings) if longest is None else longest, pads_left)
    fitting = []
    for trial in given.trials(graph, feeds, shapes):
        try:
            conform(Feeds([trial], feeds.inputs)[0], [*map(Input.of, quantized.inputs)], trial.origin)
            fitting.append(trial)
        except MixQError as error:  # The quantized model may declare a fixed size.
            announce(f"Not tried: {error}")
    return fitting


def judge_trial(accumulator: Accumulator, name: str, feed: Feed, expected: Outputs, actual: Outputs) -> Trial:
    """Count a trial among the worst parts, unless it is beyond the source too."""
    if isinstance(expected, MixQError):
        return Trial(name, skipped=f"The source can't run it: {expected}")
    if _is_unsound(feed, expected):
        return Trial(name, skipped="The source gives NaN or infinity on it.")
    if isinstance(actual, MixQError):
        return Trial(name, failure=f"the source runs it, but not {actual}")
    accumulator.add(feed, expected, actual, name, is_trial=True)
    return Trial(name)


def _is_unsound(feed: Feed, outputs: Feed) -> bool:
    """Return whether the source would fail against itself. NaN at padded positions alone doesn't make it."""
    floats = ((name, x) for name, x in outputs.items() if isinstance(x, np.ndarray) and is_float(x.dtype))
    suspects = {name: values for name, values in floats if not np.isfinite(values).all()}
    itself = Accumulator()
    itself.add(feed, suspects, suspects)
    return any(output.problem for output in itself.result())


def _may_need_right_padding(model: Model) -> bool:
    """Return whether a model may take its mask for lengths. A file doesn't record the promise of `--right-padded`."""
    op_types = {node.op_type for node in model_nodes(model.proto)}
    is_native_export = "DequantizeLinear" in op_types and not any(map(is_mixq, op_types))
    return is_native_export or "GroupQueryAttention" in op_types or any(map(Attention.named, op_types))

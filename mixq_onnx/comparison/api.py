"""`mixq_onnx.compare`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from mixq_onnx.comparison.defaults import default_thresholds
from mixq_onnx.comparison.layers import LayerComparison
from mixq_onnx.comparison.metrics import Accumulator
from mixq_onnx.comparison.result import Comparison
from mixq_onnx.comparison.running import BACKENDS
from mixq_onnx.comparison.thresholds import Thresholds
from mixq_onnx.data import DataSource, load_feeds
from mixq_onnx.data.inputs import listed
from mixq_onnx.errors import MixQError
from mixq_onnx.files import StrPath
from mixq_onnx.graph.defaults import requiring
from mixq_onnx.graph.load import ModelSource, load_model
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.walk import model_nodes
from mixq_onnx.progress import Progress, silent


def compare(
    source: ModelSource,
    quantized: ModelSource,
    data: DataSource,
    *,
    backend: str = "ort",
    tokenizer: StrPath | None = None,
    samples: int | None = None,
    window: int | None = None,
    logits: str | Sequence[str] = (),
    layers: bool = False,
    min_cosine: float | None = None,
    min_snr: float | None = None,
    max_error: float | None = None,
    max_kl: float | None = None,
    min_top1: float | None = None,
    min_exact: float | None = None,
    progress: Progress = silent,
) -> Comparison:
    """Run both models on `backend`, and measure how their outputs differ.

    The models are paths or ModelProtos, and `data` a path or any iterable of feeds. The options are the flags of
    `mixq compare`. A missed threshold gives a result whose `passed` is false; bad input raises MixQError.
    """
    asked = Thresholds(min_cosine, min_snr, max_error, max_kl, min_top1, min_exact)
    if backend not in BACKENDS:
        raise MixQError(f"unknown backend '{backend}'. The backends are {listed(list(BACKENDS))}.")
    loaded = load_model(source), load_model(quantized)
    reference, candidate = map(prepare, loaded)
    logits = [logits] if isinstance(logits, str) else logits
    _check_interfaces(reference, candidate, logits)
    read = partial(load_feeds, tokenizer=tokenizer, samples=samples, window=window, progress=progress)
    feeds = read(data, reference.inputs, defaults=reference.defaults)
    # Every feed has these inputs, so no backend needs their defaults. TensorRT would take them for constants.
    reference, candidate = (replace(requiring(model, feeds.names), withheld=()) for model in (reference, candidate))
    by_layer = LayerComparison(reference, candidate) if layers else None
    if candidate.inputs != reference.inputs:
        load_feeds(feeds, candidate.inputs)  # It may have a narrower type, or a fixed size.

    progress("Comparing", 0, len(feeds))
    accumulator = Accumulator(reference.proto.graph.output, logits=logits)
    for done, (feed, (expected, actual)) in enumerate(BACKENDS[backend](reference, candidate, feeds), 1):
        accumulator.add(feed, expected, actual)
        progress("Comparing", done, len(feeds))
    outputs = accumulator.result()
    asked.check_applicable(outputs)
    thresholds = asked.over(default_thresholds({node.op_type for node in model_nodes(candidate.proto)}))
    return Comparison(
        source=reference.name,
        quantized=candidate.name,
        source_bytes=loaded[0].size_on_disk,
        quantized_bytes=loaded[1].size_on_disk,
        backend=backend,
        samples=len(feeds),
        thresholds=thresholds.applied(outputs),
        outputs={output.name: output for output in outputs},
        failures=thresholds.failures(outputs),
        layers=by_layer.measure(feeds, progress) if by_layer else (),
    )


def _check_interfaces(reference: Model, candidate: Model, logits: Sequence[str]) -> None:
    inputs, other_inputs = ([value.name for value in model.inputs] for model in (reference, candidate))
    outputs, other_outputs = ([value.name for value in model.proto.graph.output] for model in (reference, candidate))
    if set(inputs) != set(other_inputs):
        raise MixQError(f"{candidate.name} takes {listed(other_inputs)}, but {reference.name} takes {listed(inputs)}")
    if missing := [name for name in outputs if name not in other_outputs]:
        raise MixQError(f"{candidate.name} lacks the output {listed(missing)} of {reference.name}")
    if unknown := [name for name in logits if name not in outputs]:
        raise MixQError(f"{reference.name} has no output {listed(unknown)}. Its outputs are {listed(outputs)}.")

"""`mixq_onnx.compare`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from mixq_onnx.comparison.layers import LayerComparison
from mixq_onnx.comparison.pairing import check_logits, check_pair, paired
from mixq_onnx.comparison.report import LayerError, Rerouting, Trial
from mixq_onnx.comparison.result import Comparison
from mixq_onnx.comparison.routing import find_rerouting
from mixq_onnx.comparison.running import BACKENDS, session_opener
from mixq_onnx.comparison.tasks.answers import Answers, Findings
from mixq_onnx.comparison.tasks.continuations import Continuation
from mixq_onnx.comparison.tasks.continuations import continuations as continued
from mixq_onnx.comparison.trials import judge_trial, trials_for
from mixq_onnx.data import Feeds, load_feeds
from mixq_onnx.data.dataset import Columns
from mixq_onnx.data.load import is_raw
from mixq_onnx.execution.cpu import using_op_libraries
from mixq_onnx.graph.defaults import require_inputs
from mixq_onnx.graph.load import ModelSource, load_model
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.walk import model_nodes
from mixq_onnx.metrics.masks import removes_padding
from mixq_onnx.metrics.outputs import Accumulator, OutputMetrics
from mixq_onnx.metrics.thresholds import Thresholds
from mixq_onnx.quantization.planning.schemes import default_thresholds
from mixq_onnx.sources.locate import Source
from mixq_onnx.sources.modules import keep_shared_results
from mixq_onnx.sources.pairs import locate_pair
from mixq_onnx.sources.parts import Data
from mixq_onnx.sources.request import Request
from mixq_onnx.sources.samples import Samples
from mixq_onnx.support.choices import announce
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath
from mixq_onnx.support.keywords import checking_keywords
from mixq_onnx.support.progress import Progress, silent, titled, tracked
from mixq_onnx.support.wording import listed

_CONTINUATIONS = 3


@dataclass(frozen=True)
class _Measured:
    """What was found for one graph."""

    samples: int
    outputs: list[OutputMetrics]
    findings: Findings
    layers: tuple[LayerError, ...]
    trials: list[Trial]
    rerouting: tuple[Rerouting, ...]


@checking_keywords
def compare(
    source: ModelSource | Source,
    quantized: ModelSource | Source,
    data: Data,
    *,
    variant: str | None = None,
    revision: str | None = None,
    task: str | None = None,
    backend: str = "ort",
    tokenizer: StrPath | None = None,
    text_column: str | Sequence[str] = (),
    label_column: str | None = None,
    group_column: str | None = None,
    samples: int | None = None,
    window: int | None = None,
    longest: int | None = None,
    logits: str | Sequence[str] = (),
    layers: bool = False,
    continuations: int = _CONTINUATIONS,
    min_cosine: float | None = None,
    min_snr: float | None = None,
    max_error: float | None = None,
    max_kl: float | None = None,
    min_top1: float | None = None,
    min_exact: float | None = None,
    min_sample_snr: float | None = None,
    min_position_snr: float | None = None,
    min_channel_snr: float | None = None,
    max_sample_kl: float | None = None,
    max_position_kl: float | None = None,
    min_worst_exact: float | None = None,
    max_accuracy_drop: float | None = None,
    min_rank_agreement: float | None = None,
    min_same_order: float | None = None,
    min_neighbour_overlap: float | None = None,
    min_same_tokens: float | None = None,
    min_same_detections: float | None = None,
    min_box_iou: float | None = None,
    op_library: StrPath | Sequence[StrPath] = (),
    progress: Progress = silent,
) -> Comparison:
    """Run both models on `backend`, and measure how their outputs differ.

    The models are files, folders, names on the Hugging Face Hub or ModelProtos, and `data` is a path or any iterable of
    feeds. The options are the flags of `mixq compare`. A missed threshold gives a result whose `passed` is false; bad
    input raises MixQError.
    """
    task_limits = max_accuracy_drop, min_rank_agreement, min_same_order, min_neighbour_overlap, min_same_tokens
    worst_limits = min_sample_snr, min_position_snr, min_channel_snr, max_sample_kl, max_position_kl, min_worst_exact
    asked = Thresholds(min_cosine, min_snr, max_error, max_kl, min_top1, min_exact, *task_limits, *worst_limits)
    asked = replace(asked, min_same_detections=min_same_detections, min_box_iou=min_box_iou)
    if backend not in BACKENDS:
        raise MixQError(f"unknown backend '{backend}'. The backends are {listed(list(BACKENDS))}.")
    for option, value in (("continuations", continuations), ("longest", longest or 0)):
        if value < 0:
            raise MixQError(f"{option} must be at least 0, not {value}")
    columns = Columns.of(text_column, label_column, group_column)
    original, changed = paired(*locate_pair(source, quantized, Request(variant, revision, task), progress))
    given = Samples(original, data, columns, tokenizer, samples, window, progress)
    loaded, candidates = given.models, {name: load_model(graph) for name, graph in changed.graphs.items()}
    logits = [logits] if isinstance(logits, str) else logits
    check_logits([*loaded.values()], logits, original.name)
    for name in loaded:
        loaded[name] = keep_shared_results(loaded[name], candidates[name])
        check_pair(loaded[name], candidates[name], backend)

    reached = [name for name in loaded if given.reaches(name)]
    for name in (name for name in loaded if name not in reached):
        announce(f"'{name}' is not compared, since no sample is for it. {given.parts.advice(name, '--data')}")

    with using_op_libraries(op_library):
        measured = {name: _measure(given, name, candidates[name], backend, logits, layers, longest) for name in reached}
        *_, last = measured.values()
        written = _continuations(given, candidates, last, backend, continuations)
    if written:
        same = sum(each.same_tokens for each in written) / sum(each.tokens for each in written)
        last.outputs[0] = replace(last.outputs[0], same_tokens=same)
    prefixes = {name: f"{name.removesuffix('.onnx')}: " if len(loaded) > 1 else "" for name in measured}
    outputs = [replace(x, name=prefixes[name] + x.name) for name in reversed(measured) for x in measured[name].outputs]
    trials = [replace(x, name=prefixes[name] + x.name) for name in measured for x in measured[name].trials]
    asked.check_applicable(outputs)
    op_types = {node.op_type for model in candidates.values() for node in model_nodes(model.proto)}
    thresholds = asked.over(default_thresholds(op_types))
    return Comparison(
        source=original.name,
        quantized=changed.name,
        source_bytes=original.stored_bytes(),
        quantized_bytes=changed.stored_bytes(),
        backend=backend,
        samples=next(iter(measured.values())).samples,
        thresholds=thresholds.applied(outputs),
        outputs={output.name: output for output in outputs},
        failures=(*thresholds.failures(outputs), *(f"{x.name}: {x.failure}" for x in trials if x.failure)),
        trials=tuple(trials),
        layers=tuple(replace(x, name=prefixes[name] + x.name) for name in measured for x in measured[name].layers),
        rerouting=tuple(each for name in measured for each in measured[name].rerouting),
        flips=last.findings.flips,
        reordered=last.findings.reordered,
        continuations=written,
    )


def _measure(
    given: Samples, graph: str, quantized: Model, backend: str, logits: Sequence[str], layers: bool, longest: int | None
) -> _Measured:
    progress = titled(given.progress, graph) if len(given.models) > 1 else given.progress
    reference, candidate = prepare(given.models[graph]), prepare(quantized)
    feeds = given.feeds(graph, reference, progress)
    # Every feed has these inputs, so no backend needs their defaults. TensorRT would take them for constants.
    reference, candidate = (
        replace(require_inputs(model, feeds.names), withheld=()) for model in (reference, candidate)
    )
    by_layer = LayerComparison(reference, candidate) if layers else None
    if candidate.inputs != reference.inputs:
        load_feeds(feeds, candidate.inputs)  # It may have a narrower type, or a fixed size.

    declared = reference.proto.graph.output
    accumulator = Accumulator(declared, logits=logits, proved_masks=removes_padding(candidate))
    own_logits = [name for name in logits if any(value.name == name for value in declared)]
    answers = Answers(declared, own_logits, feeds, given.columns, given.source.settings.class_names())
    fed = Feeds([*feeds.samples, *trials_for(given, graph, feeds, candidate, longest)], feeds.inputs)
    results, trials = tracked(BACKENDS[backend](reference, candidate, fed), "Comparing", len(fed), progress), []
    for index, (feed, (expected, actual)) in enumerate(results):
        if index >= len(feeds):
            trials.append(judge_trial(accumulator, fed.origin(index), feed, expected, actual))
        elif isinstance(expected, MixQError) or isinstance(actual, MixQError):
            refusal = expected if isinstance(expected, MixQError) else actual
            raise MixQError(f"{fed.origin(index)}: the models can't run this sample: {refusal}")
        else:
            accumulator.add(feed, expected, actual, fed.origin(index))
            answers.add(index, feed, expected, actual)
    findings = answers.result()
    outputs = [
        replace(output, **findings.metrics) if output.name == answers.output and not output.problem else output  # type: ignore[arg-type]
        for output in accumulator.result()
    ]
    errors = by_layer.measure(feeds, progress) if by_layer else ()
    rerouting = find_rerouting(reference, candidate, feeds, progress)
    return _Measured(len(feeds), outputs, findings, errors, trials, rerouting)


def _continuations(
    given: Samples, candidates: Mapping[str, Model], last: _Measured, backend: str, count: int
) -> tuple[Continuation, ...]:
    """Generate text if the model gives logits over its own tokens, and there is a tokenizer to read them with."""
    opener = session_opener(backend)
    is_decoder = last.outputs[0].perplexity is not None or given.is_generated or given.parts.embedder
    if not (count and opener and is_raw(given.data) and is_decoder and given.text_tokenizer):
        return ()
    source, quantized = (partial(given.generator, graphs, opener) for graphs in ({}, candidates))
    try:
        return continued(source, quantized, given.prompts, count, given.text_tokenizer.decode, given.progress)
    except MixQError as error:
        announce(f"No continuations were compared: {error}")
        return ()

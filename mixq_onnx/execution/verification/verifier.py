"""This module checks that a rewritten model loads, and answers probes as its source does."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from onnx import TensorProto

from mixq_onnx.data.feeds import Feed
from mixq_onnx.data.inputs import is_float
from mixq_onnx.execution.cpu import CPU, create_session, open_session, runtime_errors
from mixq_onnx.execution.verification.float_form import FloatForms
from mixq_onnx.execution.verification.input_uses import InputUses
from mixq_onnx.execution.verification.probes import Probe, Probes
from mixq_onnx.graph.model import Model, hollow
from mixq_onnx.graph.walk import all_nodes, is_op
from mixq_onnx.graph.widen import uses_type, widen
from mixq_onnx.passes.attention.mask_inputs import PaddingMask
from mixq_onnx.passes.attention.report import AttentionBlock
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.support.errors import MixQError

_LOADED_WHOLE = 32 << 20  # bytes. A larger model is loaded without its weights.
_FP16_MAX = float(np.finfo(np.float16).max)
_NOISE_MARGIN = 10


class _Precision(NamedTuple):
    tolerance: float
    """The relative error that always passes. It covers a constant such as GELU's, rounded to the model's type."""
    jitter: float
    """By how much the weights are moved, to learn whether the source itself is more sensitive than that."""


_FP32, _FP16, _BF16 = _Precision(3e-3, 1e-6), _Precision(2e-2, 5e-4), _Precision(5e-2, 4e-3)
_INT8_TABLES = _Precision(0.1, 5e-3)

FAILED = "it failed the check against the source"
UNCHECKED = "The result was not checked on probes, since the source runs none: {}"

_Case = tuple[Probe, dict[str, Any]]
"""A probe, and the source's outputs for it."""


class Verdict(NamedTuple):
    probes: int
    """On how many the two were compared."""
    fault: str | None = None
    obstacle: str | None = None
    """Why there was no probe."""


class Verifier:
    def __init__(
        self, source: Model, expanded: Model | None = None, sample: Feed | None = None, *, right_padded: bool = False
    ) -> None:
        """`source` is the user's own graph, prepared. `expanded` is that with ONNX Runtime's ops spelled out."""
        self._source, self._expanded, self._sample = source, expanded or source, sample
        self._right_padded, self._uses = right_padded, InputUses.of(source)
        self._known_cases: dict[frozenset[PaddingMask], list[_Case]] = {}

    def verdict(
        self,
        model: Model,
        replaced: Mapping[str, Layer],
        blocks: Sequence[AttentionBlock],
        *,
        rounded_tables: bool = False,
    ) -> Verdict:
        """Judge a model in which these layers are quantized, and in which this became of the attention blocks.

        With `rounded_tables` the mean error is judged, and loosely: in a thin model, sound rounding too can move a few
        values a long way.
        """
        try:
            cases = self._cases(blocks)
        except MixQError as error:
            return Verdict(0, obstacle=str(error))
        probes, precision = [probe for probe, _ in cases], _precision(self._source, model)
        lenient = self._padding_may_differ(blocks, precision)
        tolerance, jitter = _INT8_TABLES if rounded_tables else precision
        largest = _FP16_MAX if precision == _FP16 else np.inf
        exact, pooled = precision == _FP32 and not rounded_tables, rounded_tables
        measure = partial(_errors, exact=exact, largest=largest, lenient=lenient, pooled=pooled)

        def errors(thin: Model) -> np.ndarray:
            session = open_session(thin)
            return np.array([measure(p, wanted, _run(session, p)) for p, wanted in cases])

        try:
            found = errors(self._float_forms.result(model, replaced))
        except MixQError as error:
            return Verdict(len(probes), str(error))
        limits = np.full(found.shape[1], tolerance)
        if (found > limits).any():
            limits = np.maximum(limits, _NOISE_MARGIN * errors(self._float_forms.source(jitter)).max(0))
        for probe, output in np.argwhere(found > limits):
            how = (
                f"is off by {found[probe, output]:.2g}" if found[probe, output] < np.inf else "has NaN or another shape"
            )
            name = model.proto.graph.output[output].name
            return Verdict(len(probes), f"output '{name}' {how} on {probes[probe].description}")
        return Verdict(len(probes))

    def takes_probes(self) -> bool:
        """Return whether the source runs any probe."""
        with suppress(MixQError):
            return bool(self._cases(()))
        return False

    def load_failure(self, model: Model) -> str | None:
        """Return why ONNX Runtime can't load a model, if it does load the source."""
        return failure if (failure := _load_failure(model)) and not _load_failure(self._source) else None

    def find_lost_numbers(self, model: Model, blocks: Sequence[AttentionBlock]) -> str | None:
        """Say where a small model, run as it is, gives NaN or infinity on a probe and the source doesn't."""
        if max(model.size, self._source.size) > _LOADED_WHOLE:
            return None
        with suppress(MixQError):  # A model that runs no probe has its note from `verdict`.
            session = open_session(model)
            for probe, wanted in self._cases(blocks):
                for name, got in _run(session, probe).items():
                    # The thin source is at hand, but only the whole one can confirm it.
                    if loses_numbers(wanted[name], got) and loses_numbers(
                        _run(open_session(self._source), probe)[name], got
                    ):
                        return f"output '{name}' on {probe.description}"
        return None

    def watched(self, layer: Layer) -> Layer:
        """Return a layer that shows its weight to the check when it is read, which spares reading it again."""
        return self._float_forms.watched(layer)

    def drop_weights(self) -> None:
        """Free the memory that the check holds of the weights."""
        self._float_forms.drop_weights()

    @cached_property
    def _float_forms(self) -> FloatForms:
        return FloatForms(self._source, self._expanded)

    def _cases(self, blocks: Sequence[AttentionBlock]) -> list[_Case]:
        """Return the probes that the source takes, with its outputs. Raise if it takes none."""
        masks = frozenset(block.padding for block in blocks if block.padding)
        if masks not in self._known_cases:
            self._known_cases[masks] = self._run_source(masks)
        return self._known_cases[masks]

    def _run_source(self, masks: Iterable[PaddingMask]) -> list[_Case]:
        session = open_session(self._float_forms.source())
        probes = Probes.of(self._source, self._sample, masks, right_padded=self._right_padded)
        cases, failure = [], MixQError("an input has no declared shape, and there is no sample")
        for form in probes.forms():
            for probe in probes.attempts(form):
                try:
                    cases.append((probe, _run(session, probe)))
                    break
                except MixQError as error:
                    failure = error
        if not cases:
            raise failure
        return cases

    def _padding_may_differ(self, blocks: Sequence[AttentionBlock], precision: _Precision) -> bool:
        """Return whether padded positions may differ by design.

        They do where padding is removed. A padded query may also see no key at all, and then its result depends on
        whether the mask is as low as fp32 can go: fp16 isn't, and runtimes disagree on that for an Attention op.
        ONNX Runtime's own kernels disagree on what such a query sees in a GroupQueryAttention with a window.
        """
        layouts = {block.op.layout for block in blocks if block.op}
        has_op = any(is_op(node, "Attention") for node in all_nodes(self._source.proto.graph))
        return "varlen" in layouts or precision == _FP16 or (bool(layouts) and has_op) or self._uses.counts_tokens


def loses_numbers(wanted: Any, got: Any) -> bool:
    """Return whether an output, or a sequence of them, has NaN or infinity in a place where the source's has none."""
    if isinstance(wanted, list):
        return any(map(loses_numbers, wanted, got))
    is_comparable = isinstance(wanted, np.ndarray) and is_float(wanted.dtype) and wanted.shape == got.shape
    return is_comparable and bool((np.isfinite(wanted) & ~np.isfinite(got)).any())


def _load_failure(model: Model) -> str | None:
    """Return why ONNX Runtime can't load the model with its default options, or None if it can."""
    model = widen(model, [TensorProto.BFLOAT16])  # The CPU provider has no bf16 arithmetic.
    proto = model.to_proto() if model.size <= _LOADED_WHOLE else hollow(model.proto)
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        with runtime_errors("ONNX Runtime can't load it"):
            create_session(proto.SerializeToString(), options, CPU)
    except MixQError as error:
        return str(error)
    return None


def _precision(*models: Model) -> _Precision:
    for element_type, precision in ((TensorProto.BFLOAT16, _BF16), (TensorProto.FLOAT16, _FP16)):
        if any(uses_type(model.proto, element_type) for model in models):
            return precision
    return _FP32


def _run(session: ort.InferenceSession, probe: Probe) -> dict[str, Any]:
    """Run a model on those of a probe's values that it takes. A thin one takes fp32 for any 16-bit float."""
    types = {value.name: value.type for value in session.get_inputs()}
    feed = {
        name: x.astype(np.float32) if types[name] == "tensor(float)" else x
        for name, x in probe.feed.items()
        if name in types
    }
    with runtime_errors(f"it fails on {probe.description}"):
        return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def _errors(
    probe: Probe,
    wanted: Mapping[str, Any],
    got: Mapping[str, Any],
    *,
    exact: bool,
    largest: float,
    lenient: bool,
    pooled: bool,
) -> list[float]:
    """Return each output's largest error, or its mean one if `pooled`. If `lenient`, padded positions don't count.

    Rounding may change a choice such as an ArgMax, so only floats are compared unless the two models are `exact`.
    """
    errors = []
    for one, other in zip(wanted.values(), got.values(), strict=True):
        if (
            not isinstance(one, np.ndarray)
            or one.dtype.kind not in ("fbiu" if exact else "f")
            or np.array_equal(one, other)
        ):
            errors.append(0.0)
        elif one.shape != other.shape:
            errors.append(np.inf)
        else:
            error = _relative_error(one, other, largest)
            views = [True, *(_real_positions(probe, one.shape) if lenient else ())]
            counted = (error[np.broadcast_to(real, error.shape)] for real in views)
            errors.append(min(float(each.mean() if pooled else each.max()) if each.size else 0.0 for each in counted))
    return errors


def _relative_error(wanted: np.ndarray, got: np.ndarray, largest: float) -> np.ndarray:
    """Return each element's error over its own size plus the typical size. It is 0 where the source isn't finite."""
    counts = np.isfinite(wanted)
    wanted, got = (np.where(counts, x, 0).astype(np.float32).clip(-largest, largest) for x in (wanted, got))
    sizes = np.abs(wanted)
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 1
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.abs(got - wanted) / (sizes + typical), nan=np.inf, posinf=np.inf))


def _real_positions(probe: Probe, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yield each way in which a mask can lie along an output of this shape.

    The proofs are not asked where the tokens lie, since they are what is checked. It is enough that an error is
    confined to the padding along some axis.
    """
    new_tokens = {x.shape[1] for x in probe.feed.values() if x.ndim > 1}  # fewer than the mask has, beside a cache
    for real in (mask[:, -length:] for mask in probe.real for length in {mask.shape[1], *new_tokens} if length):
        indices = np.indices(shape, sparse=True)
        for axis, size in enumerate(shape):
            if size == real.size:
                yield real.ravel()[indices[axis]]
            for batch_axis in (other for other in range(len(shape)) if other != axis and size == real.shape[1]):
                if shape[batch_axis] == len(real):
                    yield real[indices[batch_axis], indices[axis]]

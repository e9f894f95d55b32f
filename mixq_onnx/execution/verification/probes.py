"""This module makes the small inputs on which a rewritten model is compared with its source."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self

import numpy as np

from mixq_onnx.data.feeds import Feed
from mixq_onnx.data.filling import FILLERS, Batch, with_cache_sizes
from mixq_onnx.data.inputs import Input, is_float
from mixq_onnx.data.roles import Role, role_of
from mixq_onnx.execution.verification.input_uses import InputUses
from mixq_onnx.graph.model import Model
from mixq_onnx.passes.attention.mask_inputs import PaddingMask, mask_likeness

_IDS = 3, 10  # past the usual special tokens, and within any vocabulary
_HIDDEN = -1e4  # in an additive mask


@dataclass(frozen=True)
class Form:
    """A form gives the sizes of a probe's dynamic axes, and says where its padding lies."""

    batch: int
    length: int
    padding: Literal["on the right", "on the left", "with holes"] | None
    cached: int = 0
    step: int = 0
    """By how much each further sequence is longer."""
    switch: bool = False
    """The value of an input that chooses a branch."""


FORMS = (
    Form(2, 7, "on the right"),
    Form(3, 5, "on the left", switch=True),
    Form(2, 9, "with holes", step=2),
    Form(1, 11, None, step=1, switch=True),
    Form(2, 3, "on the left", cached=4),
    Form(2, 1, None, cached=6),
)


@dataclass(frozen=True)
class Probe:
    feed: Feed
    real: tuple[np.ndarray, ...]
    """For each mask, [batch, length] and true at the real tokens."""
    description: str


class Probes:
    def __init__(
        self,
        inputs: Sequence[Input],
        sample: Feed | None,
        proved: Iterable[PaddingMask],
        uses: InputUses,
        *,
        right_padded: bool,
    ) -> None:
        """`proved` has the inputs that attention took for masks. The others are known by their names.

        An input with a default is a setting, such as an adapter, unless it has a role. A setting keeps its shape.
        """
        self._sample, self._uses, self._right_padded = sample or {}, uses, right_padded or uses.counts_tokens
        self._lengths, self._random = uses.last_positions | uses.total_lengths, np.random.default_rng(0)
        self._masks = {spec.name: 1 for spec in inputs if mask_likeness(spec.name) and spec.shape != ()} | dict(proved)
        self._settings = {
            spec.name: self._setting(self._sample[spec.name] if spec.name in self._sample else spec.default())
            for spec in inputs
            if spec.default and not self._is_understood(spec.name)
        }
        self._inputs = with_cache_sizes([spec for spec in inputs if spec.name not in self._settings], {})
        self._has_cache = any(self._role(spec.name) is Role.CACHE for spec in inputs)

    @classmethod
    def of(cls, model: Model, sample: Feed | None, proved: Iterable[PaddingMask], *, right_padded: bool) -> Self:
        """Return the probes for a prepared model's inputs."""
        defaults = {tensor.name: partial(model.weights.array, tensor) for tensor in model.withheld}
        inputs = [replace(Input.of(value), default=defaults.get(value.name)) for value in model.inputs]
        return cls(inputs, sample, proved, InputUses.of(model), right_padded=right_padded)

    def forms(self) -> list[Form]:
        """Return the forms that make a difference to this model."""
        forms = [form for form in FORMS if self._has_cache or not form.cached]
        is_fixed = not any(isinstance(dim, str) for spec in self._inputs for dim in spec.shape or ())
        if is_fixed and (self._right_padded or not self._masks):
            return forms[:2]
        return forms

    def attempts(self, form: Form) -> Iterator[Probe]:
        """Yield probes of this form, each more cautious than the last, since a model may not take what it declares."""
        if any(spec.is_paged for spec in self._inputs):
            yield self._paged_probe(form)
            return
        if self._right_padded and form.padding:
            form = replace(form, padding=None if form.cached else "on the right")
        if all(spec.shape is not None for spec in self._inputs) and not self._sample_holds_sizes():
            # A dynamic batch that meets a fixed one has that size, and anything else would only run by broadcasting.
            batch = next((spec.fixed(0) for spec in self._inputs if self._has_fixed_batch(spec)), None)
            form = replace(form, batch=batch or form.batch)
            for simpler in dict.fromkeys([form, replace(form, step=0), replace(form, step=0, batch=batch or 1)]):
                yield self._probe(self._shapes(simpler), simpler)
        if self._sample:
            yield self._probe({spec.name: self._sample[spec.name].shape for spec in self._inputs}, form)

    def _role(self, name: str) -> Role | None:
        return Role.CACHE if name in self._uses.caches else role_of(name)

    def _is_understood(self, name: str) -> bool:
        return bool(self._role(name)) or name in self._masks or name in self._lengths

    def _setting(self, value: np.ndarray) -> np.ndarray:
        """Return a setting's value. A matrix of zeros gets small numbers, or it would hide the nodes that read it."""
        if value.ndim < 2 or not is_float(value.dtype) or value.any() or not value.size:
            return value
        return self._random.normal(0, max(value.shape) ** -0.5, value.shape).astype(value.dtype)

    def _has_fixed_batch(self, spec: Input) -> bool:
        is_batched = len(spec.shape or ()) > (1 if self._role(spec.name) else 3)
        return is_batched and self._role(spec.name) is not Role.CACHE and (spec.fixed(0) or 1) > 1

    def _sample_holds_sizes(self) -> bool:
        """Return whether it has a number such as a length, which would be out of range beside other shapes."""
        unknown = (self._sample.get(spec.name) for spec in self._inputs if not self._is_understood(spec.name))
        return any(array is not None and array.ndim < 2 and array.dtype.kind in "iu" for array in unknown)

    def _shapes(self, form: Form) -> dict[str, tuple[int, ...]]:
        """Axes of one name get one size. A mask that has an axis of its own also covers the cache."""
        sizes: dict[str, int] = {}
        shapes: dict[str, tuple[int, ...]] = {}
        lengths = {spec.shape[-1] for spec in self._inputs if spec.name in self._masks and spec.shape} - {"?"}
        length, sequences = form.length, 0
        last = {*self._masks, *self._lengths}
        for spec in sorted(self._inputs, key=lambda spec: (spec.name in last, self._role(spec.name) is Role.CACHE)):
            shape = []
            for axis, dim in enumerate(spec.shape or ()):
                if isinstance(dim, int) or dim in sizes:
                    size = dim if isinstance(dim, int) else sizes[dim]
                elif spec.name in self._uses.head_sizes and axis + 1 == len(spec.shape or ()):
                    size = self._uses.head_sizes[spec.name]
                elif spec.name in self._lengths:
                    size = form.batch if spec.name in self._uses.last_positions and not axis else 1
                elif "batch" in dim or (not axis and len(spec.shape or ()) > 1 and dim not in lengths):
                    size = form.batch
                elif self._role(spec.name) is Role.CACHE:
                    size = form.cached
                elif spec.name in self._masks:
                    size = length + form.cached
                else:
                    size, sequences = form.length + form.step * sequences, sequences + (dim != "?")
                if isinstance(dim, str) and dim != "?":
                    sizes[dim] = size
                shape.append(size)
            shapes[spec.name] = tuple(shape)
            if self._role(spec.name) is Role.IDS and shape:
                length = shape[-1]
        return shapes

    def _probe(self, shapes: dict[str, tuple[int, ...]], form: Form) -> Probe:
        feed, real = dict(self._settings), []
        caches = [shape for name, shape in shapes.items() if self._role(name) is Role.CACHE]
        cached = min((shape[-2] for shape in caches if len(shape) > 1), default=0)
        for spec in self._inputs:
            shape = shapes[spec.name]
            if spec.name in self._masks and shape and all(shape):
                real.append(self._real(shape[0] if len(shape) > 1 else 1, shape[-1], cached, form))
                values = self._mask(spec, shape, real[-1])
            elif spec.name in self._lengths:
                real.append(self._tokens_so_far(shapes, cached, form))
                lengths = real[-1].sum(1) - 1 if spec.name in self._uses.last_positions else real[-1].shape[1]
                values = np.resize(lengths, shape)
            else:
                values = self._values(spec, shape, form)
            feed[spec.name] = np.array(values, spec.dtype, order="C")
        first = next((shape for shape in shapes.values() if shape), ())
        padding = f", padded {form.padding}" if form.padding and real else ""
        return Probe(feed, tuple(real), f"a probe of shape {list(first)}{padding}")

    def _paged_probe(self, form: Form) -> Probe:
        """Return a probe whose sequences have uneven numbers of new tokens, and lie end to end."""
        ids, feed = self._random.integers(*_IDS, (form.batch, form.length)), dict(self._settings)
        real = self._real(form.batch, form.length, 0, replace(form, padding="on the right"))
        batch = Batch(ids, np.pad(real, [(0, 0), (form.cached, 0)], constant_values=True), np.zeros_like(ids))
        for spec in self._inputs:
            if role := role_of(spec.name):
                values = FILLERS[role](batch, spec)
                values = self._random.normal(size=values.shape) if role is Role.CACHE else values
            else:
                widths = [size if isinstance(size, int) else 1 for size in spec.shape or ()][1:]
                values = self._values(spec, (int(real.sum()), *widths), form)
            feed[spec.name] = np.array(values, spec.dtype)
        return Probe(feed, (), f"a probe of {form.batch} sequences")

    def _real(self, batch: int, length: int, cached: int, form: Form) -> np.ndarray:
        """Every sequence has a token, and each has fewer than the one before."""
        padded = cached if 0 < cached < length and not self._right_padded else length
        if not form.padding or (cached and self._right_padded):
            return np.ones((batch, length), bool)
        counts = np.maximum(padded * np.arange(batch, 0, -1) // (batch + 1), 1)
        real = np.arange(padded) < counts[:, None]
        if form.padding != "on the right":
            real = real[:, ::-1] if form.padding == "on the left" else self._random.permuted(real, axis=1)
        # Beside a cache, the new tokens are real. ONNX Runtime's own attention ops count on that.
        return np.pad(real, [(0, 0), (0, length - padded)], constant_values=True)

    def _tokens_so_far(self, shapes: dict[str, tuple[int, ...]], cached: int, form: Form) -> np.ndarray:
        """Return the mask of the cached and the new tokens, for a model that is told only their number."""
        new = (
            shape for name, shape in shapes.items() if self._role(name) is not Role.CACHE and name not in self._lengths
        )
        batch, length = next((shape[:2] for shape in new if len(shape) > 1), (form.batch, form.length))
        return self._real(batch, cached + length, cached, form)

    def _mask(self, spec: Input, shape: tuple[int, ...], real: np.ndarray) -> np.ndarray:
        is_additive = is_float(spec.dtype) and (self._sample.get(spec.name, real) < 0).any()
        flags = np.where(real, 0, _HIDDEN) if is_additive else real == self._masks[spec.name]
        return np.broadcast_to(flags.reshape(*shape[:-1][:1], *[1] * (len(shape) - 2), shape[-1]), shape)

    def _values(self, spec: Input, shape: tuple[int, ...], form: Form) -> np.ndarray:
        role, given = self._role(spec.name), self._sample.get(spec.name)
        if given is not None and given.shape == shape and role is not Role.SWITCH:
            return given
        if role is Role.SWITCH or (spec.dtype == bool and np.prod(shape) == 1):
            return np.full(shape, bool(form.cached) if self._has_cache else form.switch)
        if role in (Role.POSITIONS, Role.CACHE_POSITIONS) and shape:
            return np.broadcast_to(np.arange(shape[-1]) + form.cached, shape)
        if given is not None and given.size:
            return np.resize(given, shape)
        if is_float(spec.dtype):  # with few axes it may be a mask or a factor, whatever its name
            return self._random.normal(size=shape) if len(shape) > 2 else self._random.random(shape)
        if role in (Role.IDS, Role.DECODER_IDS):
            return self._random.integers(*_IDS, shape)
        if role is Role.TOKEN_TYPES:
            return np.zeros(shape)
        return self._random.integers(2, size=shape) if len(shape) > 1 else np.ones(shape)

"""Large layers whose right answer is cheap to know.

Channels and tokens are drawn at random from small pools. So the NumPy reference of the pools gives every element of
the result, and an element in the wrong place is still found.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from mixq_onnx.ops.vectors import GATE
from mixq_onnx.plugins.launch.cases import head_inputs, random_case
from mixq_onnx.plugins.launch.layer import LayerSpec

_POOL = 251


@dataclass(frozen=True)
class Problem:
    """One call of a layer. The arrays have a row for each token of the pool, and `draws` says where each goes."""

    draws: np.ndarray
    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    tolerance: float
    """The largest error of an output's element, over its row's largest value."""


class PooledLayer:
    """A random layer with the sizes and the options of `spec`."""

    def __init__(self, spec: LayerSpec) -> None:
        case = random_case(
            replace(spec.op, heads=None), min(_POOL, spec.n), spec.k, spec.outliers, spec.numpy_type, spec.group_size
        )
        options = {name: getattr(spec, name) for name in spec.op.options}
        options |= GATE.side_by_side(len(case.weight)) if spec.fusion.gate else {}
        self._spec, self._case = spec, replace(case, packed=replace(case.packed, options=options))
        self._channels, self._tokens = _draw(spec.n), self._case.feed(_POOL)
        self._vectors = {each.name: self._tokens.pop(each.name) for each in spec.fusion.vectors}
        self.vectors = dict(self._vectors)
        """The inputs that have no row for each token. All tokens are one sequence."""
        if spec.fusion.gate:
            spare = spec.gate_start, spec.gate_width - spec.gate_start - spec.n
            self.vectors["gate"] = np.pad(self._vectors["gate"][:, self._channels], ((0, 0), spare))
        self._tables = head_inputs(spec.op, options, [_POOL], spec.numpy_type)
        self.vectors |= {"head_gamma": self._tables.pop("head_gamma")} if spec.op.normed else {}
        self._evaluate = lru_cache(maxsize=1)(self._evaluate_afresh)  # All calls of many tokens have one answer.
        self.stored = {
            name: array[self._channels] if name in spec.op.per_channel else array
            for name, array in case.packed.arrays.items()
        }

    def problem(self, m: int) -> Problem:
        """Return a call with `m` tokens."""
        weight_only = m <= self._spec.weight_only_rows
        tolerance = replace(self._case, op=self._spec.op).tolerance(weight_only)
        return Problem(_draw(m), *self._evaluate(min(m, _POOL), weight_only), tolerance)

    def _evaluate_afresh(self, tokens: int, weight_only: bool) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        inputs = {name: array[:tokens] for name, array in self._tokens.items()}
        outputs = self._case.op.evaluate(inputs | self._vectors, self._case.packed, weight_only=weight_only)
        outputs = self._widen({name: array.astype(np.float32) for name, array in outputs.items()})
        tables = {name: table.reshape(_POOL, -1)[:tokens] for name, table in self._tables.items()}
        outputs["y"] = self._spec.op.with_heads(outputs["y"], tables | self.vectors, self._case.packed.options)
        return self._widen(inputs) | tables, outputs

    def _widen(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Give all of the layer's channels to the arrays that have the pool's."""
        tensors = self._spec.op.tensors
        return {name: x[:, self._channels] if tensors[name].shape[-1] == "N" else x for name, x in arrays.items()}


def _draw(count: int) -> np.ndarray:
    """Return numbers of the pool's members, each at least once where `count` allows."""
    return np.random.default_rng(count).permutation(count) % _POOL

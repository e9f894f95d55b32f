"""A mixture of experts as a node. Its size is M, the number of tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from mixq_onnx.ops.experts import DOWN, SIDES, UP
from mixq_onnx.ops.schema import TOKENS
from mixq_onnx.plugins.launch import workspace
from mixq_onnx.plugins.launch.experts import TILES, ByExpert, ByPair, padded_rows
from mixq_onnx.plugins.launch.experts_spec import ExpertsSpec
from mixq_onnx.plugins.launch.expressions import Value, maximum, where
from mixq_onnx.plugins.launch.node import Tactic, TokenNode

_MOST_PAIRS = 2**30  # With their padding, the sorted rows are still counted in 32 bits.
_MOST_UNSORTED = 256
_FULLNESS = 0.75  # of a tile, that an expert's mean share of the pairs may fill


class ExpertsNode(TokenNode):
    spec: ExpertsSpec
    spec_type, tactic_types = ExpertsSpec, (ByPair, ByExpert)
    row_bounds = tuple(2**power for power in range(15))

    @classmethod
    def of(cls, op_type: str, options: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> Self:
        (experts, hidden), (_, inner) = (shapes[f"{side}_column_gain"] for side in SIDES)
        # In an engine, a scalar stands in for an empty tensor.
        outliers = {f"{side}_outliers": (shapes[f"{side}_outlier_index"] or (0,))[-1] for side in SIDES}
        return cls(ExpertsSpec(op_type, experts=experts, hidden=hidden, inner=inner, **outliers, **options))

    def named_sizes(self, size: Value) -> Mapping[str, Value]:
        return {TOKENS: size, **self.spec.sizes}

    @property
    def most_tokens(self) -> int:
        return _MOST_PAIRS // self.spec.top_k

    def workspace_parts(self, size: Value) -> dict[str, Value]:
        """The two stacks take turns at the parts that a linear layer has."""
        spec, rows = self.spec, padded_rows(self.spec, size, TILES[-1])
        first, second = (workspace.parts(stack, rows) for stack in spec.stacks.values())
        shared = {name: maximum(first.get(name, 0), second.get(name, 0)) for name in first | second}
        results = {
            name: rows * spec.stacks[side].n * spec.item_bytes for name, side in (("inner", UP), ("results", DOWN))
        }
        tables = {"sorted_row": 4 * spec.top_k * size, "tiles": 8 * rows // TILES[0], "count": where(size, 4)}
        return shared | results | tables

    def candidates(self, rows: int, architecture: int, multiprocessors: int) -> Sequence[Tactic]:
        """Sorting pays once many pairs share an expert, whose weights would else be read for each of them."""
        spec, pairs = self.spec, rows * self.spec.top_k
        by_pair = ByPair(rows, architecture, multiprocessors)
        if (rows == 1 or 2 * pairs <= spec.experts) and pairs <= _MOST_UNSORTED and by_pair.fits(spec):
            return [by_pair]
        fitting = [each for each in (ByExpert(tile, architecture) for tile in TILES) if each.fits(spec)]
        return [next((each for each in fitting if pairs <= _FULLNESS * each.tile * spec.experts), fitting[-1])]

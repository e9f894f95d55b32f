"""A mixture of experts as a node. Its size is M, the number of tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from mixq_onnx.ops.experts import DOWN, SIDES, UP
from mixq_onnx.ops.schema import TOKENS
from mixq_onnx.plugins.launch import workspace
from mixq_onnx.plugins.launch.experts import TILES, ByExpert, ByPair, padded_rows
from mixq_onnx.plugins.launch.experts_spec import ExpertsSpec
from mixq_onnx.plugins.launch.expressions import Value, ceil_div, maximum, where
from mixq_onnx.plugins.launch.node import Tactic, TokenNode
from mixq_onnx.plugins.launch.pair_sums import FEWEST_CHANNELS

_MOST_PAIRS = 2**30  # With their padding, the sorted rows are still counted in 32 bits.
_MOST_UNSORTED = 256
_MOST_SUMMED_WITHIN = 256  # pairs. With more, the product's last blocks would be left with too much of the sum.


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
        tables = {"sorted_row": 4 * spec.top_k * size, "sorted_pair": 4 * rows, "tiles": 8 * rows // TILES[0]}
        counters = {"count": where(size, 4), "finished": 4 * size * ceil_div(spec.hidden, FEWEST_CHANNELS)}
        return shared | results | tables | counters | {"inner_scale": 4 * rows}

    def candidates(self, rows: int, architecture: int, multiprocessors: int) -> Sequence[Tactic]:
        """Sorting pays once many pairs share an expert, whose weights would else be read for each of them."""
        spec, pairs = self.spec, rows * self.spec.top_k
        by_pair = ByPair(rows, architecture, multiprocessors)
        is_few = 4 * pairs <= spec.experts or (pairs <= 4 and spec.stacks[UP].packs_nibbles)
        if (rows == 1 or is_few) and pairs <= _MOST_UNSORTED and by_pair.fits(spec):
            return [by_pair]
        mean = pairs / spec.experts
        busiest = min(mean + 2 * mean**0.5, rows)  # Few experts get more, if tokens choose among them evenly.
        fitting = [each for each in (ByExpert(tile, architecture) for tile in TILES) if each.fits(spec)]
        plain = next((each for each in fitting if each.tile >= busiest), fitting[-1])
        refined = replace(plain, sums=pairs <= _MOST_SUMMED_WITHIN, halved=mean <= 1 and plain.tile == TILES[0])
        return [refined if refined.fits(spec) else plain]

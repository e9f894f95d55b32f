"""The tactics of a mixture of experts. Both run a linear layer's kernels on each stack, and then sum_pairs.cu."""

from dataclasses import dataclass, replace

from mixq_onnx.ops.experts import DOWN, UP
from mixq_onnx.plugins.launch import tactics
from mixq_onnx.plugins.launch.arguments import Argument, Kind, fields
from mixq_onnx.plugins.launch.compiler import HOPPER
from mixq_onnx.plugins.launch.decode import Decode
from mixq_onnx.plugins.launch.description import Launch, Pointers, require
from mixq_onnx.plugins.launch.experts_spec import ExpertsSpec, StackSpec
from mixq_onnx.plugins.launch.expressions import Value, ceil_div, minimum, round_up
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.mixed import Mixed
from mixq_onnx.plugins.launch.node import Tactic
from mixq_onnx.plugins.launch.portable import Portable
from mixq_onnx.plugins.launch.product import Hopper
from mixq_onnx.plugins.launch.source import Source

TILES = (32, 64, 128)
"""The rows that a tile of one expert can have."""
_SUM_THREADS, _SORT_THREADS = 128, 1024


@dataclass(frozen=True)
class ByPair:
    """Each pair of a token and an expert gets blocks of the decode kernel. That is three launches, and no sort.

    The fields are those for which the blocks are sized.
    """

    tokens: int
    architecture: int
    multiprocessors: int

    def decode(self, spec: ExpertsSpec, stack: StackSpec) -> Decode | None:
        """Return the tactic for one stack, or None if no block can hold a token of it."""
        if stack.n % 8:  # An expert's groups would start at an address that the kernel can't copy from.
            return None
        op, channels = spec.op.layer.name, stack.n * self.tokens * spec.top_k
        together = LayerSpec(op, spec.dtype, channels, stack.k, stack.outliers, stack.group_size)
        options = tactics.candidates(together, 1, self.architecture, self.multiprocessors)
        holding = (replace(option, holds_tokens=True) for option in options if isinstance(option, Decode))
        return next((option for option in holding if option.can_hold(stack)), None)

    def fits(self, spec: ExpertsSpec) -> bool:
        return all(self.decode(spec, stack) for stack in spec.stacks.values())

    def launches(self, spec: ExpertsSpec, m: Value, at: Pointers, multiprocessors: Value) -> list[Launch]:
        at, launches = {**at, "sorted_row": 0}, []
        for side, stack in spec.stacks.items():
            decode = self.decode(spec, stack)
            assert decode, f"{self} doesn't fit {spec}"
            # The first launch has waited for the ids, so the second may read them and its weights early.
            own = {**_pointers(spec, side, m, at), "settled": int(side == DOWN)}
            launches += decode.launches(stack, m * spec.top_k, own, multiprocessors)
        return [*launches, _sum(spec, m, at)]


@dataclass(frozen=True)
class ByExpert:
    """The pairs are sorted by expert, and each stack is one product whose tiles have so many rows of one expert."""

    tile: int
    architecture: int

    def __post_init__(self) -> None:
        require(self, self.tile in TILES, f"a tile has one of {TILES} rows")

    def fits(self, spec: ExpertsSpec) -> bool:
        """Only mixed.cu has the smallest tile."""
        return self.tile > TILES[0] or all(map(self._is_mixed, spec.stacks.values()))

    def _is_mixed(self, stack: StackSpec) -> bool:
        return self.architecture == HOPPER and stack.converts_in_registers

    def _product(self, stack: StackSpec) -> Tactic:
        if self._is_mixed(stack):
            return Mixed(self.tile, 2, 2)
        if self.architecture == HOPPER:
            return Hopper(self.tile, 2 * self.tile)
        return Portable(self.tile, 128, 64, 32, along=128 // self.tile, line=128)

    def launches(self, spec: ExpertsSpec, m: Value, at: Pointers, multiprocessors: Value) -> list[Launch]:
        tables = fields(Kind.POINTER, **{name: at[name] for name in ("ids", "sorted_row", "tiles", "count")})
        sort = Launch(
            kernel=Source.of("sort_pairs.cu", {}, DTYPE=spec.type_name, EXPERTS=spec.experts, TILE=self.tile),
            entry="sort",
            grid=(1, 1),
            threads=_SORT_THREADS,
            argument=Argument("Params", tables, fields(Kind.INT, pairs=m * spec.top_k)),
        )
        launches, rows = [sort], padded_rows(spec, m, self.tile)
        for side, stack in spec.stacks.items():
            own = {**_pointers(spec, side, m, at), "settled": 0}
            launches += self._product(stack).launches(stack, rows, own, multiprocessors)
        return [*launches, _sum(spec, m, at)]


def padded_rows(spec: ExpertsSpec, m: Value, tile: int) -> Value:
    """Return the most rows that sorting can give for `m` tokens."""
    pairs = m * spec.top_k
    return round_up(pairs + minimum(pairs, spec.experts) * (tile - 1), tile)


def _pointers(spec: ExpertsSpec, side: str, m: Value, at: Pointers) -> Pointers:
    """Return what one stack's launches read, under the names that a linear layer has."""
    stored = {role: at[f"{side}_{role}"] for role in spec.op.layer.stored}
    x, y, top_k = (at["x"], at["inner"], spec.top_k) if side == UP else (at["inner"], at["results"], 0)
    return {**at, **stored, "x": x, "y": y, "top_k": top_k, "pairs": m * spec.top_k}


def _sum(spec: ExpertsSpec, m: Value, at: Pointers) -> Launch:
    sizes = {"EXPERTS": spec.experts, "WIDTH": spec.hidden, "TOP_K": spec.top_k, "THREADS": _SUM_THREADS}
    pointers = fields(Kind.POINTER, **{name: at[name] for name in ("results", "shares", "sorted_row", "y")})
    return Launch(
        kernel=Source.of("sum_pairs.cu", sizes, DTYPE=spec.type_name),
        entry="sum",
        grid=(m, ceil_div(spec.hidden, 8 * _SUM_THREADS)),
        threads=_SUM_THREADS,
        argument=Argument("Params", pointers),
    )

"""The two tactics of a mixture of experts. Both run a linear layer's kernels on each stack."""

from collections.abc import Iterator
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
from mixq_onnx.plugins.launch.pair_sums import sum_launch
from mixq_onnx.plugins.launch.portable import Portable
from mixq_onnx.plugins.launch.product import Hopper
from mixq_onnx.plugins.launch.source import Source

TILES = (8, 16, 24, 32, 48, 64, 80, 96, 128)
"""The rows that a tile of one expert can have."""
_SORT_THREADS = 1024
_LONG_TOKEN = 8192  # columns


@dataclass(frozen=True)
class ByPair:
    """Each pair of a token and an expert gets blocks of the decode kernel. That is two launches, and no sort.

    The fields are those for which the blocks are sized.
    """

    tokens: int
    architecture: int
    multiprocessors: int

    def decode(self, spec: ExpertsSpec, side: str) -> Decode | None:
        """Return the tactic for one stack, or None if no block can hold a token of it."""
        stack = spec.stacks[side]
        if stack.n % 8:  # An expert's groups would start at an address that the kernel can't copy from.
            return None
        op, channels = spec.op.layer.name, stack.n * self.tokens * spec.top_k
        together = LayerSpec(op, spec.dtype, channels, stack.k, stack.outliers, stack.group_size)
        options = tactics.candidates(together, 1, self.architecture, self.multiprocessors)
        holding = [replace(option, holds_tokens=True) for option in options if isinstance(option, Decode)]
        preferred = self._on_hopper(spec, side) if self.architecture == HOPPER else ()
        return next((option for option in (*preferred, *holding) if option.can_hold(stack)), None)

    def _on_hopper(self, spec: ExpertsSpec, side: str) -> Iterator[Decode]:
        """Two blocks share an SM, so that one converts while the other waits. But each must prepare the whole token."""
        stack = spec.stacks[side]
        resident, kibibytes = (1, 227) if stack.k > _LONG_TOKEN else (2, 113)
        blocks = max(self.multiprocessors * resident // (self.tokens * spec.top_k), 1)  # for each pair
        share = ceil_div(ceil_div(stack.n, 16), blocks)
        share = ceil_div(share, ceil_div(share, 16 // resident))  # More would not fit in registers.
        across = 1 if share <= 3 else 2
        tactic = Decode(1, ceil_div(share, across), across, 8 // across, kibibytes, most_stages=16)
        tactic = replace(tactic, lead=0 if side == UP else 12, copy_engine=True, holds_tokens=True)
        for depth in (4, 2):
            row_bytes = 64 * tactic.along * depth  # in a buffer, of which there should be about seven
            if row_bytes <= stack.row_bytes and 7 * row_bytes * tactic.channels <= 1024 * kibibytes:
                yield replace(tactic, depth=depth)
        yield tactic

    def fits(self, spec: ExpertsSpec) -> bool:
        return all(self.decode(spec, side) for side in spec.stacks)

    def launches(self, spec: ExpertsSpec, m: Value, at: Pointers, multiprocessors: Value) -> list[Launch]:
        up, down = self.decode(spec, UP), self.decode(spec, DOWN)
        assert up, f"{self} doesn't fit {spec}"
        assert down, f"{self} doesn't fit {spec}"
        at, launches = {**at, "sorted_row": 0, "total": at["y"]}, []
        for side, decode, counters in ((UP, up, m * ceil_div(spec.hidden, down.channels)), (DOWN, down, 0)):
            # The first launch has waited for the ids, so the second may read them and its weights early.
            own = {**_pointers(spec, side, m, at), "settled": int(side == DOWN), "counters": counters}
            launches += decode.launches(spec.stacks[side], m * spec.top_k, own, multiprocessors)
        return launches


@dataclass(frozen=True)
class ByExpert:
    """The pairs are sorted by expert, and each stack is one product whose tiles have so many rows of one expert."""

    tile: int
    architecture: int
    sums: bool = False
    """Whether the second product takes the weighted sum too. Only mixed.cu can."""
    halved: bool = False
    """Whether mixed.cu has two blocks on an SM with half the channels each, which shares a few tiles out evenly."""

    def __post_init__(self) -> None:
        require(self, self.tile in TILES, f"a tile has one of {TILES} rows")
        require(self, self.tile == TILES[0] or not self.halved, "two blocks have registers for the smallest tile only")

    def fits(self, spec: ExpertsSpec) -> bool:
        products = [self._product(spec, side) for side in spec.stacks]
        if self.sums or self.halved:
            return all(isinstance(product, Mixed) for product in products) and spec.hidden % 8 == 0
        return all(products)

    def _product(self, spec: ExpertsSpec, side: str) -> Mixed | Hopper | Portable | None:
        """Return the tactic for one stack, or None if no kernel has such a tile for it."""
        stack = spec.stacks[side]
        if self.architecture != HOPPER:
            return self._portable(stack)
        if stack.fits_registers:
            return self._mixed(stack, sums=self.sums and side == DOWN)
        return Hopper(self.tile, 2 * self.tile) if self.tile in (64, 128) else None

    def _mixed(self, stack: StackSpec, *, sums: bool) -> Mixed:
        # Narrower tiles are done sooner, so L2 keeps a line that two rows share until both have read it.
        is_ragged = self.tile <= 16 and not stack.packs_nibbles and stack.row_bytes % 128 > 0
        # TMA takes as long over half a line as over a whole one. But wide tiles of float tokens leave no room for more.
        depth = 2 if stack.packs_nibbles and self.tile * stack.code_bytes <= 64 else 1
        tactic = Mixed(self.tile, 1 if self.halved or is_ragged else 2, 2, resident=1 + self.halved, depth=depth)
        return replace(tactic, chunks=4 if self.tile == TILES[-1] and stack.k > _LONG_TOKEN else 2, sums=sums)

    def _portable(self, stack: StackSpec) -> Portable | None:
        if self.tile in (64, 128):
            return Portable(self.tile, 128, 64, 32, along=128 // self.tile, line=128)
        if self.tile in (16, 32):
            tactic = Portable(self.tile, 128, self.tile, 32, along=2, resident=2, line=128)
        elif self.tile == 48 and stack.converts_in_registers:
            tactic = Portable(self.tile, 256, self.tile, 32)
        else:
            return None
        return tactic if tactic.fits(stack) else None

    def launches(self, spec: ExpertsSpec, m: Value, at: Pointers, multiprocessors: Value) -> list[Launch]:
        at = {**at, "total": at["y"], "tokens": m, "sorted_pair": at["sorted_pair"] if self.sums else 0}
        tables = {name: at[name] for name in ("ids", "sorted_row", "sorted_pair", "tiles", "count")}
        sort = Launch(
            kernel=Source.of("sort_pairs.cu", {}, DTYPE=spec.type_name, EXPERTS=spec.experts, TILE=self.tile),
            entry="sort",
            grid=(1, 1),
            threads=_SORT_THREADS,
            argument=Argument("Params", fields(Kind.POINTER, **tables), fields(Kind.INT, pairs=m * spec.top_k)),
        )
        launches, rows = [sort], padded_rows(spec, m, self.tile)
        for side, stack in spec.stacks.items():
            product = self._product(spec, side)
            assert product, f"{self} doesn't fit {spec}"
            # The sort has waited for every earlier launch.
            launches += product.launches(stack, rows, {**_pointers(spec, side, m, at), "settled": 1}, multiprocessors)
        return launches if self.sums else [*launches, sum_launch(spec, m, at)]


def padded_rows(spec: ExpertsSpec, m: Value, tile: int) -> Value:
    """Return the most rows that sorting can give for `m` tokens."""
    pairs = m * spec.top_k
    return round_up(pairs + minimum(pairs, spec.experts) * (tile - 1), tile)


def _pointers(spec: ExpertsSpec, side: str, m: Value, at: Pointers) -> Pointers:
    """Return what one stack's launches read, under the names that a linear layer has.

    The second product may start while the first still reads its tokens' scales into L1, so it has scales of its own.
    """
    stored = {role: at[f"{side}_{role}"] for role in spec.op.layer.stored}
    first = {"y": at["inner"], "top_k": spec.top_k}
    second = {"x": at["inner"], "y": at["results"], "top_k": 0, "row_scale": at["inner_scale"]}
    return {**at, **stored, **(first if side == UP else second), "pairs": m * spec.top_k}

"""Which kernel and tile to use for a linear layer in each range of M: the candidates, best guess first.

The constants were fitted to timings on an H100.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import TypeVar

from mixq_onnx.plugins.launch.compiler import HOPPER
from mixq_onnx.plugins.launch.decode import Decode
from mixq_onnx.plugins.launch.expressions import ceil_div, round_up
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.mixed import EARLY_TOKENS, Mixed
from mixq_onnx.plugins.launch.node import Tactic
from mixq_onnx.plugins.launch.portable_tactics import portable_cycles, portable_options
from mixq_onnx.plugins.launch.prepare import team_size
from mixq_onnx.plugins.launch.product import Hopper
from mixq_onnx.plugins.launch.workspace import SPAN

_Kind = TypeVar("_Kind", bound=Tactic)

_CANDIDATES = 3
_ONE_LAUNCH = 32 * 4096 * 4096  # the multiply-adds up to which a weight-only layer is sooner done by the decode kernel
_STAGE_BYTES = 32 * 1024
_REGISTERS, _MOST_BARRIERS = 65536, 15
_TILES = (
    *((64, 32), (64, 64), (64, 96), (64, 128), (128, 64), (128, 96)),
    *((128, 128), (128, 192), (128, 224), (128, 256), (192, 128)),
)
_MOST_FOR_OWN_BLOCKS, _SMALL_WEIGHT_BYTES = 512, 4 << 20  # With more rows or more weights, latency hardly counts.
_LEAST_SPLIT_BYTES = 2048  # of K. Joining two parts takes as long as a few blocks of it.
_FEWEST_FOR_SECOND_TILE = 2048  # rows of a range
_WORTH_A_KERNEL = 0.96  # A second tile must save more than the estimates are off by.


def candidates(spec: LayerSpec, m: int, architecture: int, multiprocessors: int) -> list[Tactic]:
    if m <= 2 and architecture == HOPPER and (step := _one_step(spec, m, multiprocessors)):
        return [step]
    if m <= spec.weight_only_rows:
        fitting = (tactic for tactic in _decodes(spec, m, architecture, multiprocessors) if tactic.fits(spec))
        return list(dict.fromkeys(islice(fitting, _CANDIDATES)))
    chunks = _chunks(spec, m)
    if architecture != HOPPER:
        return _portable(spec, m, chunks, architecture, multiprocessors)
    teams = _teams(spec, m, chunks)
    if spec.converts_in_registers:
        return _quickest(_mixed(spec, m, chunks, teams), _mixed_cycles, spec, m, multiprocessors)
    best, *others = _quickest(_tiles(m, chunks, teams), _cycles, spec, m, multiprocessors)
    first = _with_own_blocks(best, spec, m, multiprocessors) or _with_second_tile(best, spec, m, multiprocessors)
    return [first, *others]


def with_gates(tactic: Hopper, spec: LayerSpec, m: int, multiprocessors: int) -> Hopper:
    """Return the layer's tactic, or the quickest other, whose tiles have whole boxes of gates and of their factors."""
    if all(tile.bn % 64 == 0 for tile in tactic.tiles):
        return tactic
    fitting = (tile for tile in _tiles(m, tactic.chunks, tactic.teams) if tile.bn % 64 == 0)
    return min(fitting, key=lambda tile: _cycles(tile, spec, m, multiprocessors))


def quantizing_for(tactic: Hopper, spec: LayerSpec, m: int) -> Hopper:
    """Return the tactic with a quantizing launch that suits this layer, which may have lost part of its prologue."""
    chunks = _chunks(spec, m)
    return replace(tactic, chunks=chunks, teams=_teams(spec, m, chunks))


def _tiles(m: int, chunks: int, teams: int) -> list[Hopper]:
    return [
        Hopper(bm, bn, cluster, chunks, teams) for bm, bn in _TILES for cluster in (1, 2) if bm * cluster <= max(m, 64)
    ]


def _with_own_blocks(tile: Hopper, spec: LayerSpec, m: int, multiprocessors: int) -> Hopper | None:
    """Return a tactic that gives each tile blocks of its own, if they all run at once. A long K gets two parts."""
    row_bytes = spec.k * spec.code_bytes
    is_short = m <= _MOST_FOR_OWN_BLOCKS and spec.n * row_bytes <= _SMALL_WEIGHT_BYTES
    if not is_short or tile.bm > 64 or tile.cluster > 1 or tile.count_blocks(spec, m) > multiprocessors:
        return None
    if row_bytes >= _LEAST_SPLIT_BYTES and row_bytes % 256 == 0 and not spec.op.heads:
        for bn in (32, 64):
            if (split := replace(tile, bn=bn, parts=2)).count_blocks(spec, m) <= multiprocessors:
                return split
    # The narrowest tiles pay only while they leave SMs free for the next launch.
    is_crowded = tile.bn == 32 and 2 * tile.count_blocks(spec, m) > multiprocessors
    return replace(tile, bn=64 if is_crowded else tile.bn, parts=1)


def _with_second_tile(tile: Hopper, spec: LayerSpec, m: int, multiprocessors: int) -> Hopper:
    """Add the tile that saves most in the range of rows that ends at `m`, if the first leaves waves half empty."""
    if m < _FEWEST_FOR_SECOND_TILE or spec.op.heads or spec.op.counted:
        return tile
    counts = [m * sixteenths // 16 for sixteenths in range(9, 17)]

    def total(pair: Sequence[Hopper]) -> float:
        return sum(min(_cycles(each, spec, count, multiprocessors) for each in pair) for count in counts)

    others = [each for each in _tiles(m, tile.chunks, tile.teams) if each.bm > 64 and each.cluster == 1]
    second = min((each for each in others if each.bn % 64 == 0), key=lambda each: total((tile, each)))
    if total((tile, second)) > _WORTH_A_KERNEL * total((tile,)):
        return tile
    percent = 100 * _wave_cycles(second, spec, 1) / _wave_cycles(tile, spec, 1)
    return replace(tile, second_bm=second.bm, second_bn=second.bn, second_percent=math.ceil(percent / _WORTH_A_KERNEL))


def _portable(spec: LayerSpec, m: int, chunks: int, architecture: int, multiprocessors: int) -> list[Tactic]:
    """The decode kernel gives a weight-only layer's answer for any number of tokens, and may save it a launch."""
    options = portable_options(spec, m, chunks, multiprocessors)
    products: list[Tactic] = _quickest(options, portable_cycles, spec, m, multiprocessors)
    if spec.op.rows or spec.op.dynamic or spec.fusion.changes_input or m > 32 or m * spec.n * spec.k > _ONE_LAUNCH:
        return products
    decode = next(tactic for tactic in _decodes(spec, m, architecture, multiprocessors) if tactic.fits(spec))
    return [decode, *products[: _CANDIDATES - 1]]


def _chunks(spec: LayerSpec, m: int) -> int:
    """Return how many times 8 values of a token one thread of the quantizing launch takes."""
    if m <= 512:  # Few tokens are soonest done by many threads each.
        return 1 if 512 < spec.k <= 4096 else 2
    choices = (3, 2) if spec.fusion.prologue.is_norm or spec.fusion.addend else (3, 4, 2)
    return min(choices, key=lambda chunks: round_up(spec.k, 8 * team_size(spec, chunks)))  # the fewest idle threads


def _teams(spec: LayerSpec, m: int, chunks: int) -> int:
    """Return how many teams of the quantizing launch fit in one SM's registers, or 0 for a team for each token."""
    if m <= 256 and spec.k <= 2048:  # So little work isn't slowed by crowding, and the product can start beside it.
        return 0
    size, fusion = team_size(spec, chunks), spec.fusion
    # A thread holds its part of this token and the next, of the gains and any other operand, and of z in fp32.
    factors = (2 if fusion.prologue.vectors else len(fusion.prologue.stored)) + 2 * fusion.normed_addend
    arrays = 3 + (fusion.addend or fusion.prologue.is_gated) + factors
    registers = (28 if factors else 16) + ceil_div(spec.k, 8 * size) * (8 + 2 * spec.item_bytes * arrays)
    threads = min(_REGISTERS // round_up(registers, 8) // 128 * 128, 1024)
    return min(threads // size, 32 if size == 32 else _MOST_BARRIERS)


def _quickest(
    tactics: Iterable[_Kind], cycles: Callable[..., float], spec: LayerSpec, m: int, multiprocessors: int
) -> list[_Kind]:
    """A counted layer's rows are partly padding, so its tactic should suit a range of counts."""
    counts = [ceil_div(m * sixteenths, 16) for sixteenths in range(5, 14)] if spec.op.counted else [m]
    by_time = sorted(tactics, key=lambda tactic: sum(cycles(tactic, spec, count, multiprocessors) for count in counts))
    return by_time[:_CANDIDATES]


def _share(spec: LayerSpec, m: int, tokens: int, multiprocessors: int) -> int:
    """Return the groups of 16 channels in a decoding block. There is one block for each SM, or a few waves of them."""
    share = ceil_div(ceil_div(spec.n, 16) * ceil_div(m, tokens), multiprocessors)
    return ceil_div(share, ceil_div(share, 14 if tokens <= 16 else 8))  # More would not fit in registers.


def _one_step(spec: LayerSpec, m: int, multiprocessors: int) -> Decode | None:
    """Return Hopper's tactic for one or two tokens, if a block can hold them and gains by that.

    Its constants come from timing whole decoders. How a launch overlaps its neighbours matters more here than its own
    speed, and the tuner, which repeats one layer, would not see that.
    """
    share, per_byte = _share(spec, m, m, multiprocessors), 1 + spec.packs_nibbles
    across = 1 if share <= 3 else 2
    # The launch after a short one should start beside it. A layer with no prologue usually follows attention.
    widens = spec.n >= 4 * spec.k and not spec.packs_nibbles  # as an MLP's first layer does
    is_short = spec.n * spec.k // per_byte < (40 if widens else 5 if spec.fusion.changes_input else 24) << 20
    follows_attention = is_short and spec.n <= spec.k <= 2 * spec.n
    if not (spec.fusion.changes_input or follows_attention or (spec.op.rotated and spec.packs_nibbles)):
        return None
    tactic = Decode(m, ceil_div(share, across), across, 8 // across, 113 if is_short else 227, most_stages=16)
    ahead = 1 if widens or (spec.packs_nibbles and spec.fusion.prologue.is_norm) else 2
    tactic = replace(tactic, ahead=ahead, lead=12, copy_engine=True, holds_tokens=True)
    for depth in (4, 2, 1):
        columns = 64 * per_byte * tactic.along * depth
        is_even = spec.k % columns == 0 and tactic.channels * columns // per_byte <= _STAGE_BYTES
        for kibibytes in (tactic.kibibytes, 227):
            if (is_even or depth == 1) and (deep := replace(tactic, depth=depth, kibibytes=kibibytes)).can_hold(spec):
                return deep
    return None


def _decodes(spec: LayerSpec, m: int, architecture: int, multiprocessors: int) -> Iterator[Decode]:
    """Eight warps and one block for each SM, and then ever smaller ones in case those don't fit."""
    tokens = min(m, 32 if spec.converts_weights and not spec.fits_registers else 16)
    for size, along in product(range(_share(spec, m, tokens, multiprocessors), 0, -1), (8, 4, 2)):
        across = 1 if size <= 3 else 2
        most_along = 4 if m > 16 and (spec.k <= 1024 or size > 2) else 8 // across
        tactic = Decode(tokens, ceil_div(size, across), across, min(along, most_along))
        # Holding the tokens saves a fused node a launch, and the loop over 4-bit weights its costly rotation.
        pays = spec.fusion.changes_input or (spec.op.rotated and spec.packs_nibbles)
        if architecture != HOPPER:
            if spec.packs_nibbles and tokens > 8 and size > 4:  # Wider warps would have no registers for their weights.
                tactic = Decode(tokens, 2, ceil_div(size, 2), min(along, 4 if size <= 6 else 2))
            if tactic.tiles * (1 + spec.packs_nibbles) <= 3 and (deep := replace(tactic, depth=2)).fits(spec):
                tactic = deep  # Otherwise too few weights would be on their way.
            holding = replace(tactic, holds_tokens=tokens <= 2 and pays)
            yield holding if holding.can_hold(spec) else tactic
            continue
        alone = replace(tactic, kibibytes=227, copy_engine=True)
        if spec.packs_nibbles and tokens > 2:  # Converting takes longer than loading, so x should come soon.
            alone = replace(alone, ahead=1)
        # Half an SM lets the next launch start early. That pays where a launch is short and needs few registers.
        halved = replace(alone, kibibytes=113, most_stages=8, ahead=3 if tokens <= 2 else 2, lead=6)
        short = m > 16 or spec.n * spec.k < (24 if tokens <= 2 else 4) * (1 + spec.packs_nibbles) << 20
        yield from (
            (alone,) if (tactic.tiles > 2 and m <= 16) or tokens > 16 else (halved, alone) if short else (alone, halved)
        )
    yield Decode(min(m, 8), 1, 1, 2)


def _mixed(spec: LayerSpec, m: int, chunks: int, teams: int) -> Iterator[Mixed]:
    for bm, (tiles, warpgroups), split in product((32, 64, 128, 256), ((1, 1), (1, 2), (1, 3), (2, 2)), (1, 2, 4)):
        if bm > m or not Mixed.has_registers(bm, tiles, warpgroups):
            continue
        tactic = Mixed(bm, tiles, warpgroups, 2 if m >= 1024 and split == 1 else 1, split, chunks, teams)
        if tactic.stages(spec)[0] >= 3:
            yield replace(tactic, late_tokens=tactic.may_prepare_tokens and _has_late_tokens(spec, m))


def _has_late_tokens(spec: LayerSpec, m: int) -> bool:
    """Return whether the product's three spare warps can prepare the tokens, and would keep up with it.

    A narrower layer reads new tokens too soon, and a shorter token doesn't repay the time that handing it over takes.
    """
    in_pieces = not (spec.op.rows or spec.fusion.prologue.is_norm or spec.fusion.addend or spec.fusion.lead)
    return in_pieces and m > EARLY_TOKENS and spec.n >= 3584 and spec.k >= 2048


def _mixed_cycles(tactic: Mixed, spec: LayerSpec, m: int, multiprocessors: int) -> float:
    """A span of K takes as long as converting and multiplying it, or as its load."""
    count, rows = ceil_div(m, tactic.bm) * ceil_div(spec.n, tactic.bn) * tactic.split, tactic.tiles * tactic.warpgroups
    at_once = (
        multiprocessors * 7 // 8 if tactic.split == 4 else multiprocessors
    )  # Clusters of four leave some SMs idle.
    multiplying = rows * (2 * spec.code_bytes * tactic.bm + 160) + 400
    loading = 0.0225 * tactic.stage_bytes(spec) * min(count / multiprocessors, 1)
    storing = 0.14 * tactic.bm * tactic.bn + (5300 if tactic.split > 1 else 0)
    return ceil_div(count, at_once) * (ceil_div(spec.k, SPAN * tactic.split) * max(multiplying, loading) + storing)


def _cycles(tile: Hopper, spec: LayerSpec, m: int, multiprocessors: int) -> float:
    count = tile.count_blocks(spec, m)
    waves = ceil_div(count, multiprocessors) * _wave_cycles(tile, spec, min(count / multiprocessors, 1))
    last_store = 11 * tile.bm * tile.bn / 64
    later_rope = 4500 + m * spec.changed_columns / 550 if spec.op.heads and not tile.applies_rope(spec) else 0
    return waves + last_store + 1100 * (tile.cluster - 1) + later_rope


def _wave_cycles(tile: Hopper, spec: LayerSpec, busy: float) -> float:
    """A block of K takes as long as its product or its load, and loads slow down as more of the SMs are `busy`."""
    multiplying = tile.bm * tile.bn / 64
    loading = 1.72 * (tile.bm + tile.bn / tile.cluster) * busy**0.5
    storing = (11 if tile.bn % 64 == 0 else 12) * multiplying + 3200  # other tiles leave in narrower boxes
    waiting = 150 if tile.bm == 64 else 100  # One warpgroup alone leaves the tensor cores idle for longer.
    return ceil_div(spec.k * spec.code_bytes, 128) * max(multiplying + waiting, loading) + storing

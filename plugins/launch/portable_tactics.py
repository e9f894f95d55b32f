"""The tiles from which a layer's portable product is chosen, and an estimate of their times.

The constants were fitted to timings on an H100. On another GPU the tuner picks among the three best guesses.
"""

from collections.abc import Iterator
from dataclasses import replace

from mixq_onnx.plugins.launch.expressions import ceil_div
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.portable import Portable

_AS_STORED = (
    Portable(32, 32, 32, 32, along=4, line=256),
    Portable(64, 32, 32, 32, along=4, line=256),
    Portable(64, 64, 32, 32, resident=2, line=128),
    Portable(64, 128, 64, 32, along=2, line=128),
    Portable(128, 64, 64, 32, along=2, line=128),
    Portable(96, 128, 48, 32, line=128),
    Portable(128, 96, 32, 96, resident=2),
    Portable(128, 128, 64, 64, resident=2),
    Portable(128, 192, 32, 96),
    Portable(128, 256, 64, 64),
)
_CONVERTED = (  # A tall warp converts each weight for more tokens.
    Portable(32, 64, 32, 32, along=2),
    Portable(32, 128, 32, 32, along=2),
    Portable(32, 256, 32, 32),
    Portable(64, 128, 64, 32),
    Portable(64, 128, 64, 32, along=2),
    Portable(64, 256, 64, 32),
    Portable(128, 128, 64, 32),
    Portable(128, 256, 128, 32),
)


def portable_options(spec: LayerSpec, m: int, chunks: int, multiprocessors: int) -> Iterator[Portable]:
    """Yield each tile that suits so many tokens, with the split of K that is best for it."""
    for tile in _CONVERTED if spec.converts_in_registers else _AS_STORED:
        # Blocks that are out of step in K each read the weights from memory, which only slow products can hide.
        pays = spec.converts_in_registers or tile.tiles(spec, m) < multiprocessors
        splits = (replace(tile, split=split, chunks=chunks) for split in ((1, 2, 4, 8, 16) if pays else (1,)))
        if tile.bm <= max(m, 32) and (fitting := [tactic for tactic in splits if tactic.fits(spec)]):
            yield min(fitting, key=lambda tactic: portable_cycles(tactic, spec, m, multiprocessors))


def portable_cycles(tactic: Portable, spec: LayerSpec, m: int, multiprocessors: int) -> float:
    """Return the time of the busiest SM. It is bound by its instructions, by its loads' latency, or by the memory."""
    tiles, blocks = tactic.tiles(spec, m), tactic.blocks(spec, m, multiprocessors)
    at_once, area = ceil_div(blocks, multiprocessors), tactic.bm * tactic.bn
    share = ceil_div(tiles, multiprocessors) if tactic.split == 1 else tiles / blocks * at_once
    (of_token, of_channel), stages = tactic.lines(spec), tactic.tile_stages(spec)
    down, across = tactic.warp_rows // 16, tactic.warp_columns // 8
    step = 5.1 * down * across + 3.1 * down + (6.2 if spec.converts_in_registers else 1.55) * across
    multiplying = tactic.places * of_token / 128 * step + 0.0032 * tactic.stage_bytes(spec) + 200 / at_once
    waiting = 1200 / (tactic.stages(spec) - 1) / at_once
    reading = spec.n * of_channel / multiprocessors / (10.5 if of_channel < 128 and not spec.packs_nibbles else 13)
    summing = stages * ((share * multiplying) ** 3 + (share * waiting) ** 3 + reading**3) ** (1 / 3)
    joining = 5000 + 0.09 * area * (1 + blocks / tiles) * at_once if tactic.split > 1 else 0
    joining += 600 if tactic.split > 1 and blocks % tiles else 0  # Some blocks then work on two tiles.
    return float(summing + 0.077 * share * area / at_once**0.7 + joining)

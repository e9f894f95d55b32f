"""Which kernel and tile to use for each range of M: the candidates, best guess first."""

from mixq_onnx.plugins.compiler import HOPPER
from mixq_onnx.plugins.kernels.decode import Decode
from mixq_onnx.plugins.kernels.product import Hopper, Portable
from mixq_onnx.plugins.launch import ceil_div
from mixq_onnx.plugins.layer import LayerSpec

Tactic = Decode | Hopper | Portable
Tactics = dict[int, Tactic]
"""By the largest M of each range, ascending. The last range has no end."""

ROW_BOUNDS = tuple(2**power for power in range(3, 15))
TYPICAL_MULTIPROCESSORS = 128


def bounds_for(most_rows: int) -> list[int]:
    return [bound for bound in ROW_BOUNDS if bound // 2 < most_rows or bound == ROW_BOUNDS[0]]


def default_tactics(spec: LayerSpec, architecture: int, multiprocessors: int, most_rows: int) -> Tactics:
    return {m: candidates(spec, m, architecture, multiprocessors)[0] for m in bounds_for(most_rows)}


def candidates(spec: LayerSpec, m: int, architecture: int, multiprocessors: int) -> list[Tactic]:
    if m <= spec.weight_only_rows:
        return [Decode(min(ceil_div(m, 8), 2), 2, 4, 3, 2)]
    if architecture == HOPPER:
        return [Hopper(128, 128)]
    fills = ceil_div(m, 128) * ceil_div(spec.n, 128) >= multiprocessors
    return [Portable(size, size) for size in ((128, 64) if fills else (64, 128))]

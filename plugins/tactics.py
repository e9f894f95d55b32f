"""Which kernel and tile to use for a linear layer in each range of M: the candidates, best guess first."""

from mixq_onnx.plugins.compiler import HOPPER
from mixq_onnx.plugins.kernels.decode import Decode
from mixq_onnx.plugins.kernels.product import Hopper, Portable
from mixq_onnx.plugins.launch import ceil_div
from mixq_onnx.plugins.layer import LayerSpec
from mixq_onnx.plugins.node import Tactic


def candidates(spec: LayerSpec, m: int, architecture: int, multiprocessors: int) -> list[Tactic]:
    if m <= spec.weight_only_rows:
        return [Decode(min(ceil_div(m, 8), 2), 2, 1, 4)]
    if architecture == HOPPER:
        return [Hopper(128, 128), Hopper(64, 64)]
    fills = ceil_div(m, 128) * ceil_div(spec.n, 128) >= multiprocessors
    return [Portable(size, size) for size in ((128, 64) if fills else (64, 128))]

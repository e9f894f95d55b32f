"""Launches of decode.cu."""

import struct
from dataclasses import dataclass

from mixq_onnx.ops.prologues import PLAIN
from mixq_onnx.plugins.compiler import Source
from mixq_onnx.plugins.kernels.prepare import prepare
from mixq_onnx.plugins.launch import Launch, Pointers, ceil_div
from mixq_onnx.plugins.layer import LayerSpec


@dataclass(frozen=True)
class Decode:
    """The kernel's opening comment explains the fields. `split` above 1 needs Hopper."""

    octets: int
    tiles: int
    warps: int
    stages: int
    resident: int = 1
    """Blocks that must fit on an SM together, which limits their registers."""
    split: int = 1
    early: bool = False
    """Whether the next launch may start as soon as this one has, or only once this one has read its weights."""
    prefetch: int = 8
    """MiB of weights that are requested before x is ready."""

    @property
    def shared_bytes(self) -> int:
        channels, tokens = 16 * self.tiles, 8 * self.octets
        each_warp = max(self.stages * channels * 128, 4 * tokens * (channels + 4))
        return self.warps * each_warp + 4 * self.split * tokens * channels * (self.split > 1)

    def launches(self, spec: LayerSpec, m: int, at: Pointers, multiprocessors: int) -> list[Launch]:
        before = []
        if spec.fusion.prologue is not PLAIN:
            at = {"transformed": at["scratch"], **at}
            before, at = [prepare(spec, m, at, 1, operands=False)], {**at, "x": at["transformed"]}
        source = Source.of(
            "decode.cu",
            {**spec.defines, "ROWS": "UNROUNDED"},
            OCTETS=self.octets,
            TILES=self.tiles,
            WARPS=self.warps,
            STAGES=self.stages,
            RESIDENT=self.resident,
            SPLIT=self.split,
            EARLY=self.early,
            ALIGNED=spec.aligned,
            OUTLIERS_ALIGNED=spec.outliers % 8 == 0,
            RESIDUAL=spec.fusion.residual,
        )
        names = "x", "column_gain", "residual", "weight", "groups", "outlier_weight", "outlier_index", "scale", "bias"
        sizes = m, spec.n, spec.k, spec.outliers, spec.group_shift, prefetch_per_channel(spec, self.prefetch)
        channels, tokens = 16 * self.tiles, 8 * self.octets
        launch = Launch(
            source=source,
            entry="decode",
            grid=(ceil_div(spec.n, channels) * self.split, ceil_div(m, tokens)),
            threads=32 * self.warps,
            params=struct.pack("10Q6i", *(at.get(name, 0) for name in names), at["y"], *sizes),
            shared_bytes=self.shared_bytes,
            cluster=self.split,
        )
        return [*before, launch]


def prefetch_per_channel(spec: LayerSpec, mebibytes: int) -> int:
    return (mebibytes << 20) // spec.n // 256 * 256

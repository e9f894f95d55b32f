"""Launches of decode.cu."""

import struct
from dataclasses import dataclass

from mixq_onnx.ops.prologues import PLAIN
from mixq_onnx.plugins.compiler import Source
from mixq_onnx.plugins.kernels.prepare import prepare
from mixq_onnx.plugins.launch import Launch, Pointers, ceil_div, round_up
from mixq_onnx.plugins.layer import LayerSpec


_MOST_GROUP_BYTES = 32 * 1024


@dataclass(frozen=True)
class Decode:
    """The kernel's opening comment explains the fields. `along * depth` is a power of two, from 2 up."""

    octets: int
    tiles: int
    across: int
    along: int
    depth: int = 1
    kibibytes: int = 99
    """Of shared memory, which sets the number of buffers and of blocks on an SM."""
    prefetch: int = 8
    """MiB of weights that are requested before x is ready."""

    @property
    def channels(self) -> int:
        return 16 * self.tiles * self.across

    def stages(self, spec: LayerSpec) -> int:
        """The tactic needs 2 or more."""
        return min((1024 * self.kibibytes - self._other_bytes(spec)) // self._stage_bytes(spec), 12)

    def _stage_bytes(self, spec: LayerSpec) -> int:
        spread = spec.item_bytes * (2 if spec.packs_nibbles else 1)
        return 64 * self.depth * self.along * (self.channels + (1 + 8 * self.octets) * spread)

    def _group_bytes(self, spec: LayerSpec) -> int:
        """0 where the groups are too many to keep in shared memory."""
        size = 2 * self.channels * ceil_div(spec.k, spec.group_size) * spec.packs_nibbles
        return size if size <= _MOST_GROUP_BYTES else 0

    def _other_bytes(self, spec: LayerSpec) -> int:
        return 8 * self.channels + round_up(self._group_bytes(spec), 1024)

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
            ACROSS=self.across,
            ALONG=self.along,
            DEPTH=self.depth,
            STAGES=self.stages(spec),
            RESIDENT=max(1, min(228 // (self.kibibytes + 1), 16 // (self.across * self.along))),
            STAGE_GROUPS=self._group_bytes(spec) > 0,
            ALIGNED=spec.aligned,
            OUTLIERS_ALIGNED=spec.outliers % 8 == 0,
            RESIDUAL=spec.fusion.residual,
        )
        names = "x", "column_gain", "residual", "weight", "groups", "outlier_weight", "outlier_index", "scale", "bias"
        sizes = m, spec.n, spec.k, spec.outliers, spec.group_shift, prefetch_per_channel(spec, self.prefetch)
        launch = Launch(
            source=source,
            entry="decode",
            grid=(ceil_div(spec.n, self.channels), ceil_div(m, 8 * self.octets)),
            threads=32 * self.across * self.along,
            params=struct.pack("10Q6i", *(at.get(name, 0) for name in names), at["y"], *sizes),
            shared_bytes=1024 * self.kibibytes,
        )
        return [*before, launch]


def prefetch_per_channel(spec: LayerSpec, mebibytes: int) -> int:
    return (mebibytes << 20) // spec.n // 256 * 256

"""Launches of mixed.cu, after those that prepare its operands."""

from dataclasses import dataclass

from mixq_onnx.plugins.launch.arguments import Argument, Kind, TensorMap, fields
from mixq_onnx.plugins.launch.compiler import Source
from mixq_onnx.plugins.launch.description import Launch, Pointers
from mixq_onnx.plugins.launch.expressions import Value, ceil_div, minimum
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.prepare import detect, prepare
from mixq_onnx.plugins.launch.product import product_fields
from mixq_onnx.plugins.launch.wgmma import wgmma_defines
from mixq_onnx.plugins.launch.workspace import SPAN, Operands

_KEPT_BYTES = 64
_SHARED_BYTES = 227 * 1024
_MOST_STAGES = 16
_BAND_TOKENS = 2048  # Tiles of so many tokens are finished together.


@dataclass(frozen=True)
class Mixed:
    """The kernel's opening comment explains the first five fields, and `prepare` the others.

    At most one of `sharers` and `split` exceeds 1.
    """

    bm: int
    tiles: int
    warpgroups: int
    sharers: int = 1
    split: int = 1
    chunks: int = 2
    teams: int = 0

    @property
    def bn(self) -> int:
        return 64 * self.tiles * self.warpgroups

    def stages(self, spec: LayerSpec) -> int:
        return min((_SHARED_BYTES - self._other_bytes()) // self.stage_bytes(spec), _MOST_STAGES)

    def stage_bytes(self, spec: LayerSpec) -> int:
        return self.bm * SPAN * spec.code_bytes + self.bn * _span_bytes(spec) + 16  # with its two barriers

    def _other_bytes(self) -> int:
        """Count the sums that other blocks hand over, the tokens' scales, and room to align."""
        return (4 * self.bm * self.bn if self.split > 1 else 0) + 8 * self.warpgroups * self.bm + 1024

    def launches(self, spec: LayerSpec, m: Value, at: Pointers, multiprocessors: Value) -> list[Launch]:
        operands, cluster = Operands.of(spec, m, at, in_registers=True), self.sharers * self.split
        sums = self.tiles * self.bm // 2
        registers = {2: 232 if sums > 64 else 0, 3: 160 if sums > 32 else 0}.get(self.warpgroups, 0)
        source = Source.of(
            "mixed.cu",
            spec.defines | wgmma_defines("TILE", self.bm, first_in_registers=True),
            BM=self.bm,
            TILES=self.tiles,
            WARPGROUPS=self.warpgroups,
            SHARERS=self.sharers,
            SPLIT=self.split,
            STAGES=self.stages(spec),
            REGISTERS=registers,
            GROUP_SHIFT=spec.group_shift,
            RESIDUAL=spec.fusion.residual,
            COUNTED=spec.op.counted,
            WHOLE_RUNS=spec.n % (4 * self.tiles) == 0,
        )
        maps = fields(
            Kind.MAP,
            codes=TensorMap(operands.codes, self.bm // self.sharers),
            levels=TensorMap(operands.levels, self.bn, _span_bytes(spec)),
            kept=TensorMap(operands.kept, self.bm // self.sharers, _KEPT_BYTES),
            outlier_weight=TensorMap(operands.outlier_weight, self.bn, _KEPT_BYTES),
        )
        argument = Argument(
            "Params",
            maps,
            product_fields(spec, at, operands, _BAND_TOKENS // self.bm),
            fields(Kind.POINTER, groups=at.get("groups", 0)),
            fields(Kind.INT, k=spec.k),
        )
        clusters = ceil_div(m, self.bm) * ceil_div(spec.n, self.bn * self.sharers)
        if self.split == 1:  # Blocks that split K have room to add up one tile only.
            clusters = minimum(clusters, multiprocessors // cluster)
        launch = Launch(
            kernel=source,
            entry="mixed",
            grid=(clusters * cluster, 1),
            threads=128 * self.warpgroups + (128 if registers else 32),
            argument=argument,
            shared_bytes=self.stages(spec) * self.stage_bytes(spec) + self._other_bytes(),
            cluster=cluster,
        )
        quantize = prepare(spec, m, at, multiprocessors, self.chunks, self.teams, in_registers=True)
        return [*detect(spec, m, at), quantize, launch]


def _span_bytes(spec: LayerSpec) -> int:
    return SPAN // 2 if spec.packs_nibbles else SPAN

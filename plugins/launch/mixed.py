"""Launches of mixed.cu, after those that prepare its operands."""

from dataclasses import dataclass

from mixq_onnx.plugins.launch.arguments import Argument, Field, Kind, TensorMap, fields, nested
from mixq_onnx.plugins.launch.description import Launch, Pointers, require
from mixq_onnx.plugins.launch.expressions import Value, ceil_div, minimum
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.pair_sums import sum_fields
from mixq_onnx.plugins.launch.prepare import detect, prepare, token_defines, token_fields
from mixq_onnx.plugins.launch.product import product_fields
from mixq_onnx.plugins.launch.source import Source
from mixq_onnx.plugins.launch.wgmma import wgmma_form
from mixq_onnx.plugins.launch.workspace import SPAN, Operands, kept_pitch

_KEPT_BYTES = 64
_SHARED_BYTES, _RESERVED_BYTES = 228 * 1024, 1024  # those of an SM, and what each block costs
_MOST_GROUP_BYTES = 96 * 1024  # for the blocks on an SM together
_MOST_STAGES = 16
_BAND_TOKENS = 2048  # Tiles of so many tokens are finished together.
_COUNTERS = "row_scale"  # Weight-only tokens have no scales, so this part of the workspace is free.

EARLY_TOKENS = 1024
"""About as many as one wave of tiles reads in a wide layer. With late tokens this is also the band."""


@dataclass(frozen=True)
class Mixed:
    """The kernel's opening comment explains the first five fields and the last three, and `prepare` the others.

    With `late_tokens` the product prepares all but the first `EARLY_TOKENS` itself.
    """

    bm: int
    tiles: int
    warpgroups: int
    sharers: int = 1
    split: int = 1
    chunks: int = 2
    teams: int = 0
    late_tokens: bool = False
    resident: int = 1
    depth: int = 1
    sums: bool = False

    def __post_init__(self) -> None:
        require(self, self.bm in range(8, 257, 8), "a tile has whole octets of tokens, up to 256")
        require(self, self.resident == 1 or not any(self._registers()), "its warps take a whole SM's registers")
        require(self, self.has_registers(self.bm, self.tiles, self.warpgroups), "its sums must fit in registers")
        require(self, 1 in (self.sharers, self.split), "a cluster either shares tokens or splits K")
        require(self, {self.sharers, self.split} <= {1, 2, 4}, "a cluster has 1, 2 or 4 blocks")
        require(self, self.may_prepare_tokens or not self.late_tokens, "no warp would prepare its late tokens")

    @staticmethod
    def has_registers(bm: int, tiles: int, warpgroups: int) -> bool:
        """Return whether a block's registers hold the sums of such a tile."""
        return warpgroups in (1, 2, 3) and 0 < bm * tiles <= (128 if warpgroups == 3 else 256)

    @property
    def may_prepare_tokens(self) -> bool:
        """Whether the block has spare warps with enough registers for that, and no part of K to hand over."""
        return self.warpgroups == 2 and self.bm == 256 and self.split == 1

    @property
    def bn(self) -> int:
        return 64 * self.tiles * self.warpgroups

    def stages(self, spec: LayerSpec) -> tuple[int, int]:
        """Return how many buffers of tokens, and how many of weights, shared memory holds."""
        room = _SHARED_BYTES // self.resident - _RESERVED_BYTES
        stages = min((room - self._other_bytes(spec)) // self.stage_bytes(spec), _MOST_STAGES)
        one_more = stages == 2 and self._shared_bytes(spec, 3, 2) <= room
        return stages + one_more, stages

    def stage_bytes(self, spec: LayerSpec) -> int:
        return self._token_bytes(spec) + self.bn * self._row_bytes(spec)

    def _token_bytes(self, spec: LayerSpec) -> int:
        return self.bm * self.depth * SPAN * spec.code_bytes

    def _row_bytes(self, spec: LayerSpec) -> int:
        """Return those of one channel's weights in a buffer."""
        return self.depth * SPAN * spec.op.grid.bits // 8

    def _is_narrow(self, spec: LayerSpec) -> bool:
        return spec.is_stack and self.bm < 128

    def _staged_groups(self, spec: LayerSpec) -> int:
        """Return the groups of a row if they go through shared memory, and else 0.

        A wide tile of float tokens has the time to fetch them span by span, and no buffer to spare.
        """
        count = ceil_div(spec.k, spec.group_size) * spec.op.grid.grouped
        pays = self._is_narrow(spec) or (spec.is_stack and spec.op.rows)
        return count if pays and spec.n % 8 == 0 and 2 * count * self.bn * self.resident <= _MOST_GROUP_BYTES else 0

    def _other_bytes(self, spec: LayerSpec) -> int:
        """Count the sums that other blocks hand over, the tokens' scales, groups, barriers, and room to align."""
        sums = 4 * self.bm * self.bn if self.split > 1 else 0
        count = self._staged_groups(spec)
        groups = self.bn * (2 * count + (4 if count % 16 else 20)) if count else 0
        return sums + groups + (8 * self.warpgroups * self.bm if spec.op.rows else 0) + 16 * _MOST_STAGES + 1024

    def _shared_bytes(self, spec: LayerSpec, token_stages: int, weight_stages: int) -> int:
        buffers = token_stages * self._token_bytes(spec) + weight_stages * self.bn * self._row_bytes(spec)
        return buffers + self._other_bytes(spec)

    def launches(self, spec: LayerSpec, m: Value, at: Pointers, multiprocessors: Value) -> list[Launch]:
        operands, cluster = Operands.of(spec, m, at, in_registers=True), self.sharers * self.split
        token_stages, weight_stages = self.stages(spec)
        registers, producer_registers = self._registers()
        late_defines = token_defines(spec, 32) if self.late_tokens else {}
        source = Source.of(
            "mixed.cu",
            spec.defines | spec.weight_defines | late_defines | (spec.sum_defines if self.sums else {}),
            TILE=wgmma_form(self.bm, first_in_registers=True),
            BM=self.bm,
            TILES=self.tiles,
            WARPGROUPS=self.warpgroups,
            SHARERS=self.sharers,
            SPLIT=self.split,
            STAGES=token_stages,
            WEIGHT_STAGES=weight_stages,
            REGISTERS=registers,
            PRODUCER_REGISTERS=producer_registers,
            RESIDENT=self.resident,
            DEPTH=self.depth,
            SUMS_PAIRS=self.sums,
            STAGED_GROUPS=self._staged_groups(spec),
            NARROW_TILES=ceil_div(spec.n, self.bn) if self._is_narrow(spec) else 0,
            FROM_BOTH_ENDS=self._is_narrow(spec) and self._staged_groups(spec) > 0 and spec.row_bytes % 128 > 0,
            GROUP_SHIFT=spec.group_shift,
            RESIDUAL=spec.fusion.residual,
            GATE=spec.fusion.gate,
            COUNTED=spec.op.counted,
            LATE_TOKENS=self.late_tokens,
            WHOLE_RUNS=spec.n % (4 * self.tiles) == 0,
        )
        maps = fields(
            Kind.MAP,
            codes=TensorMap(operands.codes, self.bm // self.sharers),
            levels=TensorMap(operands.levels, self.bn, self._row_bytes(spec)),
            kept=TensorMap(operands.kept, self.bm // self.sharers, _KEPT_BYTES),
            outlier_weight=TensorMap(operands.outlier_weight, self.bn, _KEPT_BYTES),
        )
        argument = Argument(
            "Params",
            maps,
            product_fields(spec, at, operands, (EARLY_TOKENS if self.late_tokens else _BAND_TOKENS) // self.bm),
            fields(Kind.POINTER, groups=at.get("groups", 0)),
            fields(Kind.INT, k=spec.k),
            _late_fields(spec, at) if self.late_tokens else [],
            sum_fields(at) + fields(Kind.POINTER, sorted_pair=at["sorted_pair"]) if self.sums else [],
        )
        clusters = ceil_div(m, self.bm) * ceil_div(spec.n, self.bn * self.sharers)
        if self.split == 1:  # Blocks that split K have room to add up one tile only.
            clusters = minimum(clusters, multiprocessors * self.resident // cluster)
        launch = Launch(
            kernel=source,
            entry="mixed",
            grid=(clusters * cluster, 1),
            threads=128 * self.warpgroups + (128 if registers else 32),
            argument=argument,
            shared_bytes=self._shared_bytes(spec, token_stages, weight_stages),
            cluster=cluster,
        )
        return [*detect(spec, m, at), self._prepare(spec, m, at, multiprocessors), launch]

    def _prepare(self, spec: LayerSpec, m: Value, at: Pointers, multiprocessors: Value) -> Launch:
        counters = (at["finished"], at["tokens"] * ceil_div(spec.n, self.bn)) if self.sums else None
        if self.late_tokens:
            m, counters = minimum(m, EARLY_TOKENS), (at[_COUNTERS], 1 + ceil_div(m, self.bm))
        return prepare(spec, m, at, multiprocessors, self.chunks, self.teams, in_registers=True, counters=counters)

    def _registers(self) -> tuple[int, int]:
        """Return those of a consumer and of a producer thread, or zeros where an even share is enough."""
        sums = self.tiles * self.bm // 2
        if self.warpgroups == 2 and sums > 64:
            return (216, 72) if self.late_tokens else (232, 40)
        return (160, 32) if self.warpgroups == 3 and sums > 32 else (0, 0)


def _late_fields(spec: LayerSpec, at: Pointers) -> list[Field]:
    pointers = fields(Kind.POINTER, codes=at["codes"], kept=at["kept"], counters=at[_COUNTERS])
    sizes = fields(Kind.INT, first=EARLY_TOKENS, kept_pitch=kept_pitch(spec))
    return nested("late", token_fields(spec, at) + pointers + sizes)

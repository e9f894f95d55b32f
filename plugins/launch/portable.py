"""Launches of portable.cu, after those that prepare its operands."""

from dataclasses import dataclass
from typing import Any

from mixq_onnx.plugins.launch.arguments import Argument, Kind, fields, nested
from mixq_onnx.plugins.launch.description import Launch, Pointers, require
from mixq_onnx.plugins.launch.expressions import Value, ceil_div, minimum
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.prepare import detect, prepare
from mixq_onnx.plugins.launch.product import product_defines, product_fields
from mixq_onnx.plugins.launch.source import Source
from mixq_onnx.plugins.launch.workspace import MOST_SPLIT, SIGNAL_BYTES, SPAN, Operands, may_split, split_bytes

_SM_BYTES, _RESERVED_BYTES = 100 * 1024, 1024  # the shared memory of sm_86, sm_89 and sm_120, and what a block costs
_SM_REGISTERS, _MOST_REGISTERS, _OTHER_REGISTERS = 65536, 256, 64
_PATCH_BYTES, _STEP_BYTES, _PLAN_BYTES = 2048, 32, 768
_MOST_SPLIT_BLOCKS, _MOST_SPLIT_STAGES = 1024, 2048  # The kernel shares the stages out in 32 bits.
_MOST_STAGES = 8
_BAND_TOKENS = 1024  # Tiles of so many tokens are finished together.


@dataclass(frozen=True)
class Portable:
    """The opening comments of portable.cu and portable_work.cuh explain the first six fields."""

    bm: int
    bn: int
    warp_rows: int = 32
    warp_columns: int = 32
    along: int = 1
    split: int = 1
    resident: int = 1
    """The blocks on an SM. Together they have the shared memory of the smallest one."""
    line: int = 64
    """The bytes of a token in a stage, unless the weights are converted: a stage is then one span."""
    chunks: int = 2
    """`prepare` explains this."""

    def __post_init__(self) -> None:
        has_patches = self.warp_rows % 16 == self.warp_columns % 32 == 0
        is_even = self.bm % self.warp_rows == self.bn % self.warp_columns == 0
        require(self, has_patches and is_even, "warps share a tile out in patches of 16 tokens by 32 channels")
        require(self, self.warps in (4, 8, 16), "a block has 4, 8 or 16 warps")
        registers = min(_SM_REGISTERS // (32 * self.warps * self.resident), _MOST_REGISTERS)
        sums = self.warp_rows * self.warp_columns // 32
        require(self, sums + _OTHER_REGISTERS <= registers, "its sums must fit in registers")
        require(self, 1 <= self.split <= MOST_SPLIT, f"up to {MOST_SPLIT} blocks work for each tile")
        require(self, self.line in (64, 128, 256), "copies come in whole lines")

    @property
    def places(self) -> int:
        """The warps that have different parts of a tile."""
        return self.bm // self.warp_rows * (self.bn // self.warp_columns)

    @property
    def warps(self) -> int:
        return self.places * self.along

    @property
    def part_bytes(self) -> int:
        """The size of the kernel's `Part`."""
        return SIGNAL_BYTES + 4 * self.bm * self.bn

    def _has_half_spans(self, spec: LayerSpec) -> bool:
        """Return whether 8-bit weights come 64 columns at a time, since whole spans would leave under three buffers."""
        is_large = 3 * SPAN * (spec.code_bytes * self.bm + self.bn) > self._room
        return spec.converts_in_registers and not spec.packs_nibbles and is_large

    @property
    def _room(self) -> int:
        return _SM_BYTES // self.resident - _RESERVED_BYTES - _PLAN_BYTES

    def lines(self, spec: LayerSpec) -> tuple[int, int]:
        """Return the bytes in a stage of a token, and of a channel."""
        if spec.converts_in_registers:
            span = SPAN // 2 if self._has_half_spans(spec) else SPAN
            return span * spec.code_bytes, span * spec.op.grid.bits // 8
        return self.line, self.line

    def stage_bytes(self, spec: LayerSpec) -> int:
        of_token, of_channel = self.lines(spec)
        return self.bm * of_token + self.bn * of_channel

    def stages(self, spec: LayerSpec) -> int:
        return min(self._room // self.stage_bytes(spec), _MOST_STAGES)

    def tile_stages(self, spec: LayerSpec) -> int:
        """Return the stages of one tile, for its codes and its outlier columns."""
        of_token, of_channel = self.lines(spec)
        return ceil_div(spec.k * spec.code_bytes, of_token) + ceil_div(spec.kept_bytes, of_channel)

    def fits(self, spec: LayerSpec) -> bool:
        """Return whether there are two buffers, each with two steps for every warp and room to join their sums."""
        has_steps = self.lines(spec)[0] >= 2 * _STEP_BYTES * self.along
        joins = self.stage_bytes(spec) >= _PATCH_BYTES * self.places * (self.along - 1)
        splits = may_split(spec) and self.tile_stages(spec) < _MOST_SPLIT_STAGES
        return self.stages(spec) >= 2 and has_steps and joins and (self.split == 1 or splits)

    def tiles(self, spec: LayerSpec, m: Value) -> Any:
        return ceil_div(m, self.bm) * ceil_div(spec.n, self.bn)

    def blocks(self, spec: LayerSpec, m: Value, multiprocessors: Value) -> Any:
        """Return the size of the grid. Where K is split, the workspace must have a part for each block."""
        blocks = minimum(self.tiles(spec, m) * self.split, multiprocessors * self.resident)
        if self.split == 1:
            return blocks
        return minimum(blocks, minimum(split_bytes(spec, m) // self.part_bytes, _MOST_SPLIT_BLOCKS))

    def launches(self, spec: LayerSpec, m: Value, at: Pointers, multiprocessors: Value) -> list[Launch]:
        require(self, self.fits(spec), f"it doesn't fit a {spec.op_type}")
        in_registers, halves = spec.converts_in_registers, self._has_half_spans(spec)
        operands = Operands.of(spec, m, at, in_registers)
        weights = {**spec.weight_defines, "GROUP_SHIFT": spec.group_shift} if in_registers else {}
        source = Source.of(
            "portable.cu",
            product_defines(spec) | weights,
            **{"HALF_SPANS": True} if halves else {},
            BM=self.bm,
            BN=self.bn,
            WARP_ROWS=self.warp_rows,
            WARP_COLUMNS=self.warp_columns,
            ALONG=self.along,
            SPLITS=self.split > 1,
            RESIDENT=self.resident,
            THREADS=32 * self.warps,
            LINE=self.lines(spec)[0],
            STAGES=self.stages(spec),
            IN_REGISTERS=in_registers,
            WHOLE_UNITS=all(matrix.row_bytes % 16 == 0 for matrix in vars(operands).values()),
            WHOLE_RUNS=spec.n % 8 == 0,
        )
        matrices = (
            nested(
                f"operands.{name}",
                fields(Kind.POINTER, start=matrix.address)
                + fields(Kind.INT, pitch=matrix.pitch, row_bytes=matrix.row_bytes),
            )
            for name, matrix in vars(operands).items()
        )
        argument = Argument(
            "Params",
            *matrices,
            product_fields(spec, at, operands, band=ceil_div(_BAND_TOKENS, self.bm)),
            fields(Kind.POINTER, parts=at.get("parts", 0), groups=at.get("groups", 0)),
            fields(Kind.INT, k=spec.k, split=self.split),
        )
        launch = Launch(
            kernel=source,
            entry="portable",
            grid=(self.blocks(spec, m, multiprocessors), 1),
            threads=32 * self.warps,
            argument=argument,
            shared_bytes=self.stages(spec) * self.stage_bytes(spec) + _PLAN_BYTES,
        )
        quantize = prepare(spec, m, at, multiprocessors, self.chunks, in_registers=in_registers, half_spans=halves)
        return [*detect(spec, m, at), quantize, launch]

"""Launches of hopper.cu, after those that prepare its operands, and what every product is given."""

from dataclasses import dataclass

from mixq_onnx.ops.vectors import GATE
from mixq_onnx.plugins.launch.arguments import Argument, Field, Kind, Matrix, TensorMap, fields, nested
from mixq_onnx.plugins.launch.attention_heads import rope_defines
from mixq_onnx.plugins.launch.description import Launch, Pointers, require
from mixq_onnx.plugins.launch.expressions import Value, ceil_div, minimum
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.prepare import detect, prepare, vector_fields
from mixq_onnx.plugins.launch.source import Source
from mixq_onnx.plugins.launch.wgmma import wgmma_form
from mixq_onnx.plugins.launch.workspace import Operands

_BLOCK_BYTES = 128
_HOPPER_SHARED_BYTES = 227 * 1024
_MOST_STAGES = 16
_BAND = 16  # tile rows that are finished together


def product_fields(spec: LayerSpec, at: Pointers, operands: Operands, band: int) -> list[Field]:
    """Return the member `product` of every product kernel's argument."""
    addresses = {name: at.get(name, 0) for name in ("row_scale", "scale", "bias", "residual", "y", "count")}
    sizes = fields(Kind.INT, m=operands.codes.rows, n=spec.n, k_bytes=operands.codes.row_bytes)
    sizes += fields(Kind.INT, kept_bytes=operands.kept.row_bytes, band=band)
    experts = fields(Kind.POINTER, tiles=at["tiles"]) if spec.is_stack else []
    return nested("product", fields(Kind.POINTER, **addresses) + vector_fields(spec, at, GATE) + sizes + experts)


def product_defines(spec: LayerSpec) -> dict[str, object]:
    return {**spec.defines, "RESIDUAL": spec.fusion.residual, "GATE": spec.fusion.gate, "COUNTED": spec.op.counted}


@dataclass(frozen=True)
class Hopper:
    """The kernel's opening comment explains the first three fields, and `prepare` the others."""

    bm: int
    bn: int
    cluster: int = 1
    chunks: int = 2
    teams: int = 0

    def __post_init__(self) -> None:
        require(self, self.bm in (64, 128, 192), "a block has one to three warpgroups of 64 tokens")
        widest = 128 if self.bm == 192 else 256
        require(self, self.bn in range(32, widest + 1, 32), f"its channels are a multiple of 32 up to {widest}")
        require(self, self.cluster in (1, 2), "a cluster has 1 or 2 blocks")

    def launches(self, spec: LayerSpec, m: Value, at: Pointers, multiprocessors: Value) -> list[Launch]:
        operands, cluster = Operands.of(spec, m, at), self.cluster
        box = 0 if spec.item_bytes == 4 or spec.n % 8 else 32 if self.bn % 64 else 64
        rope = self.applies_rope(spec)
        normed = rope and spec.op.normed
        stages, buffers = self._stages(box, 1, normed), 1
        if self._stages(box, 2, normed) >= min(stages, 6):
            stages, buffers = self._stages(box, 2, normed), 2
        wide = self.bm == 128 and self.bn > 128
        source = Source.of(
            "hopper.cu",
            product_defines(spec) | ({**rope_defines(spec), "CHANGED_COLUMNS": spec.changed_columns} if rope else {}),
            ROPE=rope,
            NORMED=normed,
            FIRST=wgmma_form(self.bn, adds=False),
            TILE=wgmma_form(self.bn),
            BM=self.bm,
            BN=self.bn,
            CLUSTER=cluster,
            STAGES=stages,
            BOX=box,
            BUFFERS=buffers,
            WIDE=wide,
            KEPT_STEPS=min(ceil_div(operands.kept.row_bytes, 32), 4),
        )
        tokens = minimum(operands.codes.rows, self.bm)
        maps = fields(
            Kind.MAP,
            codes=TensorMap(operands.codes, tokens),
            levels=TensorMap(operands.levels, self.bn // cluster),
            kept=TensorMap(operands.kept, tokens),
            outlier_weight=TensorMap(operands.outlier_weight, self.bn // cluster),
            y=TensorMap(Matrix(at["y"], m, 2 * spec.n, 2 * spec.n), 16, 2 * box) if box else None,
        )
        tables = fields(Kind.POINTER, gamma=at.get("head_gamma", 0), cos=at.get("cos", 0), sin=at.get("sin", 0))
        argument = Argument(
            "Params",
            maps,
            product_fields(spec, at, operands, _BAND // cluster),
            fields(Kind.POINTER, stored_outliers=0 if spec.copies_outliers else at["outlier_weight"]),
            nested("steps", tables + fields(Kind.INT, table_rows=at.get("table_rows", 0))),
            nested("steps", fields(Kind.FLOAT, epsilon=spec.head_epsilon)),
        )
        tiles = ceil_div(m, self.bm * cluster) * ceil_div(spec.n, self.bn)
        launch = Launch(
            kernel=source,
            entry="hopper",
            grid=(minimum(tiles, multiprocessors // cluster) * cluster, 1),
            threads=2 * self.bm + (128 if wide else 32),
            argument=argument,
            shared_bytes=stages * self._stage_bytes() + self._other_bytes(box, buffers, normed),
            cluster=cluster,
        )
        return [*detect(spec, m, at), prepare(spec, m, at, multiprocessors, self.chunks, self.teams), launch]

    def applies_rope(self, spec: LayerSpec) -> bool:
        """Return whether the op has RoPE, the tiles hold whole heads, and threads have registers for the tables."""
        has_room = spec.rotary_size in (32, 64, 96, 128) and self.bm < 192 and spec.item_bytes == 2
        return bool(spec.op.heads) and has_room and self.bn % spec.head_size == 0

    def _stages(self, box: int, buffers: int, normed: bool) -> int:
        room = _HOPPER_SHARED_BYTES - self._other_bytes(box, buffers, normed)
        return min(room // self._stage_bytes(), _MOST_STAGES)

    def _stage_bytes(self) -> int:
        return (self.bm + self.bn) * _BLOCK_BYTES + 16  # with its two barriers

    def _other_bytes(self, box: int, buffers: int, normed: bool) -> int:
        """Boxes on their way out, scales, biases and any gamma, and room to align."""
        return self.bm * 2 * box * buffers + self.bm // 64 * (20 if normed else 16) * self.bn + 1024

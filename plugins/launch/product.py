"""Launches of hopper.cu, after those that prepare its operands, and what every product is given."""

from dataclasses import dataclass, replace
from typing import Any

from mixq_onnx.ops.prologues import PLAIN, Prologue
from mixq_onnx.ops.vectors import GATE
from mixq_onnx.plugins.launch.arguments import Argument, Field, Kind, Matrix, TensorMap, fields, nested
from mixq_onnx.plugins.launch.attention_heads import rope_defines
from mixq_onnx.plugins.launch.description import Launch, Pointers, require
from mixq_onnx.plugins.launch.expressions import Value, ceil_div, minimum, where
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.prepare import detect, prepare, vector_fields
from mixq_onnx.plugins.launch.source import Source
from mixq_onnx.plugins.launch.wgmma import wgmma_form
from mixq_onnx.plugins.launch.workspace import Operands

_BLOCK_BYTES = 128
_HOPPER_SHARED_BYTES = 227 * 1024
_MOST_STAGES = 18
_BAND = 16  # tile rows that are finished together


def product_fields(spec: LayerSpec, at: Pointers, operands: Operands, band: int, parts: int = 1) -> list[Field]:
    """Return the member `product` of every product kernel's argument."""
    addresses = {name: at.get(name, 0) for name in ("row_scale", "scale", "bias", "residual", "y", "count")}
    sizes = fields(Kind.INT, m=operands.codes.rows, n=spec.n, k_bytes=operands.codes.row_bytes // parts)
    sizes += fields(Kind.INT, kept_bytes=operands.kept.row_bytes, band=band)
    experts = fields(Kind.POINTER, tiles=at["tiles"]) if spec.is_stack else []
    return nested("product", fields(Kind.POINTER, **addresses) + vector_fields(spec, at, GATE) + sizes + experts)


def product_defines(spec: LayerSpec) -> dict[str, object]:
    return {**spec.defines, "RESIDUAL": spec.fusion.residual, "GATE": spec.fusion.gate, "COUNTED": spec.op.counted}


@dataclass(frozen=True)
class Neighbours:
    """What a layer's launches may do because they know the layers beside it, as in a chain."""

    activation: Prologue = PLAIN
    """The next layer's gated activation, which the product applies if nothing else reads y."""
    adds: bool = False
    """Whether the residual is the next layer's addend, which must meet a result that is already rounded."""
    discards: bool = False
    """Whether nothing else reads x."""


_ALONE = Neighbours()


@dataclass(frozen=True)
class Hopper:
    """The kernel's opening comment explains the tile, `cluster` and `parts`, and `prepare` has `chunks` and `teams`."""

    bm: int
    bn: int
    cluster: int = 1
    chunks: int = 2
    teams: int = 0
    parts: int = 0
    second_bm: int = 0
    second_bn: int = 0
    second_percent: int = 0
    """A call takes that second tile where its waves are sooner done. One of them takes so much of one of the first."""

    def __post_init__(self) -> None:
        require(self, self.bm in (64, 128, 192), "a block has one to three warpgroups of 64 tokens")
        widest = 128 if self.bm == 192 else 256
        require(self, self.bn in range(32, widest + 1, 32), f"its channels are a multiple of 32 up to {widest}")
        require(self, self.cluster in (1, 2), "a cluster has 1 or 2 blocks")
        is_single = self.bm == 64 and self.cluster == 1 and not self.second_bm
        require(
            self, self.parts in ((0, 1, 2) if is_single else (0,)), "only a lone tile of 64 tokens has 1 or 2 parts"
        )

    @property
    def tiles(self) -> tuple["Hopper", ...]:
        """The tactics of the one or two products between which a call chooses."""
        first = replace(self, second_bm=0, second_bn=0, second_percent=0)
        return (first, replace(first, bm=self.second_bm, bn=self.second_bn, cluster=1)) if self.second_bm else (first,)

    def launches(
        self, spec: LayerSpec, m: Value, at: Pointers, multiprocessors: Value, neighbours: Neighbours = _ALONE
    ) -> list[Launch]:
        quantize = prepare(spec, m, at, multiprocessors, self.chunks, self.teams, discards=neighbours.discards)
        shares = [multiprocessors]
        if self.second_bm:
            require(self, not spec.op.heads, "RoPE needs one kind of tile")
            first, second = (
                (tile.count_blocks(spec, m) + multiprocessors - 1) // multiprocessors for tile in self.tiles
            )
            is_sooner = second * self.second_percent < first * 100
            shares = [where(is_sooner, 0, multiprocessors), where(is_sooner, multiprocessors)]
        pairs = zip(self.tiles, shares, strict=True)
        products = [tile._product(spec, m, at, share, neighbours) for tile, share in pairs]
        return [*detect(spec, m, at), quantize, *products]

    def count_blocks(self, spec: LayerSpec, m: Any) -> Any:
        """Return how many blocks would give each tile its own."""
        return ceil_div(m, self.bm * self.cluster) * (ceil_div(spec.n, self.bn) * self.cluster * max(self.parts, 1))

    def applies_rope(self, spec: LayerSpec) -> bool:
        """Return whether the op has RoPE, the tiles hold whole heads, and threads have registers for the tables."""
        has_room = spec.rotary_size in (32, 64, 96, 128) and self.bm < 192 and spec.item_bytes == 2
        return bool(spec.op.heads) and has_room and self.bn % spec.head_size == 0

    def _product(
        self, spec: LayerSpec, m: Value, at: Pointers, multiprocessors: Value, neighbours: Neighbours
    ) -> Launch:
        activation = neighbours.activation
        operands, parts, rope = Operands.of(spec, m, at), max(self.parts, 1), self.applies_rope(spec)
        require(self, parts == 1 or spec.k * spec.code_bytes % (parts * _BLOCK_BYTES) == 0, "K has equal parts")
        room, wide = _Room(self, spec, activation.width), self.bm == 128 and self.bn > 128
        source = Source.of(
            "hopper.cu",
            product_defines(spec) | ({**rope_defines(spec), "CHANGED_COLUMNS": spec.changed_columns} if rope else {}),
            ROPE=rope,
            NORMED=rope and spec.op.normed,
            FIRST=wgmma_form(self.bn, adds=False),
            TILE=wgmma_form(self.bn),
            BM=self.bm,
            BN=self.bn,
            CLUSTER=self.cluster,
            PARTS=self.parts,
            ACTIVATION=activation.kernel,
            NEXT_ADD=neighbours.adds,
            WIDE=wide,
            KEPT_STEPS=min(ceil_div(operands.kept.row_bytes, 32), 4),
            **room.defines,
        )
        tables = fields(Kind.POINTER, gamma=at.get("head_gamma", 0), cos=at.get("cos", 0), sin=at.get("sin", 0))
        argument = Argument(
            "Params",
            self._maps(spec, m, at, room),
            product_fields(spec, at, operands, _BAND // self.cluster, parts),
            fields(Kind.POINTER, stored_outliers=0 if spec.copies_outliers else at["outlier_weight"]),
            nested("steps", tables + fields(Kind.INT, table_rows=at.get("table_rows", 0))),
            nested("steps", fields(Kind.FLOAT, epsilon=spec.head_epsilon)),
        )
        blocks = self.count_blocks(spec, m)
        return Launch(
            kernel=source,
            entry="hopper",
            grid=(blocks if self.parts else minimum(blocks, multiprocessors // self.cluster * self.cluster), 1),
            threads=2 * self.bm + (128 if wide else 32),
            argument=argument,
            shared_bytes=room.all_bytes,
            cluster=self.cluster * parts,
        )

    def _maps(self, spec: LayerSpec, m: Value, at: Pointers, room: "_Room") -> list[Field]:
        operands, row_bytes = Operands.of(spec, m, at), 2 * spec.n // room.halves
        tokens, channels = minimum(operands.codes.rows, self.bm), self.bn // max(self.cluster, room.halves)

        def boxes(name: str, rows: Value) -> TensorMap | None:
            return TensorMap(Matrix(at[name], m, row_bytes, row_bytes), rows, 2 * room.box) if room.box else None

        return fields(
            Kind.MAP,
            codes=TensorMap(operands.codes, tokens),
            levels=TensorMap(operands.levels, channels),
            kept=TensorMap(operands.kept, tokens),
            outlier_weight=TensorMap(operands.outlier_weight, channels),
            y=boxes("y", 16),
            residual=boxes("residual", tokens) if spec.fusion.residual else None,
        )


@dataclass(frozen=True)
class _Room:
    """How a block of hopper.cu shares out its shared memory."""

    tile: Hopper
    spec: LayerSpec
    halves: int
    """It is 2 where a tile has gates and what they multiply."""

    @property
    def box(self) -> int:
        """The columns in a box of y, or 0 if TMA can't write y."""
        if self.spec.item_bytes == 4 or self.spec.n % 8:
            return 0
        return 32 if self.tile.bn // self.halves % 64 else 64

    @property
    def defines(self) -> dict[str, object]:
        boxes = self.box and self.tile.bn // self.halves // self.box
        sizes = {"BOX": self.box, "BUFFERS": self._buffers, "STAGES": self._stages}
        return {**sizes, "ROOMY": self._is_roomy, "SHALLOW": boxes > self._blocks_of_codes}

    @property
    def all_bytes(self) -> int:
        return self._stages * self._stage_bytes + self._other_bytes(self._buffers)

    @property
    def _blocks_of_codes(self) -> int:
        return ceil_div(self.spec.k * self.spec.code_bytes // max(self.tile.parts, 1), _BLOCK_BYTES)

    @property
    def _fillings(self) -> int:
        """The ring's buffers that one tile goes through."""
        tile, count = self.tile, self._blocks_of_codes + ceil_div(self.spec.kept_bytes, _BLOCK_BYTES)
        if self.box and self.spec.fusion.residual:
            count += ceil_div(tile.bn // self.box, (tile.bm + tile.bn) * _BLOCK_BYTES // (tile.bm * 2 * self.box))
        return count

    @property
    def _is_roomy(self) -> bool:
        return self.tile.parts > 0 and self._fillings <= self._most_stages(self._buffers)

    @property
    def _stages(self) -> int:
        return self._fillings if self._is_roomy else self._most_stages(self._buffers)

    @property
    def _buffers(self) -> int:
        """A warp gets a second box unless that would leave the ring short."""
        return 2 if self._most_stages(2) >= min(self._most_stages(1), 6) else 1

    def _most_stages(self, buffers: int) -> int:
        return min((_HOPPER_SHARED_BYTES - self._other_bytes(buffers)) // self._stage_bytes, _MOST_STAGES)

    @property
    def _stage_bytes(self) -> int:
        return (self.tile.bm + self.tile.bn) * _BLOCK_BYTES + 16  # with its two barriers

    def _other_bytes(self, buffers: int) -> int:
        """Boxes on their way out, scales, biases and any gamma, another part's sums, and room to align."""
        tile = self.tile
        channels = (20 if tile.applies_rope(self.spec) and self.spec.op.normed else 16) * tile.bn
        inbox = 16 + tile.bm // 2 * tile.bn * 4 if tile.parts == 2 else 0
        return tile.bm * 2 * self.box * buffers + tile.bm // 64 * channels + inbox + 1024

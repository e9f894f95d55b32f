"""Launches of the attention kernels."""

from dataclasses import dataclass, replace
from typing import ClassVar

from mixq_onnx.ops.attention_body import KEY_BLOCK
from mixq_onnx.plugins.launch.arguments import Argument, Field, Kind, Matrix, TensorMap, fields, nested
from mixq_onnx.plugins.launch.attention_heads import copy_bytes
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec, Size
from mixq_onnx.plugins.launch.description import Launch, Pointers, require
from mixq_onnx.plugins.launch.expressions import Value, ceil_div, maximum, minimum, round_up, where
from mixq_onnx.plugins.launch.source import Source
from mixq_onnx.plugins.launch.wgmma import wgmma_form

_PORTABLE_ROWS = 64
_SPLIT_BLOCKS, _LEAST_SPLIT_KEYS = 384, 256  # three blocks fit on an SM
_KEY_BLOCKS_A_RUN = 8


def workspace_parts(spec: AttentionSpec, size: Size) -> dict[str, Value]:
    """Return the bytes of each part. None shrinks as the size grows."""
    heads = size.batch * spec.kv_heads if spec.op.int8 else 0
    split_rows = where(_may_split(spec, size), _SPLIT_BLOCKS * minimum(size.queries * spec.group, _PORTABLE_ROWS))
    return {
        "codes": heads * size.keys * spec.wide_head,
        "block_scale": 4 * heads * ceil_div(size.keys, KEY_BLOCK),
        "copy": copy_bytes(spec, size),
        "partial": 4 * split_rows * (round_up(spec.head_size, 2) + 2),
    }


@dataclass(frozen=True)
class PortableAttention:
    streams: bool = False
    """Whether a few queries read a long cache, so that more and smaller blocks of it should be on their way."""
    bm: int = _PORTABLE_ROWS

    def __post_init__(self) -> None:
        require(self, self.bm == _PORTABLE_ROWS or (self.bm == 128 and not self.streams), "a tile has 64 or 128 rows")

    @classmethod
    def default(cls, spec: AttentionSpec, rows: int, streams: bool) -> "PortableAttention":
        """Long sequences get tall tiles, where a warp needs so few registers that an SM still holds two."""
        return cls(streams, 128 if rows > 512 and _is_lean(spec) else _PORTABLE_ROWS)

    def launches(self, spec: AttentionSpec, size: Size, at: Pointers, multiprocessors: Value) -> list[Launch]:
        width = narrow_head(spec)
        row_bytes = width * spec.item_bytes
        bn = 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16  # to stay within 99 KiB of shared memory
        buffers = 2
        blocks: Value = _SPLIT_BLOCKS
        if self.streams and bn == 64:
            bn, buffers, blocks = 32, 4, minimum(2 * multiprocessors, _SPLIT_BLOCKS)
        elif row_bytes == 256 and self.bm == _PORTABLE_ROWS and not spec.op.int8:
            bn = 48  # Two blocks then share 99 KiB.
        tiles = _tiles(spec, size, self.bm, spec.group)
        splits = _splits(spec, size, blocks // tiles)
        attend = Launch(
            kernel=Source.of(
                "attention_portable.cu",
                attention_defines(spec),
                BM=self.bm,
                RESIDENT=1 if self.streams or not _is_lean(spec) else 2 if self.bm == 128 else 3 if width > 64 else 4,
                PLAIN_SCORES=_has_plain_scores(spec),
                BN=bn,
                WIDTH=width,
                BUFFERS=buffers,
            ),
            entry="attend",
            grid=(tiles, splits),
            threads=2 * self.bm,
            argument=Argument("Problem", problem_fields(spec, size, at, splits)),
            shared_bytes=(self.bm + buffers * bn) * (row_bytes + 16),
        )
        return [*_quantize_keys(spec, size, at), attend, _combine(spec, size, at, splits)]


@dataclass(frozen=True)
class HopperAttention:
    """For 16-bit floats and head sizes that are multiples of 8."""

    bm: int
    bn: int
    stages: int = 2
    query_stages: int = 2
    resident: int = 1
    """Blocks on an SM."""
    key_bias: bool = False
    """Whether these tiles are for a bias that all queries share. Any other then goes to other tiles."""
    bias_stages: int = 0
    """The buffers through which TMA brings a bias, whose rows must be whole multiples of 16 bytes for that."""
    streams: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require(self, self.bm in (64, 128, 192) and self.bn in (64, 128), "a tile is 64 to 192 by 64 or 128")
        require(self, self.stages >= 2 and self.query_stages >= 1, "keys need two buffers, and queries one")
        alone = self.resident == 1 and not self.streams
        require(self, self.bm == 64 or alone, "several warpgroups neither share an SM nor stream a cache")

    @classmethod
    def gathering(cls, spec: AttentionSpec) -> "HopperAttention":
        """Return the tiles for a cache that is paged or INT8, which threads must fetch."""
        return (
            cls(128, 64, query_stages=1)
            if spec.wide_head == 256
            else cls(128, 128, stages=2 if spec.wide_head == 128 else 3)
        )

    def launches(self, spec: AttentionSpec, size: Size, at: Pointers, multiprocessors: Value) -> list[Launch]:
        if not self.key_bias or spec.op.windowed:
            return [*_quantize_keys(spec, size, at), self._attend(spec, size, at, multiprocessors)]
        whole = replace(self, key_bias=False) if spec.wide_head > 64 else WHOLE_BIAS
        width, by_query = size.bias[3], size.bias[2] > 1
        in_tiles = by_query * (round_up(width, 8) < width + 1) * (width > 0)
        chosen = [(whole, by_query)]
        if spec.wide_head <= 128:
            chosen = [(whole, in_tiles < by_query), (self._with_tiles_of_bias(spec), in_tiles)]
        chosen = [(self, by_query < 1), *chosen]
        return [tiles._attend(spec, size, at, where(serves, multiprocessors)) for tiles, serves in chosen]

    def _with_tiles_of_bias(self, spec: AttentionSpec) -> "HopperAttention":
        if spec.wide_head == 128:
            return HopperAttention(128, 64, stages=3, bias_stages=3)
        return replace(self if self.bm == 64 else WHOLE_BIAS, key_bias=False, bias_stages=2)

    def _attend(
        self, spec: AttentionSpec, size: Size, at: Pointers, multiprocessors: Value, splits: Value = 1
    ) -> Launch:
        width, int8 = spec.wide_head, spec.op.int8
        pairs = spec.is_triangular and spec.op.layout != "varlen" and not self.streams
        source = Source.of(
            "attention_hopper.cu",
            attention_defines(spec),
            SCORES=wgmma_form(self.bn, first_in_registers=int8),
            OUTPUTS=wgmma_form(width, first_in_registers=True),
            BM=self.bm,
            BN=self.bn,
            WIDTH=width,
            STAGES=self.stages,
            QUERY_STAGES=self.query_stages,
            RESIDENT=self.resident,
            PLAIN_SCORES=_has_plain_scores(spec),
            KEY_BIAS=self.key_bias,
            BIAS_STAGES=self.bias_stages,
            STREAMS=self.streams,
            PAIRS=pairs,
        )
        shares = _tiles(spec, size, 2 * self.bm if pairs else self.bm, 1)
        buffers = width * (2 * self.query_stages * self.bm + self.stages * self.bn * (3 if int8 else 4))
        buffers += self.bias_stages * 2 * self.bm * self.bn
        return Launch(
            kernel=source,
            entry="attend",
            grid=(minimum(shares, multiprocessors * self.resident), 1),
            threads=2 * self.bm + (128 if self.bm > 64 else 32),
            argument=Argument(
                "Params", self._maps(spec, size, at), nested("problem", problem_fields(spec, size, at, splits))
            ),
            shared_bytes=buffers + 16 * (self.query_stages + 2 * self.stages + self.bias_stages) + 1024,
        )

    def _maps(self, spec: AttentionSpec, size: Size, at: Pointers) -> list[Field]:
        batch = 1 if spec.op.layout == "varlen" else size.batch

        def boxes(heads: _Heads, box_rows: int) -> TensorMap:
            matrix = Matrix(heads.address, heads.rows, 2 * spec.head_size, 2 * heads.pitch)
            return TensorMap(matrix, box_rows, outer=((heads.count, 2 * heads.stride), (batch, 2 * heads.batch_stride)))

        # A map can't be empty. With no keys it points at one row of the queries, and all that it gives is masked.
        keys = maximum(size.keys, 1)
        present = {name: where(size.keys, at[name], at["q"]) for name in ("k", "v") if name in at}
        q, k, v = _operands(spec, size._replace(keys=keys), {**at, **present})
        if spec.cache and any(spec.cache):
            return fields(Kind.MAP, q=boxes(q, self.bm), k=None, v=None, bias=None)
        key_map = boxes(k, self.bn)
        if spec.op.int8:
            width = where(size.keys, spec.wide_head, 16)
            codes = Matrix(where(size.keys, at["codes"], q.address), keys, width, width)
            outer = (spec.kv_heads, width * keys), (batch, width * keys * spec.kv_heads)
            key_map = TensorMap(codes, self.bn, min(spec.wide_head, 128), outer)
        bias_map = None
        if self.bias_stages:
            (sequences, count, rows, _), row_bytes = size.bias, 2 * size.bias[3]
            planes = (count, rows * row_bytes), (sequences, count * rows * row_bytes)
            bias_map = TensorMap(Matrix(at["bias"], rows, row_bytes, row_bytes), self.bm, outer=planes)
        return fields(Kind.MAP, q=boxes(q, self.bm), k=key_map, v=boxes(v, self.bn), bias=bias_map)


@dataclass(frozen=True)
class StreamingAttention(HopperAttention):
    """For a few queries in the separate layout."""

    streams = True

    def launches(self, spec: AttentionSpec, size: Size, at: Pointers, multiprocessors: Value) -> list[Launch]:
        tiles, blocks = _tiles(spec, size, _PORTABLE_ROWS, spec.group), multiprocessors * self.resident
        splits = _splits(spec, size, minimum(blocks, _SPLIT_BLOCKS) // tiles)
        attend = replace(self._attend(spec, size, at, multiprocessors, splits), grid=(minimum(tiles, blocks), splits))
        return [attend, _combine(spec, size, at, splits)]


WHOLE_BIAS = HopperAttention(128, 128, stages=3)
"""The tiles for heads of up to 64 values that leave enough registers for any bias, or for INT8."""


@dataclass(frozen=True)
class _Heads:
    """Those of Q, K or V. Strides count values."""

    address: Value
    count: int
    rows: Value
    pitch: int
    stride: Value
    batch_stride: Value


def _operands(spec: AttentionSpec, size: Size, at: Pointers) -> list[_Heads]:
    shapes, head = ((spec.heads, size.queries), *[(spec.kv_heads, size.keys)] * 2), spec.head_size
    if spec.op.layout == "separate" or spec.cache:
        q, k, v = (
            _Heads(at[name], count, rows, head, rows * head, count * rows * head)
            for name, (count, rows) in zip("qkv", shapes, strict=True)
        )
        return [replace(q, pitch=spec.heads * head, stride=head) if spec.cache else q, k, v]
    firsts, pitch = (0, spec.heads, spec.heads + spec.kv_heads), spec.packed_width
    starts = (*[at["copy" if spec.op.transforms_heads else "qkv"]] * 2, at["qkv"])
    return [
        _Heads(start + first * head * spec.item_bytes, count, rows, pitch, head, rows * pitch)
        for start, first, (count, rows) in zip(starts, firsts, shapes, strict=True)
    ]


def problem_fields(spec: AttentionSpec, size: Size, at: Pointers, splits: Value = 1) -> list[Field]:
    """Return the fields of `Problem` in attention.cuh. A bias has a stride of 0 along each axis that is broadcast."""
    q, k, v = _operands(spec, size, at)
    batch, heads, rows, width = size.bias
    return [
        *fields(Kind.POINTER, q=q.address, k=k.address, v=v.address, bias=at.get("bias", 0)),
        *fields(Kind.POINTER, sinks=at.get("sinks", 0), sizes=at.get("lengths", at.get("offsets", 0))),
        *fields(Kind.POINTER, spans=at.get("spans", 0), y=at["y"], codes=at["codes"]),
        *fields(Kind.POINTER, block_scale=at["block_scale"], partial=at["partial"]),
        *nested("cache", cache_fields(spec, size, at if spec.cache else {})),
        *fields(Kind.LONG, q_batch=q.batch_stride, q_head=q.stride, kv_batch=k.batch_stride, kv_head=k.stride),
        *fields(Kind.LONG, bias_batch=where(batch > 1, heads * rows * width), bias_head=where(heads > 1, rows * width)),
        *fields(Kind.LONG, bias_row=where(rows > 1, width)),
        *fields(Kind.INT, pitch=q.pitch, batch=size.batch, queries=size.queries, keys=size.keys, splits=splits),
        *fields(Kind.INT, longest=minimum(width, size.keys)),
        *fields(Kind.FLOAT, scale=spec.scale, outside=spec.outside, softcap=spec.softcap),
    ]


def cache_fields(spec: AttentionSpec, size: Size, at: Pointers) -> list[Field]:
    """Return the fields of `Cache` in cache.cuh."""
    pages, rows, columns = size.pages if spec.cache and spec.cache.paged else (0, size.keys, 0)
    return [
        *fields(Kind.POINTER, keys=at.get("k", 0), values=at.get("v", 0), table=at.get("page_table", 0)),
        *fields(Kind.POINTER, key_scale=at.get("key_scale", 0), value_scale=at.get("value_scale", 0)),
        *fields(Kind.INT, rows=rows, pages=pages, columns=columns),
    ]


def attention_defines(spec: AttentionSpec) -> dict[str, object]:
    return {
        "DTYPE": spec.type_name,
        "ROWS": "INT8" if spec.op.int8 else "UNROUNDED",
        "HEADS": spec.heads,
        "KV_HEADS": spec.kv_heads,
        "HEAD": spec.head_size,
        "CODE_PITCH": spec.wide_head,
        "KEY_BLOCK": KEY_BLOCK,
        "ALIGNED": spec.aligned,
        "CAUSAL": bool(spec.causal),
        "WINDOWED": spec.op.windowed,
        "LEFT": spec.left,
        "RIGHT": spec.right,
        "REPLACING": spec.op.replacing,
        "CAPPED": spec.op.capped,
        "SINKS": spec.op.sinks,
        "BIAS": spec.op.mask == "bias",
        "KEY_BIAS": False,
        "BIAS_STAGES": 0,
        "LENGTHS": spec.op.mask == "lengths",
        "CACHED": spec.cache is not None,
        "PAGED": bool(spec.cache and spec.cache.paged),
        "INT8_CACHE": bool(spec.cache and spec.cache.int8),
        "VARLEN": spec.op.layout == "varlen",
    }


def _quantize_keys(spec: AttentionSpec, size: Size, at: Pointers) -> list[Launch]:
    if not spec.op.int8:
        return []
    source = Source.of(
        "attention_keys.cu", attention_defines(spec), RUN=_KEY_BLOCKS_A_RUN, BM=64, BN=64, WIDTH=spec.wide_head
    )
    grid = size.batch * spec.kv_heads * ceil_div(size.keys, KEY_BLOCK * _KEY_BLOCKS_A_RUN), 1
    argument = Argument("Problem", problem_fields(spec, size, at))
    return [Launch(kernel=source, entry="quantize_keys", grid=grid, threads=256, argument=argument)]


def _splits(spec: AttentionSpec, size: Size, most: Value) -> Value:
    """Return the number of parts into which the keys are split."""
    wanted = maximum(minimum(most, size.keys // _LEAST_SPLIT_KEYS), 1)
    return where(_may_split(spec, size), where(size.queries * spec.group > _PORTABLE_ROWS, 1, wanted), 1)


def _combine(spec: AttentionSpec, size: Size, at: Pointers, splits: Value) -> Launch:
    """Return the launch that joins the parts."""
    teams = min(1024 // spec.head_size, 8)
    return Launch(
        kernel=Source.of(
            "attention_combine.cu", attention_defines(spec), TEAMS=teams, BM=64, BN=64, WIDTH=spec.wide_head
        ),
        entry="combine",
        grid=(where(splits > 1, size.batch * size.queries * spec.heads), 1),
        threads=teams * spec.head_size,
        argument=Argument("Problem", problem_fields(spec, size, at, splits)),
    )


def _tiles(spec: AttentionSpec, size: Size, rows: int, sharing: int) -> Value:
    """Return the number of tiles, as TileOf::count does."""
    if spec.op.layout == "varlen":
        return spec.heads // sharing * (size.queries * sharing // rows + size.batch)
    return spec.heads // sharing * size.batch * ceil_div(size.queries * sharing, rows)


def narrow_head(spec: AttentionSpec) -> int:
    return round_up(spec.head_size, 32)


def _has_plain_scores(spec: AttentionSpec) -> bool:
    return spec.op.mask != "bias" and spec.scale > 0 and not spec.op.capped


def _is_lean(spec: AttentionSpec) -> bool:
    """Return whether the portable kernel can do with 128 registers."""
    return _has_plain_scores(spec) and spec.aligned and spec.item_bytes == 2 and spec.head_size <= 128


def _may_split(spec: AttentionSpec, size: Size) -> Value:
    return size.keys > 2 * _LEAST_SPLIT_KEYS - 1 if spec.op.layout == "separate" else False

"""Launches of the attention kernels."""

import struct
from dataclasses import dataclass, replace

from mixq_onnx.ops.attention_body import KEY_BLOCK
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec, Size
from mixq_onnx.plugins.launch.compiler import Source
from mixq_onnx.plugins.launch.description import Launch, Matrix, Pointers, TensorMap, ceil_div, round_up
from mixq_onnx.plugins.launch.wgmma import wgmma_defines

_PORTABLE_ROWS = 64
_SPLIT_BLOCKS, _LEAST_SPLIT_KEYS = 384, 256  # three blocks fit on an SM
_KEY_BLOCKS_A_RUN = 8


def workspace_parts(spec: AttentionSpec, size: Size) -> dict[str, int]:
    """None shrinks as the size grows."""
    heads = size.batch * spec.kv_heads * spec.op.int8
    split_rows = _SPLIT_BLOCKS * min(size.queries * spec.group, _PORTABLE_ROWS) * _may_split(spec, size)
    return {
        "codes": heads * size.keys * spec.wide_head,
        "key_scale": 4 * heads * ceil_div(size.keys, KEY_BLOCK),
        "partial": 4 * split_rows * (_narrow_head(spec) + 2),
    }


@dataclass(frozen=True)
class PortableAttention:
    def launches(self, spec: AttentionSpec, size: Size, at: Pointers, multiprocessors: int) -> list[Launch]:
        width, splits = _narrow_head(spec), 1
        row_bytes = width * spec.item_bytes
        bn = 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16  # to stay within 99 KiB of shared memory
        tiles = _tiles(spec, size, _PORTABLE_ROWS, spec.group)
        if _may_split(spec, size) and size.queries * spec.group <= _PORTABLE_ROWS:
            splits = max(min(_SPLIT_BLOCKS // tiles, size.keys // _LEAST_SPLIT_KEYS), 1)
        attend = Launch(
            source=Source.of("attention_portable.cu", _defines(spec), BM=_PORTABLE_ROWS, BN=bn, WIDTH=width),
            entry="attend",
            grid=(tiles, splits),
            threads=2 * _PORTABLE_ROWS,
            params=_problem(spec, size, at, splits),
            shared_bytes=(_PORTABLE_ROWS + 2 * bn) * (row_bytes + 16),
        )
        rows = size.batch * size.queries * spec.heads
        combine = replace(attend, entry="combine", grid=(rows, 1), threads=spec.head_size, shared_bytes=0)
        return [*_quantize_keys(spec, size, at), attend, *[combine] * (splits > 1)]


@dataclass(frozen=True)
class HopperAttention:
    """For 16-bit floats and head sizes that are multiples of 8."""

    bm: int
    bn: int
    stages: int = 2
    query_stages: int = 2
    resident: int = 1
    """Blocks on an SM."""

    def launches(self, spec: AttentionSpec, size: Size, at: Pointers, multiprocessors: int) -> list[Launch]:
        width, int8 = spec.wide_head, spec.op.int8
        pairs = bool(spec.causal) and spec.op.layout != "varlen"
        source = Source.of(
            "attention_hopper.cu",
            _defines(spec)
            | wgmma_defines("SCORES", self.bn, first_in_registers=int8)
            | wgmma_defines("OUTPUTS", width, first_in_registers=True),
            BM=self.bm,
            BN=self.bn,
            WIDTH=width,
            STAGES=self.stages,
            QUERY_STAGES=self.query_stages,
            RESIDENT=self.resident,
            PLAIN_SCORES=spec.op.mask != "bias" and spec.scale > 0,
        )
        shares = _tiles(spec, size, self.bm * (1 + pairs), 1)
        buffers = width * (2 * self.query_stages * self.bm + self.stages * self.bn * (3 if int8 else 4))
        attend = Launch(
            source=source,
            entry="attend",
            grid=(min(shares, multiprocessors * self.resident), 1),
            threads=2 * self.bm + (128 if self.bm > 64 else 32),
            maps=self._maps(spec, size, at),
            params=_problem(spec, size, at),
            shared_bytes=buffers + 16 * (self.query_stages + 2 * self.stages) + 1024,
        )
        return [*_quantize_keys(spec, size, at), attend]

    def _maps(self, spec: AttentionSpec, size: Size, at: Pointers) -> tuple[TensorMap, ...]:
        batch = 1 if spec.op.layout == "varlen" else size.batch

        def boxes(heads: _Heads, box_rows: int) -> TensorMap:
            matrix = Matrix(heads.address, heads.rows, 2 * spec.head_size, 2 * heads.pitch)
            return TensorMap(matrix, box_rows, outer=((heads.count, 2 * heads.stride), (batch, 2 * heads.batch_stride)))

        q, k, v = _operands(spec, size, at)
        if not size.keys:  # a map can't be empty, and all that these give is masked
            k = v = q
        keys = boxes(k, self.bn)
        if spec.op.int8:
            width, head = spec.wide_head, spec.wide_head * size.keys
            outer = (spec.kv_heads, head), (batch, head * spec.kv_heads)
            codes = TensorMap(Matrix(at["codes"], size.keys, width, width), self.bn, min(width, 128), outer)
            keys = codes if size.keys else replace(keys, box_bytes=codes.box_bytes)
        return boxes(q, self.bm), keys, boxes(v, self.bn)


@dataclass(frozen=True)
class _Heads:
    """Those of Q, K or V. Strides count values."""

    address: int
    count: int
    rows: int
    pitch: int
    stride: int
    batch_stride: int


def _operands(spec: AttentionSpec, size: Size, at: Pointers) -> list[_Heads]:
    shapes, head = ((spec.heads, size.queries), *[(spec.kv_heads, size.keys)] * 2), spec.head_size
    if spec.op.layout == "separate":
        return [
            _Heads(at[name], count, rows, head, rows * head, count * rows * head)
            for name, (count, rows) in zip("qkv", shapes, strict=True)
        ]
    firsts, pitch = (0, spec.heads, spec.heads + spec.kv_heads), spec.packed_width
    return [
        _Heads(at["qkv"] + first * head * spec.item_bytes, count, rows, pitch, head, rows * pitch)
        for first, (count, rows) in zip(firsts, shapes, strict=True)
    ]


def _problem(spec: AttentionSpec, size: Size, at: Pointers, splits: int = 1) -> bytes:
    q, k, v = _operands(spec, size, at)
    addresses = q.address, k.address, v.address, at.get("bias", 0), at.get("lengths") or at.get("offsets", 0)
    written = (at[name] for name in ("y", "codes", "key_scale", "partial"))
    batch, heads, rows = size.bias
    bias = heads * rows * size.keys * (batch > 1), rows * size.keys * (heads > 1), size.keys * (rows > 1)
    strides = q.batch_stride, q.stride, k.batch_stride, k.stride, *bias
    return struct.pack("9Q7q5if", *addresses, *written, *strides, q.pitch, *size[:3], splits, spec.scale)


def _defines(spec: AttentionSpec) -> dict[str, object]:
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
        "BIAS": spec.op.mask == "bias",
        "LENGTHS": spec.op.mask == "lengths",
        "VARLEN": spec.op.layout == "varlen",
    }


def _quantize_keys(spec: AttentionSpec, size: Size, at: Pointers) -> list[Launch]:
    if not (spec.op.int8 and size.keys):
        return []
    source = Source.of("attention_keys.cu", _defines(spec), RUN=_KEY_BLOCKS_A_RUN, BM=64, BN=64, WIDTH=spec.wide_head)
    grid = size.batch * spec.kv_heads * ceil_div(size.keys, KEY_BLOCK * _KEY_BLOCKS_A_RUN), 1
    return [Launch(source=source, entry="quantize_keys", grid=grid, threads=256, params=_problem(spec, size, at))]


def _tiles(spec: AttentionSpec, size: Size, rows: int, sharing: int) -> int:
    """As TileOf::count."""
    if spec.op.layout == "varlen":
        return spec.heads // sharing * (size.queries * sharing // rows + size.batch)
    return spec.heads // sharing * size.batch * ceil_div(size.queries * sharing, rows)


def _narrow_head(spec: AttentionSpec) -> int:
    return round_up(spec.head_size, 32)


def _may_split(spec: AttentionSpec, size: Size) -> bool:
    return spec.op.layout == "separate" and size.keys >= 2 * _LEAST_SPLIT_KEYS

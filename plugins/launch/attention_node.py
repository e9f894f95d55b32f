"""The attention ops as nodes."""

from collections.abc import Mapping, Sequence

from mixq_onnx.plugins.launch.attention import (
    WHOLE_BIAS,
    HopperAttention,
    PortableAttention,
    StreamingAttention,
    workspace_parts,
)
from mixq_onnx.plugins.launch.attention_heads import transform_heads
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec, Size
from mixq_onnx.plugins.launch.compiler import HOPPER
from mixq_onnx.plugins.launch.description import Launch, Pointers
from mixq_onnx.plugins.launch.expressions import Value, maximum, where
from mixq_onnx.plugins.launch.node import Node, Shapes, Tactic

MOST_ROWS = 2**30  # tiles and their rows are counted in 32 bits


class AttentionNode(Node):
    spec: AttentionSpec
    spec_type, tactic_types = AttentionSpec, (HopperAttention, PortableAttention, StreamingAttention)
    row_bounds = (16, 128, 256, 384, 512, 1024)

    def size(self, shapes: Shapes) -> Size:
        if self.op.layout == "separate":
            batch, queries, keys = shapes["q"][0], shapes["q"][2], shapes["k"][2]
        else:
            queries = keys = shapes["qkv"][-2]
            batch = shapes["qkv"][0] if self.op.layout == "packed" else shapes["offsets"][0] - 1
        bias = tuple(shapes.get("bias", (1, 1, 1, 0)))
        return Size(batch, queries, keys, bias, shapes["cos"][0] if len(shapes.get("cos", ())) == 3 else 1)

    def named_sizes(self, size: Size) -> Mapping[str, Value]:
        spec, (batch, queries, keys, bias, tables, _) = self.spec, size
        sizes: dict[str, Value] = {"B": batch, "H": spec.heads, "Sq": queries, "L": bias[3]}
        broadcast = {"B": bias[0], "H": bias[1], "Sq": bias[2], "L": bias[2]}
        sizes |= {f"{name}|1": where(given - 1, sizes[name], 1) for name, given in broadcast.items()}
        sizes |= {"B or 1": where(tables - 1, batch, 1), "R": spec.rotary_size}
        return {**sizes, **self.op.fixed_sizes(vars(spec)), "Sk": keys, "B+1": maximum(batch, where(queries, 1)) + 1}

    def excess(self, size: Size) -> tuple[Value, str]:
        queries = size.queries + size.batch if self.op.layout == "varlen" else size.queries * size.batch
        message = f"a {self.spec.op_type} takes up to {MOST_ROWS:,} keys, and as many queries over all heads"
        return maximum(queries * self.spec.heads, size.keys) > MOST_ROWS, message

    def rows(self, size: Size) -> Value:
        """These are a sequence's queries, on average."""
        if self.op.layout == "varlen":
            sequences = maximum(size.batch, 1)
            return (size.queries + sequences - 1) // sequences
        return where(size.batch, size.queries)

    def workspace_parts(self, size: Size) -> dict[str, Value]:
        return workspace_parts(self.spec, size)

    def launches_at(self, tactic: Tactic, size: Size, at: Pointers) -> list[Launch]:
        return [*transform_heads(self.spec, size, at), *super().launches_at(tactic, size, at)]

    def candidates(self, rows: int, architecture: int, multiprocessors: int) -> Sequence[Tactic]:
        spec = self.spec
        streams = rows <= 16 and spec.op.layout == "separate" and not spec.op.int8
        if architecture != HOPPER or spec.item_bytes == 4 or not spec.aligned or (rows <= 16 and not streams):
            return [PortableAttention.default(spec, rows, streams)]
        if streams:
            return [StreamingAttention(64, 64, query_stages=1, resident=2 if spec.wide_head <= 128 else 1)]
        key_bias = spec.op.mask == "bias" and not spec.op.int8 and spec.scale > 0
        if spec.wide_head == 256:
            return [HopperAttention(128, 64, query_stages=1, key_bias=key_bias)]
        if spec.wide_head == 128:
            return [HopperAttention(128, 128, stages=3 if spec.op.int8 else 2, key_bias=key_bias)]
        if spec.op.int8 or (spec.op.mask == "bias" and not key_bias):
            return [WHOLE_BIAS]
        is_narrow = min(spec.left, spec.right) >= 0 and spec.left + spec.right <= 256
        if is_narrow or rows <= (512 if spec.op.layout == "varlen" else 128):
            return [HopperAttention(64, 64, resident=3, key_bias=key_bias)]
        if rows in (384, 1024) and not spec.is_triangular:
            return [HopperAttention(192, 128, stages=4, key_bias=key_bias)]
        return [HopperAttention(128, 128, stages=3, key_bias=key_bias)]

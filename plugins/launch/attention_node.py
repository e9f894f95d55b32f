"""The attention ops as nodes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from mixq_onnx.errors import MixQError
from mixq_onnx.ops.attention import ATTENTION
from mixq_onnx.plugins.launch.attention import HopperAttention, PortableAttention, workspace_parts
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec, Size
from mixq_onnx.plugins.launch.compiler import HOPPER
from mixq_onnx.plugins.launch.node import Node, Shapes, Tactic

_MOST_ROWS = 2**30  # tiles and their rows are counted in 32 bits


class AttentionNode(Node):
    spec: AttentionSpec
    spec_type, tactic_types, ops = AttentionSpec, (HopperAttention, PortableAttention), ATTENTION
    row_bounds = (16, 128, 256, 384, 512, 1024)

    @classmethod
    def of(cls, op_type: str, options: Mapping[str, Any], shapes: Shapes) -> Self:
        return cls(AttentionSpec(op_type, **options))

    @classmethod
    def output_shapes(
        cls, op_type: str, options: Mapping[str, Any], shapes: Mapping[str, Sequence], constant: Callable[[int], Any]
    ) -> list[list]:
        tokens = [shapes["q"][0], shapes["q"][2]] if "q" in shapes else list(shapes["qkv"])[:-1]
        return [[*tokens, constant(options["heads"] * options["head_size"])]]

    @property
    def varying(self) -> tuple[str, ...]:
        return self.op.inputs

    def size(self, shapes: Shapes) -> Size:
        spec, size = self.spec, self.largest_size(shapes)
        batch, queries, keys, bias = size
        whole, kv = (batch, spec.heads, queries), (batch, spec.kv_heads, keys, spec.head_size)
        expected = {
            "q": (*whole, spec.head_size),
            "k": kv,
            "v": kv,
            "qkv": (*[batch] * (self.op.layout == "packed"), queries, spec.packed_width),
            "offsets": (max(batch, queries > 0) + 1,),
            "lengths": (batch,),
            "bias": (*(1 if given == 1 else full for given, full in zip(bias, whole, strict=True)), keys),
        }
        for name in self.varying:
            if (shape := tuple(shapes[name])) != expected[name]:
                raise MixQError(f"the {name} of a {spec.op_type} must have the shape {expected[name]}, not {shape}")
        return size

    def largest_size(self, shapes: Shapes) -> Size:
        layout = self.op.layout
        ranks = {"qkv": 3 if layout == "packed" else 2, "offsets": 1, "lengths": 1}
        for name in self.varying:
            if len(shapes[name]) != ranks.get(name, 4):
                raise MixQError(f"the {name} of a {self.spec.op_type} must have {ranks.get(name, 4)} dimensions")
        if layout == "separate":
            batch, queries, keys = shapes["q"][0], shapes["q"][2], shapes["k"][2]
        else:
            queries = keys = shapes["qkv"][-2]
            batch = shapes["qkv"][0] if layout == "packed" else shapes["offsets"][0] - 1
        rows = (queries + batch if layout == "varlen" else queries * batch) * self.spec.heads
        if max(rows, keys) > _MOST_ROWS:
            raise MixQError(
                f"a {self.spec.op_type} takes up to {_MOST_ROWS:,} keys, and as many queries over all heads"
            )
        return Size(batch, queries, keys, tuple(shapes["bias"])[:3] if "bias" in shapes else (1, 1, 1))

    def rows(self, size: Size) -> int:
        """A sequence's queries, on average."""
        if self.op.layout == "varlen":
            return math.ceil(size.queries / max(size.batch, 1))
        return size.queries if size.batch else 0

    def example_size(self, rows: int) -> Size:
        return Size(1, 1, 4096)  # which takes every launch that a tactic has

    def workspace_parts(self, size: Size) -> dict[str, int]:
        return workspace_parts(self.spec, size)

    def candidates(self, rows: int, architecture: int, multiprocessors: int) -> Sequence[Tactic]:
        spec = self.spec
        if architecture != HOPPER or spec.item_bytes == 4 or not spec.aligned or rows <= 16:
            return [PortableAttention()]
        if spec.wide_head == 256:
            return [HopperAttention(128, 64, query_stages=1)]
        if spec.wide_head == 128:
            return [HopperAttention(128, 128, stages=3 if spec.op.int8 else 2)]
        if spec.op.mask != "bias" and not spec.op.int8:  # those need more registers than these tiles leave
            if rows <= (512 if spec.op.layout == "varlen" else 128):
                return [HopperAttention(64, 64, resident=3)]
            if rows in (384, 1024) and not spec.causal:
                return [HopperAttention(192, 128, stages=4)]
        return [HopperAttention(128, 128, stages=3)]

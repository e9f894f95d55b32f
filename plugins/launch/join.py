"""The op that joins two streams of tokens, as a node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mixq_onnx.plugins.launch.attention_heads import Tokens, launch_transform
from mixq_onnx.plugins.launch.attention_node import MOST_ROWS
from mixq_onnx.plugins.launch.attention_spec import JoinSpec
from mixq_onnx.plugins.launch.description import Launch, Pointers
from mixq_onnx.plugins.launch.expressions import Value, where
from mixq_onnx.plugins.launch.node import Node, Shapes, Tactic


class Size(NamedTuple):
    batch: Value
    first: Value
    second: Value
    tables: Value
    """The sequences that RoPE's tables have rows for."""

    @property
    def length(self) -> Value:
        return self.first + self.second


@dataclass(frozen=True)
class JoinHeads:
    def launches(self, spec: JoinSpec, size: Size, at: Pointers, multiprocessors: Value) -> list[Launch]:
        tokens = Tokens(size.batch * size.length, size.tables * size.length, (size.first, size.second))
        return [launch_transform(spec, tokens, {**at, "qkv": at["first"], "copy": at["y"]}, spec.epsilon)]


class JoinNode(Node):
    spec: JoinSpec
    spec_type, tactic_types, row_bounds = JoinSpec, (JoinHeads,), (1,)

    def size(self, shapes: Shapes) -> Size:
        batch, first, _ = shapes["first"]
        return Size(batch, first, shapes["second"][1], shapes["cos"][0] if self.op.rope else 1)

    def named_sizes(self, size: Size) -> Mapping[str, Value]:
        sizes = {"B": size.batch, "S1": size.first, "S2": size.second, "S1+S2": size.length}
        tables = {"B or 1": where(size.tables - 1, size.batch, 1), "R": self.spec.rotary_size}
        return {**sizes, **tables, **self.op.fixed_sizes(vars(self.spec))}

    def excess(self, size: Size) -> tuple[Value, str]:
        heads = self.rows(size) * (self.spec.heads + 2 * self.spec.kv_heads)
        return heads > MOST_ROWS, f"a {self.spec.op_type} takes up to {MOST_ROWS:,} heads over all its tokens"

    def rows(self, size: Size) -> Value:
        return size.batch * size.length

    def workspace_parts(self, size: Size) -> dict[str, Value]:
        return {}

    def candidates(self, rows: int, architecture: int, multiprocessors: int) -> Sequence[Tactic]:
        return [JoinHeads()]

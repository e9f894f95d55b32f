"""The linear ops as nodes. Their size is M, the number of tokens."""

from collections.abc import Mapping, Sequence
from operator import mul
from typing import Any, Self

from mixq_onnx.ops import Linear, Packed
from mixq_onnx.ops.schema import TOKENS
from mixq_onnx.ops.vectors import SEQUENCES
from mixq_onnx.plugins.launch import tactics, workspace
from mixq_onnx.plugins.launch.attention_heads import Tokens, launch_transform
from mixq_onnx.plugins.launch.decode import Decode
from mixq_onnx.plugins.launch.description import Launch, Pointers
from mixq_onnx.plugins.launch.expressions import Expression, Operation, Value, maximum, minimum, where
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.mixed import Mixed
from mixq_onnx.plugins.launch.node import Tactic, TokenNode
from mixq_onnx.plugins.launch.portable import Portable
from mixq_onnx.plugins.launch.product import Hopper

_MOST_ROWS = 2**31 - 2**24  # a grid's size and a tile's coordinates are 32-bit


class LinearNode(TokenNode):
    spec: LayerSpec
    spec_type, tactic_types = LayerSpec, (Decode, Hopper, Mixed, Portable)
    row_bounds = (2, *(2**power for power in range(3, 15)))

    @classmethod
    def of(cls, op_type: str, options: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> Self:
        (n,), (k,) = shapes["scale"], shapes["column_gain"]
        (outliers,) = shapes["outlier_index"] or (0,)  # in an engine, a scalar stands in for an empty tensor
        return cls(LayerSpec(op_type, n=n, k=k, outliers=outliers, **options))

    @classmethod
    def packed(cls, op: Linear, packed: Packed) -> Self:
        return cls(LayerSpec.of(op, packed))

    def named_sizes(self, size: Value) -> Mapping[str, Value]:
        sequences, length = self._tables(size)
        return {TOKENS: size, SEQUENCES: self._sequences(size), "B or 1": sequences, "S": length, **self.spec.sizes}

    def number_of(self, role: str) -> int:
        """Return the place of an input among those of a call."""
        return self.op.inputs.index(role)

    def _tables(self, size: Value) -> tuple[Value, Value]:
        """Return the two axes of rows that RoPE's tables must have: their own, if the tokens repeat them evenly."""
        if not self.op.heads or self.op.counted:
            return 1, size
        sequences, length = self._given_tables(size)
        is_uneven = sequences * length * (size // maximum(sequences * length, 1)) < size
        return where(is_uneven, 1, sequences), where(is_uneven, size, length)

    def _given_tables(self, size: Value) -> tuple[Value, Value]:
        """Return the two axes of rows that RoPE's tables have in a call."""
        if self.op.counted:
            return 1, size
        cos = self.number_of("cos")
        return Expression(Operation.DIMENSION, (cos, 0)), Expression(Operation.DIMENSION, (cos, 1))

    def _sequences(self, size: Value) -> Value:
        """Return the rows that a call's vectors must have: those of the first, if they share the tokens evenly."""
        if not (vectors := self.spec.fusion.vectors):
            return 1
        given = Expression(Operation.DIMENSION, (self.number_of(vectors[0].name), 0))
        return where(given * (size // maximum(given, 1)) < size, 1, given)

    def launches_at(self, tactic: Tactic, size: Value, at: Pointers) -> list[Launch]:
        at = self.with_sizes(size, at)
        return super().launches_at(tactic, size, at) + self.launches_for_heads(tactic, size, at)

    def with_sizes(self, size: Value, at: Pointers) -> Pointers:
        """Add to the addresses what the launches need to know about a call's vectors and tables."""
        if self.spec.fusion.vectors:
            at = {**at, "sequence_length": size // maximum(self._sequences(size), 1)}
        return {**at, "table_rows": maximum(mul(*self._given_tables(size)), 1)} if self.op.heads else at

    def launches_for_heads(self, tactic: Tactic, size: Value, at: Pointers) -> list[Launch]:
        """Return the launch for the heads' norm and RoPE, unless the op has none or the product applies them."""
        if not self.op.heads or (isinstance(tactic, Hopper) and tactic.applies_rope(self.spec)):
            return []
        in_place = {**at, "qkv": at["y"], "copy": at["y"], "gamma": at.get("head_gamma", 0)}
        return [launch_transform(self.spec, Tokens(size, at["table_rows"]), in_place, self.spec.head_epsilon)]

    @property
    def most_tokens(self) -> int:
        return _MOST_ROWS // max(self.spec.heads + self.spec.kv_heads, 1)

    def workspace_parts(self, size: Value) -> dict[str, Value]:
        return workspace.parts(self.spec, size)

    def workspace_bytes(self, size: Value) -> Value:
        few = minimum(size, self.spec.weight_only_rows)
        return maximum(super().workspace_bytes(size), super().workspace_bytes(few))

    def candidates(self, rows: int, architecture: int, multiprocessors: int) -> Sequence[Tactic]:
        return tactics.candidates(self.spec, rows, architecture, multiprocessors)

    @property
    def takes_spare_rows(self) -> bool:
        return not (self.op.dynamic or self.spec.fusion.vectors)

    @property
    def needs_fp8(self) -> bool:
        return self.spec.op.grid.is_fp8()

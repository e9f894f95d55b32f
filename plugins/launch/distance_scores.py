"""The op that makes the bias of disentangled attention, as a node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mixq_onnx.ops.distance_scores import HEAD_SIZES, DistanceScores
from mixq_onnx.plugins.launch.arguments import Argument, Kind, fields
from mixq_onnx.plugins.launch.description import Launch, Pointers
from mixq_onnx.plugins.launch.expressions import Value, ceil_div, maximum
from mixq_onnx.plugins.launch.node import Node, Shapes, Tactic
from mixq_onnx.plugins.launch.source import Source
from mixq_onnx.plugins.launch.spec import Spec
from mixq_onnx.support.errors import MixQError

_TILE, _THREADS, _SEQUENCES = 64, 256, 8
_MOST = 65_536  # sequences, or tokens in each. With that the grid, and any place in a sequence, fit in 32 bits.
_MOST_HEADS = 120


@dataclass(frozen=True)
class DistanceScoresSpec(Spec[DistanceScores]):
    heads: int
    head_size: int
    reach: int
    fill: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.item_bytes != 2 or self.head_size not in HEAD_SIZES:
            raise MixQError(f"a {self.op_type} takes fp16 or bf16, and heads with one of {HEAD_SIZES} columns")
        if not (0 < self.heads <= _MOST_HEADS and 0 <= self.reach <= _MOST):
            raise MixQError(f"a {self.op_type} takes up to {_MOST_HEADS} heads, and a reach of up to {_MOST:,}")


class Size(NamedTuple):
    batch: Value
    length: Value


@dataclass(frozen=True)
class BlockForEachTile:
    def launches(self, spec: DistanceScoresSpec, size: Size, at: Pointers, multiprocessors: Value) -> list[Launch]:
        sizes = {"HEADS": spec.heads, "HEAD": spec.head_size, "REACH": spec.reach, "SEQUENCES": _SEQUENCES}
        pointers = fields(Kind.POINTER, **{name: at[name] for name in ("qkv", "by_query", "by_key", "hidden", "y")})
        numbers = fields(Kind.INT, batch=size.batch, length=size.length), fields(Kind.FLOAT, fill=spec.fill)
        tiles = ceil_div(size.length, _TILE)
        launch = Launch(
            kernel=Source.of("distance_scores.cu", sizes, DTYPE=spec.type_name),
            entry="score",
            grid=(tiles * tiles * spec.heads, ceil_div(size.batch, _SEQUENCES)),
            threads=_THREADS,
            argument=Argument("Params", pointers, *numbers),
        )
        return [launch]


class DistanceScoresNode(Node):
    spec: DistanceScoresSpec
    spec_type, tactic_types, row_bounds = DistanceScoresSpec, (BlockForEachTile,), (1,)

    def size(self, shapes: Shapes) -> Size:
        return Size(*shapes["qkv"][:2])

    def named_sizes(self, size: Size) -> Mapping[str, Value]:
        return {"B": size.batch, "S": size.length, **self.op.fixed_sizes(vars(self.spec))}

    def excess(self, size: Size) -> tuple[Value, str]:
        return maximum(*size) > _MOST, f"a {self.spec.op_type} takes up to {_MOST:,} sequences of as many tokens"

    def rows(self, size: Size) -> Value:
        return size.batch * size.length

    def workspace_parts(self, size: Size) -> dict[str, Value]:
        return {}

    def candidates(self, rows: int, architecture: int, multiprocessors: int) -> Sequence[Tactic]:
        return [BlockForEachTile()]

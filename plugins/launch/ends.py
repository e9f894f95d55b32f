"""The ops at a model's two ends as nodes: lookups, positions, RoPE's tables, norms and pooling. Each is one launch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import Any, NamedTuple

from mixq_onnx.ops.norm import WIDEST
from mixq_onnx.ops.schema import TOKENS
from mixq_onnx.plugins.launch.arguments import Argument, Field, Kind, fields, nested
from mixq_onnx.plugins.launch.description import Launch, Pointers
from mixq_onnx.plugins.launch.expressions import Value, ceil_div, maximum, where
from mixq_onnx.plugins.launch.node import Node, Shapes, Tactic
from mixq_onnx.plugins.launch.source import Source
from mixq_onnx.plugins.launch.spec import Spec
from mixq_onnx.support.errors import MixQError

_FEWEST_THREADS, _THREADS, _MOST_THREADS = 128, 256, 1024
_POOLED_COLUMNS, _AVERAGING_THREADS = 64, 512
_MOST = 2**31 - 2**20  # A grid's size and a sequence's positions are 32-bit, with room for a last step past the end.


@dataclass(frozen=True)
class EndSpec(Spec[Any]):
    """It has the attributes of all these ops, of which each reads its own."""

    width: int = 8
    epsilon: float = 0
    least: float = 0
    place: int = 0
    padding: int = 0
    first: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % 8 or not 0 < self.width <= WIDEST:
            raise MixQError(f"a {self.op_type} takes rows of 8, 16, ... {WIDEST} values, not {self.width}")

    def kernel(self, file: str, **parameters: object) -> Source:
        return Source.of(file, {"DTYPE": self.type_name, "WIDTH": self.width}, **parameters)


class Size(NamedTuple):
    batch: Value
    length: Value = 1
    others: tuple[tuple[str, Value], ...] = ()
    """Further sizes, by their names in the op's schema."""

    @property
    def tokens(self) -> Value:
        return self.batch * self.length


def _pointers(at: Pointers, *names: str) -> list[Field]:
    """A tensor that the op lacks is null."""
    return fields(Kind.POINTER, **{name: at.get(name, 0) for name in names})


@dataclass(frozen=True)
class ThreadForEachEight:
    def launches(self, spec: EndSpec, size: Size, at: Pointers, multiprocessors: Value) -> list[Launch]:
        sizes, tables = {"B": size.batch, **dict(size.others)}, []
        for number, (table, ids) in enumerate(spec.op.pairs):
            rows, sequences = (sizes[spec.op.tensors[name].shape[0]] for name in (table, ids))
            counts = fields(Kind.LONG, rows=rows, id_count=sequences * size.length)
            tables += nested(f"tables[{number}]", [*fields(Kind.POINTER, values=at[table], ids=at[ids]), *counts])
        rest = _pointers(at, "scale", "gain", "shift", "y"), fields(Kind.LONG, tokens=size.tokens)
        launch = Launch(
            kernel=spec.kernel("lookup.cu", IS_INT8=spec.op.int8, TABLES=spec.op.tables, THREADS=_THREADS),
            entry="look_up",
            grid=(ceil_div(size.tokens * spec.width, 8 * _THREADS), 1),
            threads=_THREADS,
            argument=Argument("Params", tables, *rest),
        )
        return [launch]


@dataclass(frozen=True)
class BlockForEachSequence:
    def launches(self, spec: EndSpec, size: Size, at: Pointers, multiprocessors: Value) -> list[Launch]:
        numbers = fields(Kind.LONG, length=size.length, padding=spec.padding, first=spec.first)
        launch = Launch(
            kernel=Source.of("positions.cu", {"DTYPE": spec.type_name}, THREADS=_THREADS),
            entry="number",
            grid=(size.batch, 1),
            threads=_THREADS,
            argument=Argument("Params", _pointers(at, "ids", "y"), numbers),
        )
        return [launch]


@dataclass(frozen=True)
class ThreadForEachValue:
    def launches(self, spec: EndSpec, size: Size, at: Pointers, multiprocessors: Value) -> list[Launch]:
        pointers = _pointers(at, "positions", "frequencies", "gain", "y", "wide")
        launch = Launch(
            kernel=spec.kernel("rope_table.cu", IS_COS=spec.op.wave == "Cos", THREADS=_THREADS),
            entry="wave",
            grid=(ceil_div(size.tokens * spec.width, _THREADS), 1),
            threads=_THREADS,
            argument=Argument("Params", pointers, fields(Kind.LONG, tokens=size.tokens)),
        )
        return [launch]


@dataclass(frozen=True)
class TeamForEachRow:
    def launches(self, spec: EndSpec, size: Size, at: Pointers, multiprocessors: Value) -> list[Launch]:
        team = min(32 * ceil_div(spec.width, 8 * 32), _MOST_THREADS)
        teams = max(_FEWEST_THREADS // team, 1)
        numbers = fields(Kind.LONG, rows=size.batch), fields(Kind.FLOAT, epsilon=spec.epsilon)
        launch = Launch(
            kernel=spec.kernel("norm.cu", KIND=spec.op.kind.upper(), TEAM=team, TEAMS=teams),
            entry="normalize",
            grid=(ceil_div(size.batch, teams), 1),
            threads=team * teams,
            argument=Argument("Params", _pointers(at, "x", "gamma", "beta", "y", "wide"), *numbers),
        )
        return [launch]


@dataclass(frozen=True)
class BlockForSomeColumns:
    def launches(self, spec: EndSpec, size: Size, at: Pointers, multiprocessors: Value) -> list[Launch]:
        threads = _AVERAGING_THREADS if spec.op.averages else 32
        numbers = fields(Kind.LONG, length=size.length, place=spec.place), fields(Kind.FLOAT, least=spec.least)
        launch = Launch(
            kernel=spec.kernel("pool.cu", KIND=spec.op.kind.upper(), COLUMNS=_POOLED_COLUMNS, THREADS=threads),
            entry="pool",
            grid=(size.batch * ceil_div(spec.width, _POOLED_COLUMNS), 1),
            threads=threads,
            argument=Argument("Params", _pointers(at, "x", "mask", "y", "wide"), *numbers),
        )
        return [launch]


class _EndNode(Node):
    spec: EndSpec
    spec_type, row_bounds = EndSpec, (1,)

    def size(self, shapes: Shapes) -> Size:
        batch, length, *_ = shapes[self.op.inputs[0]]
        return Size(batch, length)

    def named_sizes(self, size: Size) -> Mapping[str, Value]:
        return {"B": size.batch, TOKENS: size.batch, "S": size.length, "K": self.spec.width, **dict(size.others)}

    def excess(self, size: Size) -> tuple[Value, str]:
        most = _MOST // ceil_div(self.spec.width, _POOLED_COLUMNS)
        return maximum(size.tokens, size.batch) > most, f"a {self.spec.op_type} takes up to {most:,} tokens at once"

    def rows(self, size: Size) -> Value:
        return size.tokens

    def workspace_parts(self, size: Size) -> dict[str, Value]:
        return {}

    def candidates(self, rows: int, architecture: int, multiprocessors: int) -> Sequence[Tactic]:
        return [self.tactic_types[0]()]


class LookupNode(_EndNode):
    tactic_types = (ThreadForEachEight,)

    def size(self, shapes: Shapes) -> Size:
        (batch, length), tensors = shapes["ids"], self.op.tensors
        heights = [(tensors[table].shape[0], shapes[table][0]) for table, _ in self.op.pairs]
        batches = [(tensors[ids].shape[0], where(shapes[ids][0] - 1, batch, 1)) for _, ids in self.op.pairs[1:]]
        return Size(batch, length, (*heights, *batches))


class PositionsNode(_EndNode):
    tactic_types = (BlockForEachSequence,)


class RopeTableNode(_EndNode):
    tactic_types = (ThreadForEachValue,)


class NormNode(_EndNode):
    tactic_types = (TeamForEachRow,)

    def size(self, shapes: Shapes) -> Size:
        *leading, _ = shapes["x"]
        return Size(reduce(mul, leading) if leading else 1)


class PoolNode(_EndNode):
    tactic_types = (BlockForSomeColumns,)

    def excess(self, size: Size) -> tuple[Value, str]:
        too_many, limit = super().excess(size)
        if self.op.averages:
            return too_many, limit
        fewest = max(self.spec.place + 1, -self.spec.place)
        return too_many + where(size.batch, size.length < fewest), f"{limit}, in sequences of at least {fewest}"

    def rows(self, size: Size) -> Value:
        return size.batch

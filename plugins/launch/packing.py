"""The ops that pack and unpack tokens, as nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mixq_onnx.ops.packing import MoveRows, TokenOrder
from mixq_onnx.plugins.launch.arguments import Argument, Kind, fields
from mixq_onnx.plugins.launch.description import Launch, Pointers
from mixq_onnx.plugins.launch.expressions import Value, ceil_div, maximum, minimum
from mixq_onnx.plugins.launch.node import Node, Shapes, Tactic
from mixq_onnx.plugins.launch.source import Source
from mixq_onnx.plugins.launch.spec import Spec

_THREADS, _BLOCKS_ON_AN_SM = 256, 8
_MOST_VALUES = 2**31 - 2**20  # They are counted in 32 bits, with room for a last step past the end.


class Size(NamedTuple):
    batch: Value
    positions: Value
    tokens: Value
    """The rows of a packed tensor."""
    width: Value = 1

    @property
    def padded_rows(self) -> Value:
        return self.batch * self.positions


@dataclass(frozen=True)
class WarpForEachSequence:
    def launches(self, spec: Spec[TokenOrder], size: Size, at: Pointers, multiprocessors: Value) -> list[Launch]:
        source = Source.of("token_order.cu", {"DTYPE": spec.type_name}, TRIMS=spec.op.trims, THREADS=_THREADS)
        argument = Argument(
            "Params",
            fields(Kind.POINTER, **{name: at[name] for name in ("real", "lengths", *spec.op.outputs)}),
            fields(Kind.INT, batch=size.batch, positions=size.positions),
        )
        grid = ceil_div(size.batch + 1, _THREADS // 32), 1
        return [
            Launch(kernel=source, entry=entry, grid=grid, threads=_THREADS, argument=argument)
            for entry in ("measure", "place")
        ]


@dataclass(frozen=True)
class CopyRows:
    def launches(self, spec: Spec[MoveRows], size: Size, at: Pointers, multiprocessors: Value) -> list[Launch]:
        rows_in, rows_out = (size.tokens, size.padded_rows) if spec.op.unpacks else (size.padded_rows, size.tokens)
        blocks = ceil_div(rows_out * size.width * spec.item_bytes, 16 * _THREADS)
        launch = Launch(
            kernel=Source.of("move_rows.cu", {"DTYPE": spec.type_name}, UNPACKS=spec.op.unpacks, THREADS=_THREADS),
            entry="move",
            grid=(minimum(blocks, _BLOCKS_ON_AN_SM * multiprocessors), 1),
            threads=_THREADS,
            argument=Argument(
                "Params",
                fields(Kind.POINTER, x=at["x"], indices=at[spec.op.inputs[1]], y=at["y"]),
                fields(Kind.INT, rows_in=rows_in, rows_out=rows_out, width=size.width),
            ),
        )
        return [launch]


class _PackingNode(Node):
    spec_type, row_bounds = Spec, (1,)

    def named_sizes(self, size: Size) -> Mapping[str, Value]:
        sizes = {"B": size.batch, "S": size.positions, "T": size.tokens, "K": size.width}
        return {**sizes, "B+1": size.batch + 1, "one": 1}

    def excess(self, size: Size) -> tuple[Value, str]:
        values = maximum(maximum(size.padded_rows, size.tokens) * size.width, size.batch)
        return values > _MOST_VALUES, f"a {self.spec.op_type} takes up to {_MOST_VALUES:,} values"

    def candidates(self, rows: int, architecture: int, multiprocessors: int) -> Sequence[Tactic]:
        return [self.tactic_types[0]()]


class TokenOrderNode(_PackingNode):
    tactic_types = (WarpForEachSequence,)

    def size(self, shapes: Shapes) -> Size:
        batch, positions = shapes["real"]
        return Size(batch, positions, batch * positions)

    def rows(self, size: Size) -> Value:
        return 1  # Even an empty batch has a count.

    def workspace_parts(self, size: Size) -> dict[str, Value]:
        return {"lengths": 4 * size.batch}


class MoveRowsNode(_PackingNode):
    tactic_types = (CopyRows,)

    def size(self, shapes: Shapes) -> Size:
        if self.op.unpacks:
            (batch, positions), (tokens, width) = shapes["places"], shapes["x"]
        else:
            (batch, positions, width), (tokens,) = shapes["x"], shapes["order"]
        return Size(batch, positions, tokens, width)

    def rows(self, size: Size) -> Value:
        return (size.padded_rows if self.op.unpacks else size.tokens) * size.width

    def workspace_parts(self, size: Size) -> dict[str, Value]:
        return {}

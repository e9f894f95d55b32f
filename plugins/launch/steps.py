"""The small ops of a step of generating, as nodes. Each is one launch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mixq_onnx.ops.steps import LastPositions, LastToken, SwitchedPositions
from mixq_onnx.plugins.launch.arguments import Argument, Kind, fields
from mixq_onnx.plugins.launch.description import Launch, Pointers
from mixq_onnx.plugins.launch.expressions import Value, ceil_div, maximum
from mixq_onnx.plugins.launch.node import Node, Shapes, Tactic
from mixq_onnx.plugins.launch.source import Source
from mixq_onnx.plugins.launch.spec import Spec

_ENTRIES = {LastPositions: "count", LastToken: "pick", SwitchedPositions: "number"}
_THREADS, _LARGEST = 1024, 2**25  # A grid's second axis has fewer than 2**16 blocks.


@dataclass(frozen=True)
class StepSpec(Spec[Any]):
    limit: int = 0


class Size(NamedTuple):
    batch: Value
    length: Value
    width: Value = 1


@dataclass(frozen=True)
class BlocksForEachSequence:
    def launches(self, spec: StepSpec, size: Size, at: Pointers, multiprocessors: Value) -> list[Launch]:
        pointers = fields(Kind.POINTER, x=at[spec.op.inputs[0]], last_positions=at.get("last_positions", 0), y=at["y"])
        numbers = fields(Kind.INT, length=size.length, width=size.width, limit=spec.limit)
        launch = Launch(
            kernel=Source.of("steps.cu", {"DTYPE": spec.type_name}, THREADS=_THREADS),
            entry=_ENTRIES[type(spec.op)],
            grid=(size.batch, ceil_div(size.width, _THREADS)),
            threads=_THREADS,
            argument=Argument("Params", pointers, numbers),
        )
        return [launch]


class StepNode(Node):
    spec_type, row_bounds, tactic_types = StepSpec, (1,), (BlocksForEachSequence,)

    def size(self, shapes: Shapes) -> Size:
        return Size(*shapes[self.op.inputs[0]])

    def named_sizes(self, size: Size) -> Mapping[str, Value]:
        return {"B": size.batch, "S": size.length, "K": size.width}

    def excess(self, size: Size) -> tuple[Value, str]:
        too_large = maximum(maximum(size.batch, size.length), size.width) > _LARGEST
        return too_large + (size.length < 1), f"a {self.spec.op_type} takes a token, and sizes up to {_LARGEST:,}"

    def rows(self, size: Size) -> Value:
        return size.batch * size.width

    def workspace_parts(self, size: Size) -> dict[str, Value]:
        return {}

    def candidates(self, rows: int, architecture: int, multiprocessors: int) -> Sequence[Tactic]:
        return [BlocksForEachSequence()]

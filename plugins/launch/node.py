"""What a program, a plugin and the tuner ask of a MixQ node, whatever its op."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import Any, ClassVar, Protocol, Self

from mixq_onnx.ops.schema import TOKENS
from mixq_onnx.plugins.launch.description import Launch, Pointers
from mixq_onnx.plugins.launch.expressions import (
    MULTIPROCESSORS,
    ROWS,
    SETTLED,
    WORKSPACE,
    Expression,
    Operation,
    Value,
    round_up,
    where,
)
from mixq_onnx.plugins.launch.source import Source

_ALIGNMENT = 256

Shapes = Mapping[str, Sequence[Value]]
"""By the names of the op's inputs."""


class Tactic(Protocol):
    """A frozen dataclass of numbers that picks a kernel and its tiles."""

    def launches(self, spec: Any, size: Any, at: Pointers, multiprocessors: Value) -> list[Launch]: ...


Tactics = dict[int, Tactic]
"""By the most rows of each range, ascending. The last range has no end."""


@dataclass(frozen=True)
class Node(ABC):
    """`spec` is what is fixed for a node, and a `size` is what changes with its input. Both are hashable."""

    spec: Any
    spec_type: ClassVar[type]
    tactic_types: ClassVar[tuple[type, ...]]
    row_bounds: ClassVar[tuple[int, ...]]
    is_only_in_runs: ClassVar[bool] = False
    """Whether it stands for no op that a model can have, so that a runtime has none to register."""

    @classmethod
    def of(cls, op_type: str, options: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> Self:
        """`options` are the node's attributes, `dtype` among them. A node with stored tensors reads `shapes` too."""
        return cls(cls.spec_type(op_type, **options))

    @property
    def op(self) -> Any:
        return self.spec.op

    @property
    def varying(self) -> tuple[str, ...]:
        """The inputs whose shapes make the size."""
        return tuple(name for name in self.op.inputs if name not in self.op.stored)

    @abstractmethod
    def size(self, shapes: Shapes) -> Any:
        """Read the size from the varying inputs' shapes. They need not belong together, as the largest ones don't."""

    @abstractmethod
    def named_sizes(self, size: Any) -> Mapping[str, Value]:
        """Return the sizes that the op's schema names."""

    def input_shapes(self, size: Any) -> dict[str, tuple[Value, ...]]:
        """Return the shape that each input must have at this size. The native core refuses any other."""
        return {tensor.name: tensor.shape_for(self.named_sizes(size)) for tensor in self.op.schema.inputs}

    @abstractmethod
    def excess(self, size: Any) -> tuple[Value, str]:
        """Return whether the size is past the kernels' limit, and a message that states the limit."""

    def value_bounds(self, size: Any) -> dict[str, tuple[Value, str]]:
        """Return the inputs of int32 whose values must be below some size, each with that size and the reason."""
        return {}

    @abstractmethod
    def rows(self, size: Any) -> Any:
        """Return the number that chooses the tactic, which is 0 if the output is empty."""

    @abstractmethod
    def workspace_parts(self, size: Any) -> dict[str, Value]:
        """Return the bytes of each part."""

    @abstractmethod
    def candidates(self, rows: int, architecture: int, multiprocessors: int) -> Sequence[Tactic]:
        """The best guess first."""

    @property
    def needs_fp8(self) -> bool:
        return False

    @property
    def takes_spare_rows(self) -> bool:
        """Whether it may be launched for more rows than a call has, which hold anything and change no other row."""
        return False

    def outputs_for(self, shapes: Shapes) -> dict[str, tuple[Any, ...]]:
        """Return each output's shape, for inputs of these shapes."""
        sizes, leading, found = self.named_sizes(self.size(shapes)), shapes[self.op.inputs[0]][:-1], {}
        for tensor in self.op.schema.outputs:
            dims = tensor.shape_for(sizes)
            found[tensor.name] = (*leading, *dims[1:]) if tensor.shape[0] == TOKENS else dims
        return found

    def workspace_bytes(self, size: Any) -> Any:
        """Return a number of bytes that is enough for any smaller size too, at any address."""
        total = sum(round_up(part, _ALIGNMENT) for part in self.workspace_parts(size).values())
        return where(total, total + _ALIGNMENT)

    def laid_out(self, size: Any, workspace: Value) -> dict[str, Value]:
        addresses, at = {}, round_up(workspace, _ALIGNMENT)
        for name, part in self.workspace_parts(size).items():
            addresses[name], at = at, at + round_up(part, _ALIGNMENT)
        return addresses

    def bounds(self, most_rows: Value) -> list[int]:
        """Return the ranges of rows that can occur, each as its most rows."""
        return [
            bound for below, bound in zip((-1, *self.row_bounds), self.row_bounds, strict=False) if below < most_rows
        ]

    def default_tactics(self, architecture: int, multiprocessors: int, most_rows: int) -> Tactics:
        return {rows: self.candidates(rows, architecture, multiprocessors)[0] for rows in self.bounds(most_rows)}

    def any_size(self) -> Any:
        """Return the size of whichever call comes, as expressions of its inputs' dimensions."""
        shapes = {}
        for name in self.varying:
            axes, number = self.op.tensors[name].shape, self.op.inputs.index(name)
            leading = [ROWS] if axes[0] == TOKENS else []
            dims = (Expression(Operation.DIMENSION, (number, axis)) for axis in range(len(axes) - len(leading)))
            shapes[name] = [*leading, *dims]
        return self.size(shapes)

    def launches(self, tactic: Tactic) -> list[Launch]:
        """List every launch that a tactic can make, for any size and any addresses."""
        size, names = self.any_size(), (*self.op.inputs, *self.op.outputs)
        at = {name: Expression(Operation.ADDRESS, (number,)) for number, name in enumerate(names)}
        launches = self.launches_at(tactic, size, {**at, **self.laid_out(size, WORKSPACE), "settled": SETTLED})
        return [launch for launch in launches if 0 not in launch.grid]

    def launches_at(self, tactic: Tactic, size: Any, at: Pointers) -> list[Launch]:
        """List a tactic's launches for this size and these addresses."""
        return tactic.launches(self.spec, size, at, MULTIPROCESSORS)

    def sources(self, tactics: Iterable[Tactic]) -> list[Source]:
        """List what has to be compiled for these tactics."""
        return [launch.source for tactic in dict.fromkeys(tactics) for launch in self.launches(tactic)]


class TokenNode(Node):
    """Such a node's size is M, the number of tokens: the rows of its first input."""

    @property
    @abstractmethod
    def most_tokens(self) -> int:
        """The kernels' limit."""

    def size(self, shapes: Shapes) -> Value:
        *leading, _ = shapes[self.op.inputs[0]]
        return reduce(mul, leading) if leading else 1

    def excess(self, size: Value) -> tuple[Value, str]:
        return size > self.most_tokens, f"a {self.spec.op_type} takes up to {self.most_tokens:,} tokens at once"

    def rows(self, size: Value) -> Value:
        return size

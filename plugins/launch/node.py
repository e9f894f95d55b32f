"""What a program, a plugin and the tuner ask of a MixQ node, whatever its op."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from mixq_onnx.plugins.launch.description import Launch, Pointers, round_up

_ALIGNMENT = 256

Shapes = Mapping[str, Sequence[int]]
"""By the names of the op's inputs."""


class Tactic(Protocol):
    """A frozen dataclass of numbers that picks a kernel and its tiles."""

    def launches(self, spec: Any, size: Any, at: Pointers, multiprocessors: int) -> list[Launch]: ...


Tactics = dict[int, Tactic]
"""By the most rows of each range, ascending. The last range has no end."""


@dataclass(frozen=True)
class Node(ABC):
    """`spec` is what is fixed for a node, and a `size` is what changes with its input. Both are hashable."""

    spec: Any
    spec_type: ClassVar[type]
    tactic_types: ClassVar[tuple[type, ...]]
    ops: ClassVar[Mapping[str, Any]]
    row_bounds: ClassVar[tuple[int, ...]]

    @classmethod
    @abstractmethod
    def of(cls, op_type: str, options: Mapping[str, Any], shapes: Shapes) -> Self:
        """`options` are the node's attributes, `dtype` among them."""

    @classmethod
    @abstractmethod
    def output_shapes(
        cls, op_type: str, options: Mapping[str, Any], shapes: Mapping[str, Sequence], constant: Callable[[int], Any]
    ) -> list[list]:
        """Of numbers, or of TensorRT's expressions, which `constant` makes."""

    @property
    def op(self) -> Any:
        return self.ops[self.spec.op_type]

    @property
    @abstractmethod
    def varying(self) -> tuple[str, ...]:
        """The inputs whose shapes make the size."""

    @abstractmethod
    def size(self, shapes: Shapes) -> Any:
        """Refuses shapes that don't belong together."""

    @abstractmethod
    def largest_size(self, shapes: Shapes) -> Any:
        """From each input's largest shape. Those need not belong together."""

    @abstractmethod
    def rows(self, size: Any) -> int:
        """What chooses the tactic. 0 if the output is empty."""

    @abstractmethod
    def example_size(self, rows: int) -> Any: ...

    @abstractmethod
    def workspace_parts(self, size: Any) -> dict[str, int]:
        """In bytes."""

    @abstractmethod
    def candidates(self, rows: int, architecture: int, multiprocessors: int) -> Sequence[Tactic]:
        """The best guess first."""

    def example(self, rows: int) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Random stored tensors and inputs to time on. Only for nodes with several candidates."""
        raise NotImplementedError

    @property
    def needs_fp8(self) -> bool:
        return False

    def outputs_for(self, shapes: Shapes) -> dict[str, tuple[int, ...]]:
        dims = self.output_shapes(self.op.name, asdict(self.spec), shapes, int)
        return dict(zip(self.op.outputs, map(tuple, dims), strict=True))

    def workspace_bytes(self, size: Any) -> int:
        """Enough for any smaller size too, at any address."""
        return sum(round_up(part, _ALIGNMENT) for part in self.workspace_parts(size).values()) + _ALIGNMENT

    def laid_out(self, size: Any, workspace: int) -> dict[str, int]:
        addresses, at = {}, round_up(workspace, _ALIGNMENT)
        for name, part in self.workspace_parts(size).items():
            addresses[name], at = at, at + round_up(part, _ALIGNMENT)
        return addresses

    def bounds(self, most_rows: int) -> list[int]:
        """The ranges of rows that can occur."""
        return [
            bound for below, bound in zip((-1, *self.row_bounds), self.row_bounds, strict=False) if below < most_rows
        ]

    def every_launch(self, tactics: Tactics) -> list[Launch]:
        """With no addresses, to learn which kernels are needed."""
        nowhere, launches = dict.fromkeys((*self.op.inputs, *self.op.outputs), 0), []
        for rows, tactic in tactics.items():
            size = self.example_size(rows)
            launches += tactic.launches(self.spec, size, nowhere | self.laid_out(size, 0), multiprocessors=128)
        return launches

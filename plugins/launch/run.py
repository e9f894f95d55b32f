"""A run of nodes that the native core takes as one call. runtime/run.cc carries it out."""

from dataclasses import dataclass

from mixq_onnx.plugins.launch.node import Node


@dataclass(frozen=True)
class Step:
    node: Node
    values: tuple[int, ...]
    """The numbers of its inputs, and then of its outputs."""


@dataclass(frozen=True)
class Run:
    """Its values are numbered: first its inputs, then its outputs, and then those that stay inside it."""

    name: str
    inputs: int
    outputs: int
    types: tuple[int, ...]
    """ONNX's number for each value's type."""
    lengths: tuple[int, ...]
    """The inputs that the host reads."""
    steps: tuple[Step, ...]

"""The extra output that takes the place of a plugin's workspace inside an If or a loop.

TensorRT-RTX's builder fails on a plugin that asks for a workspace there, but it does allocate an output that nothing
reads. This form of each plugin has a version of its own, so an engine records which form it holds.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from mixq_onnx.ops import FORMAT_VERSION
from mixq_onnx.plugins.launch.expressions import Expression, Operation, Value, ceil_div, maximum
from mixq_onnx.plugins.launch.node import Node
from mixq_onnx.plugins.tensorrt import library

SCRATCH_VERSION = f"{FORMAT_VERSION}-scratch"

_WORD_BYTES = 4  # The output is INT32, since TensorRT takes an INT8 tensor for a quantized one.
_NAMES = {
    Operation.ADD: "SUM",
    Operation.SUBTRACT: "SUB",
    Operation.MULTIPLY: "PROD",
    Operation.DIVIDE: "FLOOR_DIV",
    Operation.MINIMUM: "MIN",
    Operation.MAXIMUM: "MAX",
    Operation.LESS: "LESS",
}


def scratch_length(node: Node, shapes: Mapping[str, Sequence[Any]], builder: Any) -> Any:
    """Return the scratch output's length, which is never 0, as a TensorRT expression of the inputs' dimensions."""
    inputs = list(shapes.values())
    symbols = {
        name: [Expression(Operation.DIMENSION, (number, axis)) for axis in range(len(shape))]
        for number, (name, shape) in enumerate(shapes.items())
    }

    def apply(name: str, a: Any, b: Any) -> Any:
        return builder.operation(getattr(library.module().DimensionOperation, name), a, b)

    @cache
    def translated(value: Value) -> Any:
        if isinstance(value, int):
            return builder.constant(value)
        if value.operation == Operation.DIMENSION:
            number, axis = value.operands
            return inputs[number][axis]  # type: ignore[index]
        operands = [*map(translated, value.operands)]
        if value.operation == Operation.SELECT:
            return _select(apply, builder.constant, *operands)
        return apply(_NAMES[value.operation], *operands)

    return translated(maximum(ceil_div(node.workspace_bytes(node.size(symbols)), _WORD_BYTES), 1))


def _select(apply: Callable[..., Any], constant: Callable[[int], Any], condition: Any, then: Any, other: Any) -> Any:
    """Return `then` where the condition is not 0, as a sum of products, since TensorRT's expressions can't choose."""
    fails = apply("EQUAL", condition, constant(0))
    return apply("SUM", apply("PROD", apply("SUB", constant(1), fails), then), apply("PROD", fails, other))

"""Tracing a PyTorch function into an ONNX graph whose inputs have named dimensions."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

Axes = tuple[str | int, ...]
"""A shape: a name for each dynamic dimension and a size for each fixed one."""

# All different and above 1, so that tracing neither fixes a dimension nor takes two for the same.
_EXAMPLE_SIZES = {"batch": 2, "sequence": 7, "target": 5, "past": 3, "total": 10, "samples": 16_000}
_OPSET = 18


class _Positional(torch.nn.Module):
    """Tensors in and tensors out, which is all that an ONNX graph has."""

    def __init__(self, model: Any, call: Callable[..., Sequence[Any]], names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.call, self.names = model, call, names

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(self.call(self.model, dict(zip(self.names, tensors, strict=True))))


def trace(
    model: Any,
    call: Callable[[Any, dict[str, Any]], Sequence[Any]],
    inputs: Mapping[str, Axes],
    outputs: Mapping[str, Axes],
    path: Path,
    exporter: str = "dynamo",
) -> None:
    """Write the graph of `call(model, inputs by name)`. Only TorchScript reads the outputs' axes."""
    examples = tuple(_example(name, axes, model.dtype) for name, axes in inputs.items())
    options: dict[str, Any]
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": (tuple(map(_dynamic, inputs.values())),), "external_data": False}
    else:
        axes = {name: _dynamic(axes) for name, axes in {**inputs, **outputs}.items()}
        options = {"dynamo": False, "dynamic_axes": axes}
    with torch.no_grad():
        torch.onnx.export(
            _Positional(model, call, list(inputs)).eval(),
            examples,
            str(path),
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=_OPSET,
            verbose=False,
            **options,
        )


def _dynamic(axes: Axes) -> dict[int, str]:
    return {index: axis for index, axis in enumerate(axes) if isinstance(axis, str)}


def _example(name: str, axes: Axes, dtype: Any) -> Any:
    shape = [_EXAMPLE_SIZES[axis] if isinstance(axis, str) else axis for axis in axes]
    if not name.endswith(("_ids", "_mask")):
        return torch.zeros(shape, dtype=dtype)
    example = torch.full(shape, name != "token_type_ids", dtype=torch.int64)
    if name.endswith("_mask"):
        example[0, -1] = 0  # Traced on a mask of all ones, a model may drop its masking.
    return example

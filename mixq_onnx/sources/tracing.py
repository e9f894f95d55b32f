"""Tracing a PyTorch function into an ONNX graph with named dimensions, and checking that the two agree.

There are two exporters. That of `transformers` mends many operators that PyTorch's own gets wrong or lacks, so models
of pictures and sound try it first. Models of text try it second, since it adds a guard for empty rows to each masked
attention. Either gets a wrapper with plain tensors, because `transformers` would not choose Optimum's names and files.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir
import torch

from mixq_onnx.execution.cpu import open_unweighted, runtime_errors
from mixq_onnx.graph.save import ONE_FILE_LIMIT
from mixq_onnx.sources.examples import Axes, Inputs, Tensors
from mixq_onnx.sources.traceable import traceable

PYTORCH, TRANSFORMERS = "dynamo", "transformers"
_OPSET = 18
_TOLERANCE = 1e-3  # of an output's norm. The two runtimes differ in fp32 by about 1e-6.


class NotFiniteError(ValueError):
    """The model itself gives NaN."""


@dataclass(frozen=True)
class Function:
    """What one graph computes."""

    model: Any
    call: Callable[[Any, Tensors], Sequence[Any]]
    """Takes the model and the inputs by name, and returns the outputs."""
    inputs: Inputs
    outputs: Mapping[str, Axes]
    """Only TorchScript reads their axes."""


class _Plain(torch.nn.Module):
    """Tensors in and tensors out, which is all that an ONNX graph has."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.model, self.call, self.names = function.model, function.call, list(function.inputs.axes)
        self.config = function.model.config
        self.eval()

    def forward(self, *tensors: Any, **named: Any) -> tuple[Any, ...]:
        return tuple(self.call(self.model, dict(zip(self.names, tensors or named.values(), strict=True))))


def export_checked(function: Function, path: Path, exporters: Sequence[str]) -> None:
    """Write the graph of the first exporter that agrees with PyTorch on every feed, or raise the first one's error."""
    with torch.no_grad():
        expected = [[x.numpy() for x in function.call(function.model, dict(feed))] for feed in function.inputs.feeds]
    if any(np.isnan(array).any() for arrays in expected for array in arrays):
        raise NotFiniteError("it gives NaN in PyTorch")
    errors = []
    for exporter in exporters:
        try:
            # A failure prints the whole graph.
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), traceable(function.model):
                trace(function, path, exporter)
            return _check(function, path, expected)
        except MemoryError:
            raise
        except Exception as error:  # Tracing runs the model's own code, which may raise anything.
            errors.append(error)
            for file in path.parent.glob(f"{path.name}*"):
                file.unlink()
    raise errors[0]


def trace(function: Function, path: Path, exporter: str = PYTORCH) -> None:
    """Write a function's graph, with "dynamo", "torchscript" or "transformers"."""
    inputs, outputs = function.inputs, function.outputs
    options: dict[str, Any]
    if exporter == TRANSFORMERS:
        return _trace_with_transformers(function, path)
    if exporter == PYTORCH:
        shapes = (tuple(map(_dynamic, inputs.axes.values())),)
        options = {"dynamo": True, "dynamic_shapes": shapes, "external_data": False}
    else:
        axes = {name: _dynamic(axes) for name, axes in {**inputs.axes, **outputs}.items()}
        options = {"dynamo": False, "dynamic_axes": axes}
    with torch.no_grad():
        torch.onnx.export(
            _Plain(function),
            tuple(inputs.feeds[0][name] for name in inputs.axes),
            str(path),
            input_names=list(inputs.axes),
            output_names=list(outputs),
            opset_version=_OPSET,
            verbose=False,
            **options,
        )


def _trace_with_transformers(function: Function, path: Path) -> None:
    from transformers.exporters import OnnxConfig, OnnxExporter

    axes = function.inputs.axes
    keywords = {name: name.replace(".", "_") for name in axes}
    shapes = {keywords[name]: dict.fromkeys(_dynamic(shape), torch.export.Dim.DYNAMIC) for name, shape in axes.items()}
    feed = {keywords[name]: function.inputs.feeds[0][name] for name in axes}
    config = OnnxConfig(dynamic_shapes=shapes, opset_version=_OPSET)
    model = OnnxExporter().export(_Plain(function), feed, config=config).program
    for value, name in zip([*model.graph.inputs, *model.graph.outputs], [*axes, *function.outputs], strict=True):
        value.name = name
    _name_dimensions(model.graph, axes)
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    onnx_ir.save(model, path, external_data=f"{path.name}.data" if size > ONE_FILE_LIMIT else None)


def _name_dimensions(graph: Any, axes: Mapping[str, Axes]) -> None:
    """Replace the tracer's symbols by our names, from which Optimum works out the sizes of outputs."""
    names = {str(x.shape[index]): name for x in graph.inputs for index, name in _dynamic(axes[x.name]).items()}
    for value in (*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)):
        if value.shape is not None:
            value.shape = onnx_ir.Shape([x if isinstance(x, int) else names.get(str(x), x) for x in value.shape])


def _dynamic(axes: Axes) -> dict[int, str]:
    return {index: axis for index, axis in enumerate(axes) if isinstance(axis, str)}


def _check(function: Function, path: Path, expected: Sequence[Sequence[np.ndarray]]) -> None:
    session, weights = open_unweighted(path)
    for feed, arrays in zip(function.inputs.feeds, expected, strict=True):
        first, tensor = next(iter(feed.items()))
        place = f"for {first} of shape {list(tensor.shape)}"
        with runtime_errors(f"its graph fails {place}"):
            results = session.run(list(function.outputs), {name: x.numpy() for name, x in feed.items()} | weights)
        for name, actual, wanted in zip(function.outputs, results, arrays, strict=True):
            if actual.shape != wanted.shape:
                raise ValueError(f"{place}, its graph's {name} has the shape {actual.shape}, not {wanted.shape}")
            error = _relative_error(actual, wanted)
            if not error <= _TOLERANCE:
                raise ValueError(f"{place}, its graph's {name} differs from PyTorch's by {error:.1%}")


def _relative_error(actual: np.ndarray, wanted: np.ndarray) -> float:
    """Leave out what both mask, with infinity or the lowest float, since that would hide any error."""
    counted = (actual != wanted) | (np.abs(wanted) < 1e30)
    actual, wanted = actual[counted].astype(np.float64), wanted[counted].astype(np.float64)
    return float(np.linalg.norm(actual - wanted) / max(float(np.linalg.norm(wanted)), 1e-30))

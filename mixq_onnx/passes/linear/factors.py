"""This module folds a constant factor into a MixQ node's scale and bias, and keeps the record that undoes it.

Both tensors are fp32, and the outlier weights are in units of the scale. So no 16-bit number and no weight changes.
"""

import base64

import numpy as np

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import dtype_of
from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.support.errors import MixQError

RECORD = "mixq.factor"
_STORED = np.dtype("<f4")
_SMALLEST = 2.0**-60
"""It stands for any factor that is nearer to zero, since a product with zero could not be undone."""


def has_factor(layer: QuantizedNode) -> bool:
    return any(entry.key == RECORD for entry in layer.node.metadata_props)


def fold_factor(editor: Editor, layer: QuantizedNode, factor: np.ndarray, output: str) -> None:
    """Let a node make `output`, which is its own result times one number, or one for each column."""
    factor = np.where(np.abs(factor) < _SMALLEST, _SMALLEST, factor).astype(_STORED)
    _rescale(editor, layer, factor, output)
    layer.node.metadata_props.add(key=RECORD, value=base64.b64encode(factor.tobytes()).decode())


def unfold_factor(editor: Editor, layer: QuantizedNode) -> None:
    """Give a node without a residual its own scale and bias back, and put a Mul after it."""
    node, b = layer.node, editor.builder(layer.key)
    record = next(entry for entry in node.metadata_props if entry.key == RECORD)
    factor, output, product = _read(layer, record.value), node.output[0], editor.names.fresh(f"{layer.key}/unscaled")
    node.metadata_props.remove(record)
    _rescale(editor, layer, 1 / factor.astype(np.float64), product)
    b("Mul", product, factor.astype(dtype_of(layer.tensors["column_gain"].data_type)), outputs=[output])
    editor.insert(node, b.nodes)


def _rescale(editor: Editor, layer: QuantizedNode, factor: np.ndarray, output: str) -> None:
    """Multiply the scale and the bias. They are stored anew, since other layers may share the old ones."""
    inputs = dict(zip(layer.op.inputs, layer.node.input, strict=True))
    for role in ("scale", "bias"):
        scaled = editor.model.weights.array(layer.tensors[role]) * factor
        inputs[role] = editor.store(f"{layer.key}.{role}", scaled.astype(np.float32))
    editor.connect(layer.node, list(inputs.values()), [output, *layer.node.output[1:]])


def _read(layer: QuantizedNode, record: str) -> np.ndarray:
    damaged = MixQError(f"{layer.model.name} is damaged: the factor recorded in '{layer.key}' doesn't fit its scale")
    try:
        factor = np.frombuffer(base64.b64decode(record, validate=True), _STORED)
    except ValueError as error:
        raise damaged from error
    if len(factor) not in (1, layer.n) or not (np.isfinite(factor) & (np.abs(factor) >= _SMALLEST)).all():
        raise damaged
    return factor

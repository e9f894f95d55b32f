"""This pass stores large embedding tables in INT8, behind a lookup that dequantizes only the rows that it reads.

A table is stored as a linear layer's weight is, so one that is tied to the head reads the head's own tensors.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import FLOATS
from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.graph.rounding import MOVING
from mixq_onnx.graph.walk import attributes, is_op
from mixq_onnx.ops import Attention
from mixq_onnx.ops.builder import MICROSOFT, Builder
from mixq_onnx.ops.linear import row_peaks
from mixq_onnx.ops.rotation import HADAMARD, rotation_nodes
from mixq_onnx.ops.weights import Int8Grid
from mixq_onnx.passes.base import Declined, Match
from mixq_onnx.passes.linear.factors import has_factor
from mixq_onnx.passes.linear.find import PART_OF_A_LAYER
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.rule import Rule
from mixq_onnx.support.parallel import Result, Workers
from mixq_onnx.support.scratch import Scratch

_NARROWEST = 16  # columns. A narrower row saves little beside its scale.
_ROWS_AT_ONCE = 512
_EVEN_COLUMNS = 3.0  # If no column is this much larger than the usual one, the columns get no scales of their own.
_MOST_PEAK_GAIN = 4.0  # so that one freak value doesn't coarsen its column in every row
_TINY = np.finfo(np.float32).tiny
_BIAS_INPUTS = {
    ("", "Attention"): 3,
    (MICROSOFT, "Attention"): 5,
    (MICROSOFT, "MultiHeadAttention"): 5,
    (MICROSOFT, "GroupQueryAttention"): 10,
}


class _Table(NamedTuple):
    name: str
    lookups: list[NodeProto]


@dataclass
class QuantizeTables(Rule[_Table, tuple[np.ndarray, np.ndarray]]):
    """This rewrites the float tables of at least `least_bytes`."""

    kind = "table"
    kept: Mapping[str, str]
    """The reason for each table that must stay float."""
    least_bytes: float
    replaced: Mapping[str, Layer]
    """The float layer behind each MixQ node."""
    scratch: Scratch

    def find(self) -> Iterator[_Table]:
        lookups = defaultdict(list)
        for node in filter(partial(_is_lookup, self.editor), self.editor.nodes("Gather")):
            lookups[node.input[0]].append(node)
        for name, nodes in lookups.items():
            shape, dtype = self.editor.constants.describe(name)
            is_float = helper.np_dtype_to_tensor_dtype(dtype) in FLOATS
            if len(shape) == 2 and is_float and shape[0] * shape[1] * dtype.itemsize >= self.least_bytes:
                yield _Table(name, nodes)

    def keys(self, found: _Table) -> list[str]:
        return [found.name]

    def check(self, found: _Table) -> tuple[np.ndarray, np.ndarray]:
        """Return the table's values, and the sizes of its columns."""
        if found.name in self.kept:
            raise Declined(self.kept[found.name])
        _check_unshared(self.editor, found.name)
        _check_use(self.editor, found.lookups)
        table = self.editor.constants[found.name].read()
        if table.shape[1] < _NARROWEST:
            raise Declined(f"its rows have fewer than {_NARROWEST} columns")
        return table, _column_sizes(table)

    def replace(self, found: _Table, checked: tuple[np.ndarray, np.ndarray]) -> str:
        editor, name, (table, sizes) = self.editor, found.name, checked
        # A head that isn't rotated has no gains to even the columns out.
        heads = (node for node in editor.layers() if node.op.rotated or sizes.max() <= _EVEN_COLUMNS)
        heads = (node for node in heads if not has_factor(node))  # Its scale would no longer be the table's.
        head = next((node for node in heads if _is_tied(node, self.replaced.get(node.key), table)), None)
        if head:
            dequantize = partial(_rows_of_head, editor, head)
        else:
            rounded = _rounded(table, _column_gain(table, sizes))
            own = {role: editor.store_weight(f"{name}.{role}", x, self.scratch) for role, x in rounded.items()}
            dequantize = partial(_own_rows, own)
        scale = head.tensors["scale"].name if head else own["scale"]
        editor.freeze([name])
        for node in found.lookups:
            b, ids = editor.builder(node.name or name), node.input[1]
            rows, scales = dequantize(b, ids), b("Gather", scale, ids)
            rows = b("Mul", rows, b("Unsqueeze", scales, axes=[-1]) if b.opset < 13 else b("Unsqueeze", scales, [-1]))
            if table.dtype != np.float32:
                b("Cast", rows, to=editor.element_type(name))
            b.nodes[-1].output[0] = node.output[0]
            editor.replace(node, b.nodes)
        return "Gather"


def _is_lookup(editor: Editor, node: NodeProto) -> bool:
    if not is_op(node, "Gather") or attributes(node).get("axis", 0) not in (0, -2):
        return False
    return node.input[0] in editor.constants and node.input[1] not in editor.constants


def _check_unshared(editor: Editor, name: str) -> None:
    """Decline a table whose float values would stay in the file for another reader."""
    largest = max(editor.constants[name].tensors, key=lambda tensor: np.prod(tensor.dims), default=None)
    values = [largest.name if largest else name]
    for value in values:
        if value in editor.flow.graph_outputs:
            raise Declined("it is an output too")
        for node in editor.flow.readers[value]:
            if node.output[0] in editor.constants:
                values += node.output
            elif not _is_lookup(editor, node):
                raise Declined(f"a float {node.op_type} reads it too")


def _check_use(editor: Editor, lookups: Sequence[NodeProto]) -> None:
    """Decline a table of attention biases, such as ALiBi's, or of angles.

    INT8 errs by a share of a row's largest value. In an exponent or an angle the absolute error counts, so the large
    values of distant positions would drown the small ones.
    """
    values = dict.fromkeys(node.output[0] for node in lookups)
    pending = list(values)
    for value in pending:
        for node in editor.flow.readers[value]:
            if is_op(node, "Softmax", "LogSoftmax") or value == _attention_bias(node):
                raise Declined("it is added to scores before a Softmax, where INT8 is too coarse")
            if is_op(node, "Exp", "Sin", "Cos"):
                raise Declined(f"it goes into a {node.op_type}, where INT8 is too coarse")
            if is_op(node, *MOVING, "Add", "Sub", "Sum", "Neg", "Cast") or _is_scaling(editor, node):
                pending += [output for output in node.output if output not in values]
                values |= dict.fromkeys(node.output)


def _attention_bias(node: NodeProto) -> str | None:
    if op := Attention.named(node.op_type):
        return dict(zip(op.inputs, node.input, strict=False)).get("bias")
    return dict(enumerate(node.input)).get(_BIAS_INPUTS.get((node.domain, node.op_type), -1))


def _is_scaling(editor: Editor, node: NodeProto) -> bool:
    return is_op(node, "Mul", "Div") and any(name in editor.constants for name in node.input)


def _is_tied(node: QuantizedNode, layer: Layer | None, table: np.ndarray) -> bool:
    """Compare the values, since an exporter often stores a tied weight twice."""
    if not layer or node.op.grid is not Int8Grid or not (node.n, node.k) == (layer.n, layer.k) == table.shape:
        return False
    parts = (part.astype(np.float32) for part in _parts(table))
    return all(map(np.array_equal, layer.read_channels(_ROWS_AT_ONCE), parts))


def _parts(table: np.ndarray) -> Iterator[np.ndarray]:
    return (table[start : start + _ROWS_AT_ONCE] for start in range(0, len(table), _ROWS_AT_ONCE))


def _by_part(work: Callable[[np.ndarray], Result], table: np.ndarray) -> list[Result]:
    """Do some work on each part of a table in fp32, on all cores."""
    return list(Workers().map(lambda part: work(part.astype(np.float32)), _parts(table), lambda part: 12 * part.size))


def _column_sizes(table: np.ndarray) -> np.ndarray:
    """Return how many times larger each column is than the usual one, and at least 1."""
    sizes = np.sum(_by_part(lambda part: np.abs(part).sum(0, np.float64), table), 0)
    if not np.isfinite(sizes).all():
        raise Declined("it holds NaN or infinity")
    return np.maximum(sizes / max(np.median(sizes), sizes.mean() / 100, _TINY), 1).astype(np.float32)


def _column_gain(table: np.ndarray, sizes: np.ndarray) -> np.ndarray | None:
    """Return a scale for each column if some are far larger than the rest.

    Their peaks count too, since the few rows that have spikes tend to be those of the commonest tokens.
    """
    peaks = np.max(_by_part(lambda part: np.abs(part).max(0), table), 0)
    usual = max(np.median(peaks), peaks.max() / 100, _TINY)
    gain = np.maximum(sizes, np.minimum(peaks / usual, _MOST_PEAK_GAIN))
    return gain if gain.max() > _EVEN_COLUMNS else None


def _rounded(table: np.ndarray, gain: np.ndarray | None) -> dict[str, np.ndarray]:
    def round_rows(part: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        part /= 1 if gain is None else gain
        scale = np.maximum(row_peaks(part) / Int8Grid.limit, _TINY)
        return Int8Grid().nearest(part / scale[:, None]).astype(np.int8), scale

    levels, scales = zip(*_by_part(round_rows, table), strict=True)
    stored = {"weight": np.concatenate(levels), "scale": np.concatenate(scales)}
    return stored if gain is None else stored | {"gain": gain}


def _own_rows(stored: Mapping[str, str], b: Builder, ids: str) -> str:
    rows = _fp32_rows(b, stored["weight"], ids)
    return b("Mul", rows, stored["gain"]) if "gain" in stored else rows


def _rows_of_head(editor: Editor, head: QuantizedNode, b: Builder, ids: str) -> str:
    """Undo the head's packing, but for its scale: undo the Hadamard rotation, apply the gain, put outliers in."""
    read, k = editor.model.weights.array, head.k
    rows = _fp32_rows(b, head.tensors["weight"].name, ids)
    if head.op.rotated:
        rows = rotation_nodes(b, rows, k, b("Shape", ids), b.constant(HADAMARD))
        next(node for node in b.nodes if is_op(node, "MatMul")).doc_string = PART_OF_A_LAYER
    rows = b("Mul", rows, read(head.tensors["column_gain"]).astype(np.float32))
    if not head.outliers:
        return rows
    columns = np.arange(k, dtype=np.int32)
    columns[read(head.tensors["outlier_index"])] = k + np.arange(head.outliers)
    kept = _fp32_rows(b, head.tensors["outlier_weight"].name, ids)
    return b("Gather", b("Concat", rows, kept, axis=-1), columns, axis=-1)


def _fp32_rows(b: Builder, stored: str, ids: str) -> str:
    return b.fp32(b("Gather", stored, ids))


def dequantize_before_lookups(editor: Editor) -> Iterator[Match]:
    """Put a DequantizeLinear between each INT8 table and its lookup, since TensorRT lets no Gather read INT8.

    TensorRT joins the two, and still dequantizes only the rows that are read. ONNX Runtime would take the whole table.
    """
    tables = {tensor.name for tensor in editor.graph.initializer if tensor.data_type == TensorProto.INT8}
    for node in editor.nodes("Gather"):
        reader = editor.flow.only_reader(node.output[0])
        if node.input[0] in tables and reader and is_op(reader, "Cast"):
            b = editor.builder(node.name or node.output[0])
            node.input[0] = b("DequantizeLinear", node.input[0], 1.0, np.int8(0))
            editor.replace(node, [*b.nodes, node])
            yield Match(node.name, "DequantizeLinear", kind="table")

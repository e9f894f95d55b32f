"""This module cuts large tables down to their first rows, for the thin form of a model."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from onnx import NodeProto, TensorProto

from mixq_onnx.graph.constants import Constants
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import attributes, initializers, is_op, opset_of
from mixq_onnx.ops.builder import MICROSOFT
from mixq_onnx.ops.lookup import Lookup

_ROWS = 256
_MOD_OPSET = 10


class ThinTables:
    """Every lookup in a constant that is as tall as a large table of the source takes its index modulo 256.

    So an INT8 table, its scales and the head that is tied to it all stay in step with the float table.
    """

    def __init__(self, source: Model, most_weights: int) -> None:
        shapes = [shape for *_, shape in _lookups(Editor(source))] if opset_of(source.proto) >= _MOD_OPSET else []
        self._heights = {shape[0] for shape in shapes if shape[0] > _ROWS and math.prod(shape) > most_weights}
        self._read: dict[str, np.ndarray] = {}

    def thin(self, editor: Editor, unwidened: Model, store: Callable[[np.ndarray], str]) -> None:
        """Edit the lookups of a model. Its tables are read from `unwidened`, where they are smaller."""
        constants = Constants(unwidened) if self._heights else None
        for node, places, table, shape in list(_lookups(editor)):
            if not constants or shape[0] not in self._heights:
                continue
            if table not in self._read:
                self._read[table] = constants[table].read()[:_ROWS].copy()
            b, rows, (table_at, index_at) = editor.builder("thin"), store(self._read[table]), places
            if table != node.input[table_at]:
                rows = b("DequantizeLinear", rows, *editor.flow.producer[node.input[table_at]].input[1:])
            index = b("Mod", b("Cast", node.input[index_at], to=TensorProto.INT64), np.array(_ROWS, np.int64))
            node.input[table_at] = rows
            node.input[index_at] = b("Cast", index, to=TensorProto.INT32) if node.domain == MICROSOFT else index
            editor.insert(node, b.nodes)


def _lookups(editor: Editor) -> Iterator[tuple[NodeProto, tuple[int, int], str, tuple[int, ...]]]:
    """Yield each lookup's node, the places of its table and index among the inputs, and the table with its shape."""
    stored = initializers(editor.graph)
    for node, places in ((each, pair) for each in editor.nodes() for pair in _places(each)):
        table, index = (node.input[place] for place in places)
        maker = editor.flow.producer.get(table)
        if maker and is_op(maker, "DequantizeLinear") and _is_scalar(editor, maker.input[1]):
            table = maker.input[0]
        if table in editor.constants and index not in editor.constants:
            shape = tuple(stored[table].dims) if table in stored else editor.constants.describe(table)[0]
            yield from [(node, places, table, shape)] if shape else ()


def _places(node: NodeProto) -> list[tuple[int, int]]:
    if is_op(node, "Gather") and not attributes(node).get("axis"):
        return [(0, 1)]
    if op := Lookup.named(node.op_type):
        pairs = [*op.pairs, ("scale", "ids")] if op.int8 else op.pairs
        return [(op.inputs.index(table), op.inputs.index(ids)) for table, ids in pairs]
    return [(2, 0)] if (node.domain, node.op_type) == (MICROSOFT, "EmbedLayerNormalization") else []


def _is_scalar(editor: Editor, name: str) -> bool:
    return name in editor.constants and not editor.constants.describe(name)[0]

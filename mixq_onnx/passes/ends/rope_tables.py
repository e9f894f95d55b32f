"""This pass gives one kernel to each of RoPE's tables, where a model computes them from its positions in every call."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from mixq_onnx.graph.shapes.vectors import TYPES
from mixq_onnx.ops.rope_table import RopeTable
from mixq_onnx.passes.arithmetic import scaled
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.ends.rule import EndRule, Place, Plan, checked_width
from mixq_onnx.passes.patterns import Pattern, either, node, value

_POSITIONS = node("Cast", value("positions"))
_STORED = value("frequencies").where(lambda view, name: name in view.editor.constants)
_FREQUENCIES = _STORED | node("Expand", _STORED, ...)
# `axis` is the one that the positions lack. In the product's other operand the frequencies lie along it.
_PRODUCT = either(
    (_POSITIONS * _STORED).labelled(axis=-1),
    node("Transpose", node("MatMul", _FREQUENCIES, _POSITIONS), perm=[0, 2, 1]).labelled(axis=-2),
).named("angles")
_ANGLES = _PRODUCT.labelled(repeats=1) | node("Concat", _PRODUCT, value("angles")).labelled(repeats=2)
_UNROUNDED = Pattern(lambda view, name, known: _ANGLES.fits(replace(view, precision=TensorProto.FLOAT), name, known))


class TakeRopeTables(EndRule):
    kind = "table of RoPE"
    pattern = scaled(either(*(node(wave, _UNROUNDED).labelled(wave=wave) for wave in ("Cos", "Sin"))))
    last_ops = ("Cos", "Sin", "Mul")

    def check(self, place: Place) -> Plan:
        (view, found), editor, shapes = place, self.editor, self.editor.shapes
        width, positions, axis = checked_width(view, place.result), found["positions"], found["axis"]
        if editor.element_type(positions) not in TYPES or editor.element_type(found["angles"]) != TensorProto.FLOAT:
            raise Declined("its angles are not integers times frequencies in fp32")
        if found["shift"].any():
            raise Declined("something is added to it")
        frequencies, count = editor.fixed_value(found["frequencies"], width), width // found["repeats"]
        if frequencies is None or frequencies.size != count or frequencies.shape[axis:][:1] != (count,):
            raise Declined("it doesn't have one constant frequency for each column")
        dims = list(shapes[positions].dims)
        if len(dims) != 3 or dims.pop(axis) != 1 or shapes[place.result].dims != (*dims, width):
            raise Declined("the graph doesn't prove that it is [batch, tokens, columns], with a row for each position")
        forms = view.forms(place.result)
        dtype = next((x for x in map(editor.element_type, forms) if x == view.precision), TensorProto.FLOAT)
        arrays = {"frequencies": np.resize(frequencies, width), "gain": np.broadcast_to(found["scale"], width)}
        inputs, nodes = {"positions": positions, **arrays}, [editor.flow.producer[name] for name in forms]
        return Plan(RopeTable(found["wave"]), dtype, inputs, {"width": width}, nodes, squeezed=axis)

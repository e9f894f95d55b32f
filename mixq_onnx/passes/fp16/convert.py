"""This module converts an fp32 model to fp16, with a Cast wherever a value meets a node that stays fp32.

ONNX Runtime's converter can't do this: it rounds a constant that an fp32 node shares with an fp16 one, and it
leaves out the casts around values of unknown type and around the bodies of an fp32 node.
"""

from collections import defaultdict

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model, cast, is_lazy
from mixq_onnx.graph.prepare import inline_all
from mixq_onnx.graph.schemas import element_types
from mixq_onnx.graph.walk import all_graphs, assign, initializers, is_op, stored_names
from mixq_onnx.passes.fp16.precision import FP16, FP32, Precision, choose_precisions

_FP16 = np.finfo(np.float16)


def to_fp16(model: Model) -> Model:
    """Return a prepared model in fp16. Every graph's inputs and outputs keep their types, so the same feeds work."""
    editor = Editor(inline_all(model))  # Each call of a function may need other types.
    types = element_types(editor.model, editor.types)
    _Conversion(editor, list(choose_precisions(editor, types)), {n for n in types if types[n] == FP32}).apply()
    return editor.settle()


class _Conversion:
    def __init__(self, editor: Editor, precisions: list[Precision], floats: set[str]) -> None:
        self._editor, self._precisions, self._top = editor, precisions, editor.graph
        self._names, self._constants = editor.names, editor.constants
        self._results = {value.name for graph in all_graphs(self._top) for value in graph.output} & floats
        self._wanted: dict[str, set[int]] = defaultdict(set, {name: {FP32} for name in self._results})
        for precision in precisions:
            for index, element_type in precision.inputs.items():
                self._wanted[precision.node.input[index]].add(element_type)
        self._forms: dict[tuple[str, int], str] = {}
        """The name of a value in a type, where that isn't the value's own name."""
        self._casts: dict[str, NodeProto] = {}
        """By the value that they read."""

    def apply(self) -> None:
        self._convert_stored()
        for precision in self._precisions:
            if not is_op(precision.node, "Constant"):
                self._convert_outputs(precision)
        for name, wanted in self._wanted.items():  # what is left are inputs, and constants that stay fp32
            if FP16 in wanted and (name, FP16) not in self._forms:
                self._add_cast(name, FP16)
        for precision in self._precisions:
            node = precision.node
            for index, element_type in precision.inputs.items():
                node.input[index] = self._forms.get((node.input[index], element_type), node.input[index])
        for graph in all_graphs(self._top):
            given = dict.fromkeys([*(value.name for value in graph.input), *stored_names(graph)])
            for place, names in [(graph, given), *((node, node.output) for node in graph.node)]:
                self._editor.insert(place, [self._casts[name] for name in names if name in self._casts])
            del graph.value_info[:]

    def _convert_stored(self) -> None:
        kept = self._defaults_to_keep()
        tensors = [tensor for name, tensor in initializers(self._top).items() if name not in kept]
        for tensor in tensors:
            if self._wanted[tensor.name] == {FP16}:
                self._narrow(tensor)
            elif FP16 in self._wanted[tensor.name]:
                self._add_copy(tensor.name)
        for node in self._editor.nodes("Constant"):
            if (name := node.output[0]) in self._constants:
                if self._wanted[name] == {FP16}:
                    assign(node.attribute, [helper.make_attribute("value", _rounded(self._constants[name].read()))])
                    self._forms[name, FP16] = name
                elif FP16 in self._wanted[name]:
                    self._add_copy(name)
        for value in self._top.input:
            if self._forms.get((value.name, FP16)) == value.name:
                value.type.tensor_type.elem_type = FP16

    def _defaults_to_keep(self) -> set[str]:
        """Return the initializers that a feed may set, and that so keep their type.

        Some exporters list every initializer as an input. Their weights and mask values are converted all the same.
        """
        listed = {value.name for value in self._top.input}
        defaults = [tensor for tensor in self._top.initializer if tensor.name in listed]
        if len(defaults) == len(self._top.initializer):
            floats = [tensor for tensor in defaults if tensor.data_type == FP32 and not is_lazy(tensor)]
            defaults = [tensor for tensor in floats if _fits(numpy_helper.to_array(tensor))]
        return {tensor.name for tensor in defaults}

    def _narrow(self, tensor: TensorProto) -> None:
        if is_lazy(tensor):
            tensor.data_type = FP16
        else:
            tensor.CopyFrom(_rounded(numpy_helper.to_array(tensor), tensor.name))
        self._forms[tensor.name, FP16] = tensor.name

    def _add_copy(self, name: str) -> None:
        """Store an fp16 copy of a constant that is also read in fp32. A weight is left to a Cast, to be stored once."""
        array = self._constants[name].read()
        if array.ndim < 2 or not _fits(array):
            self._forms[name, FP16] = self._editor.add_tensor(_rounded(array, self._names.fresh(f"{name}_fp16")))

    def _convert_outputs(self, precision: Precision) -> None:
        node = precision.node
        for index, element_type in precision.outputs.items():
            if element_type == FP32:
                continue
            name = node.output[index]
            self._forms[name, FP16] = name
            if name in self._results:  # the name stays with the fp32 form
                self._forms[name, FP16] = node.output[index] = self._names.fresh(f"{name}_fp16")
                self._casts[node.output[index]] = self._cast(node.output[index], name, FP32)
            elif FP32 in self._wanted[name]:
                self._add_cast(name, FP32)
            if is_op(node, "Cast"):
                next(attribute for attribute in node.attribute if attribute.name == "to").i = FP16
            elif is_op(node, "ConstantOfShape"):
                value = numpy_helper.to_array(node.attribute[0].t) if node.attribute else np.zeros(1, np.float32)
                assign(node.attribute, [helper.make_attribute("value", _rounded(value))])

    def _add_cast(self, name: str, element_type: int) -> None:
        self._forms[name, element_type] = self._names.fresh(f"{name}_{'fp16' if element_type == FP16 else 'fp32'}")
        self._casts[name] = self._cast(name, self._forms[name, element_type], element_type)

    def _cast(self, source: str, target: str, element_type: int) -> NodeProto:
        return self._editor.builder(target).node("Cast", source, outputs=[target], to=element_type)


def _fits(array: np.ndarray) -> bool:
    return bool(np.all(np.isinf(array) | (np.abs(array) <= _FP16.max)))


def _rounded(array: np.ndarray, name: str = "") -> TensorProto:
    """Return the array as an fp16 tensor in which finite values stay finite, and an epsilon stays above zero."""
    least = np.float32(_FP16.smallest_subnormal)
    array = np.where((array != 0) & (np.abs(array) < least), np.copysign(least, array), array)
    return numpy_helper.from_array(cast(array, np.dtype(np.float16)), name)

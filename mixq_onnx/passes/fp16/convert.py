"""This module converts an fp32 model to fp16 or bf16, with a Cast wherever a value meets a node that stays fp32.

ONNX Runtime's converter can't do this: it rounds a constant that an fp32 node shares with an fp16 one, and it
leaves out the casts around values of unknown type and around the bodies of an fp32 node.
"""

from collections import defaultdict

import ml_dtypes
import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model, cast, dtype_of, is_lazy
from mixq_onnx.graph.prepare import inline_all
from mixq_onnx.graph.schemas import element_types
from mixq_onnx.graph.walk import all_graphs, assign, initializers, is_op, stored_names
from mixq_onnx.passes.fp16.masks import additive_mask_inputs
from mixq_onnx.passes.fp16.precision import BF16, FP16, FP32, Precision, choose_precisions
from mixq_onnx.passes.fp16.ranges import ROOMY_MASK, Ranges, masks_needing_room

_LABELS: dict[int, str] = {FP16: "fp16", BF16: "bf16", FP32: "fp32"}


def to_16_bits(model: Model, narrow: int, seen: Ranges) -> Model:
    """Return a prepared model in the element type `narrow`, given the ranges that its values were seen to have.

    Every graph's inputs and outputs keep their types, so the same feeds work.
    """
    editor = Editor(inline_all(model))  # Each call of a function may need other types.
    types = element_types(editor.model, editor.types)
    precisions = list(choose_precisions(editor, types, narrow, seen))
    roomy = masks_needing_room(editor, types, seen) if narrow == FP16 else set()
    _Conversion(editor, precisions, {name for name in types if types[name] == FP32}, narrow, roomy).apply()
    return editor.settle()


class _Conversion:
    def __init__(self, editor: Editor, precisions: list[Precision], floats: set[str], to: int, roomy: set[str]) -> None:
        """`roomy` has the masks that stop short of the lowest number."""
        self._roomy = roomy
        self._to, self._limits = to, ml_dtypes.finfo(dtype_of(to))
        self._mask_inputs = additive_mask_inputs(editor)
        self._editor, self._precisions, self._top = editor, precisions, editor.graph
        self._names, self._constants = editor.names, editor.constants
        self._results = {value.name for graph in all_graphs(self._top) for value in graph.output} & floats
        self._wanted: dict[str, set[int]] = defaultdict(set, {name: {FP32} for name in self._results})
        for precision in precisions:
            for index, element_type in precision.inputs.items():
                self._wanted[precision.node.input[index]].add(element_type)
        self._forms: dict[tuple[str, int], str] = {}
        """The name of a value in a type, where that isn't the value's own name."""
        self._casts: dict[str, list[NodeProto]] = {}
        """By the value that they read."""

    def apply(self) -> None:
        self._convert_stored()
        for precision in self._precisions:
            if not is_op(precision.node, "Constant"):
                self._convert_outputs(precision)
        for name, wanted in self._wanted.items():  # what is left are inputs, and constants that stay fp32
            if self._to in wanted and (name, self._to) not in self._forms:
                self._add_cast(name, self._to)
        for precision in self._precisions:
            node = precision.node
            for index, element_type in precision.inputs.items():
                node.input[index] = self._forms.get((node.input[index], element_type), node.input[index])
        for graph in all_graphs(self._top):
            given = dict.fromkeys([*(value.name for value in graph.input), *stored_names(graph)])
            for place, names in [(graph, given), *((node, node.output) for node in graph.node)]:
                self._editor.insert(place, [node for name in names for node in self._casts.get(name, ())])
            del graph.value_info[:]

    def _convert_stored(self) -> None:
        kept = self._defaults_to_keep()
        tensors = [tensor for name, tensor in initializers(self._top).items() if name not in kept]
        for tensor in tensors:
            if self._wanted[tensor.name] == {self._to} and tensor.name not in self._roomy:
                self._narrow(tensor)
            elif self._to in self._wanted[tensor.name]:
                self._add_copy(tensor.name)
        for node in self._editor.nodes("Constant"):
            if (name := node.output[0]) in self._constants:
                if self._wanted[name] == {self._to} and name not in self._roomy:
                    assign(
                        node.attribute, [helper.make_attribute("value", self._rounded(self._constants[name].read()))]
                    )
                    self._forms[name, self._to] = name
                elif self._to in self._wanted[name]:
                    self._add_copy(name)
        for value in self._top.input:
            if self._forms.get((value.name, self._to)) == value.name:
                value.type.tensor_type.elem_type = self._to

    def _defaults_to_keep(self) -> set[str]:
        """Return the initializers that a feed may set, and that so keep their type.

        Some exporters list every initializer as an input. Their weights and mask values are converted all the same.
        """
        listed = {value.name for value in self._top.input}
        defaults = [tensor for tensor in self._top.initializer if tensor.name in listed]
        if len(defaults) == len(self._top.initializer):
            floats = [tensor for tensor in defaults if tensor.data_type == FP32 and not is_lazy(tensor)]
            defaults = [tensor for tensor in floats if self._fits(numpy_helper.to_array(tensor))]
        return {tensor.name for tensor in defaults}

    def _narrow(self, tensor: TensorProto) -> None:
        if is_lazy(tensor):
            tensor.data_type = self._to
        else:
            tensor.CopyFrom(self._rounded(numpy_helper.to_array(tensor), tensor.name))
        self._forms[tensor.name, self._to] = tensor.name

    def _add_copy(self, name: str) -> None:
        """Store a 16-bit copy of a constant that is also read in fp32. A weight gets a Cast, to be stored once."""
        array = self._constants[name].read()
        if array.ndim < 2 or not self._fits(array) or name in self._roomy:
            copy = self._rounded(self._with_room(name, array), self._fresh(name, self._to))
            self._forms[name, self._to] = self._editor.add_tensor(copy)

    def _convert_outputs(self, precision: Precision) -> None:
        node = precision.node
        for index, element_type in precision.outputs.items():
            if element_type == FP32:
                continue
            name = node.output[index]
            self._forms[name, self._to] = name
            if name in self._results:  # the name stays with the fp32 form
                self._forms[name, self._to] = node.output[index] = self._fresh(name, self._to)
                self._casts[node.output[index]] = self._cast(node.output[index], name, FP32)
            elif FP32 in self._wanted[name]:
                self._add_cast(name, FP32)
            if is_op(node, "Cast"):
                next(attribute for attribute in node.attribute if attribute.name == "to").i = self._to
            elif is_op(node, "ConstantOfShape"):
                value = numpy_helper.to_array(node.attribute[0].t) if node.attribute else np.zeros(1, np.float32)
                assign(node.attribute, [helper.make_attribute("value", self._rounded(self._with_room(name, value)))])

    def _add_cast(self, name: str, element_type: int) -> None:
        self._forms[name, element_type] = self._fresh(name, element_type)
        self._casts[name] = self._cast(name, self._forms[name, element_type], element_type)

    def _fresh(self, name: str, element_type: int) -> str:
        return self._names.fresh(f"{name}_{_LABELS[element_type]}")

    def _cast(self, source: str, target: str, element_type: int) -> list[NodeProto]:
        b = self._editor.builder(target)
        if source in self._mask_inputs:  # The lowest float would become -inf, and a row of nothing else NaN.
            lowest = -ROOMY_MASK if source in self._roomy else float(self._limits.min)
            is_infinite = b("Less", source, np.finfo(np.float32).min)
            source = b("Where", is_infinite, source, b("Max", source, lowest))
        b("Cast", source, outputs=[target], to=element_type)
        return b.nodes

    def _with_room(self, name: str, array: np.ndarray) -> np.ndarray:
        return np.where(np.isinf(array), array, array.clip(-ROOMY_MASK, ROOMY_MASK)) if name in self._roomy else array

    def _fits(self, array: np.ndarray) -> bool:
        return bool(np.all(np.isinf(array) | (np.abs(array) <= float(self._limits.max))))

    def _rounded(self, array: np.ndarray, name: str = "") -> TensorProto:
        """Return the array as a 16-bit tensor in which finite values stay finite, and an epsilon stays above zero."""
        least = np.float32(self._limits.smallest_subnormal)
        array = np.where((array != 0) & (np.abs(array) < least), np.copysign(least, array), array)
        return numpy_helper.from_array(cast(array, dtype_of(self._to)), name)

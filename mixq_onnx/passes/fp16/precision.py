"""This module chooses the float type in which each node of an fp32 model reads and writes once it is converted."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from onnx import ModelProto, NodeProto, TensorProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.schemas import signature
from mixq_onnx.graph.walk import all_nodes, is_op, subgraphs
from mixq_onnx.passes.fp16.bf16_ops import has_bf16_kernel
from mixq_onnx.passes.fp16.growth import growing_values, inner_sums
from mixq_onnx.passes.fp16.positions import position_nodes
from mixq_onnx.passes.fp16.ranges import Ranges, values_out_of_range

FP16, BF16, FP32 = TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT

_NORM_TAIL = ("ReduceMean", "ReduceSum", "Add", "Sqrt", "Reciprocal", "Pow", "Div", "Mul", "Max", "Clip", "Cast")
# Their schemas allow 16 bits, but that would round their scales, coordinates or running sums, or change their bits.
_ALWAYS_FP32 = (
    *("QuantizeLinear", "DequantizeLinear", "QLinearMatMul", "OneHot", "RoiAlign", "Upsample", "CumSum", "BitCast"),
)


@dataclass(frozen=True)
class Precision:
    """A precision gives the new type of each fp32 input and output of a node, by position."""

    node: NodeProto
    inputs: Mapping[int, int]
    outputs: Mapping[int, int]


def choose_precisions(editor: Editor, types: Mapping[str, int], narrow: int, seen: Ranges) -> Iterator[Precision]:
    """Yield the precision of every node of a prepared model, whose values have these element types and ranges."""
    precise, flow = position_nodes(editor, types, narrow), editor.flow
    wide = growing_values(editor, types, precise)
    if narrow == FP16:  # bf16 has the range of fp32
        wide |= values_out_of_range(editor, types, seen)
    precise |= inner_sums(editor, types) | _nodes_beside(editor, {name for name in wide if types.get(name) == FP32})
    rms_norms = []
    for node in editor.nodes():
        squares = is_op(node, "Pow") or (is_op(node, "Mul") and len(set(node.input)) == 1)
        if squares and any(is_op(reader, "ReduceMean", "ReduceSum") for reader in flow.readers[node.output[0]]):
            norm, centring = _norm(editor, node), editor.made_by(node.input[0], node, "Sub")
            # ONNX Runtime makes one node of a LayerNorm, and then refuses an fp32 input beside a 16-bit scale.
            precise |= norm | (_scale_and_shift(editor, norm) if centring and node.input[0] in precise else set())
            rms_norms += [] if centring else [(node.input[0], norm)]
        elif not is_op(node, "If", "Loop", "Scan"):  # BeamSearch and its kin have no fp16 kernel on the CPU
            precise.update(name for body in subgraphs(node) for inner in all_nodes(body) for name in inner.output)
    # It also makes one node of an RMSNorm, and has no kernel for an fp32 input beside a bf16 scale.
    for x, norm in rms_norms if narrow == BF16 else ():
        if _is_read_in_fp32(editor, x, precise - norm):
            precise |= _scale_and_shift(editor, norm)
    precise.discard("")
    for node in editor.nodes():
        inputs, outputs = (
            {index: FP32 for index, name in enumerate(side) if types.get(name) == FP32}
            for side in (node.input, node.output)
        )
        unchanged = Precision(node, inputs, outputs)
        if is_op(node, "Shape", "Size"):
            yield Precision(node, {}, {})  # it reads whichever type is at hand
        elif node.op_type in _ALWAYS_FP32 or node.domain == "ai.onnx.ml" or not precise.isdisjoint(node.output):
            yield unchanged
        else:
            yield _narrowed(unchanged, editor.model.proto, types, narrow) or unchanged


def _nodes_beside(editor: Editor, wide: set[str]) -> set[str]:
    """Return the outputs of the nodes that make or read these values. A layer's product and its bias go together."""
    found = {
        name for node in editor.nodes() if not wide.isdisjoint([*node.input, *node.output]) for name in node.output
    }
    for node in editor.nodes("MatMul", "Gemm"):
        add = editor.flow.only_reader(node.output[0])
        if add and is_op(add, "Add") and any(name in editor.constants for name in add.input):
            layer = {node.output[0], add.output[0]}
            found |= layer if layer & found else set()
    return found


def _narrowed(old: Precision, model: ModelProto, types: Mapping[str, int], to: int) -> Precision | None:
    """Return the node with 16 bits wherever its operator allows that, or None if that can't be known to work."""
    node = old.node
    if to == BF16 and not has_bf16_kernel(node):
        return None
    found = signature(node, model)
    if found is None or any(name not in types for name in (*node.input, *node.output) if name):
        return None
    narrow = {found.inputs[index].variable for index in old.inputs if to in found.inputs[index].allowed}
    if is_op(node, "Cast", "ConstantOfShape") and to in found.outputs[0].allowed:  # an attribute sets their type
        narrow.add(found.outputs[0].variable)
    if old.inputs and found.inputs[min(old.inputs)].variable not in narrow:
        return None
    if any(found.outputs[i].variable not in narrow and to in found.outputs[i].allowed for i in old.outputs):
        return None  # the signature doesn't tell whether this output follows the inputs
    inputs = {index: to if found.inputs[index].variable in narrow else FP32 for index in old.inputs}
    outputs = {index: to if found.outputs[index].variable in narrow else FP32 for index in old.outputs}
    return Precision(node, inputs, outputs)


def _is_read_in_fp32(editor: Editor, value: str, precise: set[str]) -> bool:
    """Return whether a value is fp32, or one of the `precise` nodes needs an fp32 copy of it."""
    is_input = any(given.name == value for given in editor.model.inputs)
    return is_input or value in precise or any(node.output[0] in precise for node in editor.flow.readers[value])


def _scale_and_shift(editor: Editor, norm: set[str]) -> set[str]:
    """Return the outputs of the Mul and the Add by constants that follow a norm."""
    found = set(norm)
    for op_type in ("Mul", "Add"):
        readers = [node for name in found for node in editor.flow.readers[name] if is_op(node, op_type)]
        found.update(node.output[0] for node in readers if any(name in editor.constants for name in node.input))
    return found


def _norm(editor: Editor, square: NodeProto) -> set[str]:
    """Return the values of a spelled-out norm, from the square, which overflows at 256, to the division by its root."""
    found, pending = {square.output[0]}, [square.output[0]]
    for name in pending:
        for node in editor.flow.readers[name]:
            if is_op(node, *_NORM_TAIL) and node.output[0] not in found:
                found.add(node.output[0])
                if all(other in found or other in editor.constants for other in node.input if other):
                    pending.append(node.output[0])
    return found

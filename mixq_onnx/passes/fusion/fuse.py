"""Running the passes."""

from onnx import helper

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.functions import define_ops
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.opset import raise_opset
from mixq_onnx.graph.shapes.prover import Shapes
from mixq_onnx.graph.types import rank, value_types
from mixq_onnx.graph.walk import all_graphs, assign, is_op, opset_of
from mixq_onnx.passes.fusion.activations import fuse_activations
from mixq_onnx.passes.fusion.casts import bypass_casts
from mixq_onnx.passes.fusion.counts import Fusions
from mixq_onnx.passes.fusion.merge import merge_layers
from mixq_onnx.passes.fusion.norms import fuse_norms
from mixq_onnx.passes.fusion.reshapes import drop_reshapes
from mixq_onnx.passes.fusion.residuals import fuse_residuals
from mixq_onnx.support.errors import MixQError

_OPSET = 13
_PASSES = (bypass_casts, drop_reshapes, merge_layers, fuse_norms, fuse_activations, fuse_residuals)


def fuse(model: Model) -> tuple[Model, tuple[str, ...]]:
    """A prepared, quantized model fused, and notes for the summary. No large weight is read.

    If nothing fuses, the model is returned as it is, in its own opset.
    """
    try:
        converted = with_opset(model)
    except MixQError:
        return model, (f"Nothing is fused: that needs opset {_OPSET}, to which ONNX can't convert this model.",)
    editor = Editor(converted)
    for run in _PASSES:
        run(editor)
        editor.settle()
    if Fusions.of(editor.model) == Fusions.of(model):
        return model, ()
    return editor.finish(), ()


def with_opset(model: Model) -> Model:
    """ONNX's converter wraps each Softmax in Reshapes unless it knows the rank, so it is told."""
    if opset_of(model.proto) >= _OPSET:
        return model
    types = value_types(model)
    shapes, model = Shapes(model, types), model.copy()
    for graph in all_graphs(model.proto.graph):
        made = {name for node in graph.node for name in node.output} - {value.name for value in graph.output}
        scores = [node.input[0] for node in graph.node if is_op(node, "Softmax") and node.input[0] in made]
        ranked = {
            name: helper.make_tensor_value_info(name, types[name].tensor_type.elem_type, [None] * axes)
            for name in scores
            if name in types and rank(types[name]) is None and (axes := shapes.rank(name))
        }
        assign(graph.value_info, [*(value for value in graph.value_info if value.name not in ranked), *ranked.values()])
    model = raise_opset(model, _OPSET)
    define_ops(model.proto)
    return model

"""Running the passes, and counting what they did."""

from dataclasses import dataclass

from onnx import helper

from mixq_onnx.errors import MixQError
from mixq_onnx.fusion.activations import fuse_activations
from mixq_onnx.fusion.casts import bypass_casts
from mixq_onnx.fusion.editor import Editor
from mixq_onnx.fusion.merge import merge_layers
from mixq_onnx.fusion.norms import fuse_norms
from mixq_onnx.fusion.parts import parts_of
from mixq_onnx.fusion.reshapes import drop_reshapes
from mixq_onnx.fusion.residuals import fuse_residuals
from mixq_onnx.fusion.shapes import Shapes
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.opset import raise_opset
from mixq_onnx.graph.quantized import quantized_nodes
from mixq_onnx.graph.rewrite import define_ops
from mixq_onnx.graph.types import rank, value_types
from mixq_onnx.graph.walk import all_graphs, assign, is_op, opset_of
from mixq_onnx.ops.fused import fusion_of
from mixq_onnx.ops.prologues import PLAIN

_OPSET = 13
_PASSES = (bypass_casts, drop_reshapes, merge_layers, fuse_norms, fuse_activations, fuse_residuals)


@dataclass(frozen=True)
class Fusions:
    """What the MixQ nodes of a model hold."""

    layers: int
    nodes: int
    norms: int
    activations: int
    additions: int

    @classmethod
    def of(cls, model: Model) -> "Fusions":
        nodes = quantized_nodes(model)
        fusions = [fusion_of(node.op) for node in nodes]
        norms = sum("gamma" in fusion.prologue.stored for fusion in fusions)
        return cls(
            layers=sum(len(parts_of(node)) for node in nodes),
            nodes=len(nodes),
            norms=norms,
            activations=sum(fusion.prologue != PLAIN for fusion in fusions) - norms,
            additions=sum(fusion.addend + fusion.residual for fusion in fusions),
        )

    def __bool__(self) -> bool:
        return any((self.layers > self.nodes, self.norms, self.activations, self.additions))

    def __str__(self) -> str:
        taken = {"layer": self.layers, "norm": self.norms, "activation": self.activations, "Add": self.additions}
        return f"{', '.join(_counted(*item) for item in taken.items() if item[1])} into {_counted('node', self.nodes)}"


def _counted(noun: str, number: int) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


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
    define_ops(editor.model.proto)
    return editor.model, ()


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

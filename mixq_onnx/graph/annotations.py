"""This module fixes the annotations that ONNX Runtime overlooks but ONNX's checker refuses."""

from onnx import shape_inference

from mixq_onnx.graph.model import Model, hollow
from mixq_onnx.graph.types import rank, value_types
from mixq_onnx.graph.walk import all_graphs


def fix_annotations(model: Model) -> Model:
    """Return a prepared model with named graphs, outputs of known rank, and no inner shapes left stale by an edit."""
    model = model.copy()
    top, stale = model.proto.graph, not _shapes_agree(model)
    for graph in all_graphs(top):
        graph.name = graph.name or "graph"
        if stale:
            del graph.value_info[:]
    if unranked := [value for value in top.output if value.type.HasField("tensor_type") and rank(value.type) is None]:
        types = value_types(model)
        for value in unranked:
            if (axes := rank(types[value.name])) is not None:
                value.type.tensor_type.shape.SetInParent()
                for _ in range(axes):
                    value.type.tensor_type.shape.dim.add()
    return model


def _shapes_agree(model: Model) -> bool:
    try:
        shape_inference.infer_shapes(hollow(model.proto), strict_mode=True)
    except shape_inference.InferenceError:
        return False
    return True

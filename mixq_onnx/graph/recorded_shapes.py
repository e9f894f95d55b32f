"""This module takes out the recorded shapes that a graph's own nodes contradict, before any proof can rest on them.

Exporters and editing tools leave such records, and ONNX Runtime runs the model regardless. A record that nothing
contradicts stays, since it may be all that is known of what a custom op gives.
"""

from collections import defaultdict
from collections.abc import Iterator

from onnx import ValueInfoProto

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.shapes.prover import ANONYMOUS, Shapes
from mixq_onnx.graph.shapes.sizes import Dim
from mixq_onnx.graph.types import declared_dims, rank, value_types
from mixq_onnx.graph.walk import all_graphs, drop


def drop_wrong_shapes(model: Model) -> Model:
    """Return a prepared model without the records that are wrong, or the model itself if none is."""
    bare = model.copy()
    for value in _records(bare):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    shapes = Shapes(bare, value_types(bare))
    given = {dim for value in model.inputs for dim in shapes[value.name].dims}
    named = {name: dim for value in model.inputs for name, dim in _axes(value, shapes) if name not in ANONYMOUS}

    def is_certain(dim: Dim) -> bool:
        return isinstance(dim, int) or dim in given

    # A name that stands for two different sizes would prove them equal.
    meanings: dict[str, set[Dim]] = defaultdict(set)
    for value in _records(model):
        for recorded, derived in _axes(value, shapes):
            if isinstance(recorded, str) and recorded not in ANONYMOUS and is_certain(derived):
                meanings[recorded].add(derived)

    def is_wrong(recorded: Dim, derived: Dim) -> bool:
        if isinstance(recorded, int) or recorded in named:
            return is_certain(derived) and derived != named.get(recorded, recorded)
        return len(meanings[recorded]) > 1

    fixed = model.copy()
    for graph in all_graphs(fixed.proto.graph):
        wrong = {v.name for v in graph.value_info if _has_wrong_rank(v, shapes)}
        wrong |= {v.name for v in graph.value_info if any(is_wrong(*axis) for axis in _axes(v, shapes))}
        if wrong:
            drop(graph.value_info, wrong)
        for value in graph.output:  # The names of its axes are part of the interface, and stay.
            if _has_wrong_rank(value, shapes):
                value.type.tensor_type.ClearField("shape")
            for dim, (recorded, derived) in zip(value.type.tensor_type.shape.dim, _axes(value, shapes), strict=False):
                if isinstance(recorded, int) and is_wrong(recorded, derived):
                    dim.Clear()
    return model if fixed.proto == model.proto else fixed


def _records(model: Model) -> Iterator[ValueInfoProto]:
    return (value for graph in all_graphs(model.proto.graph) for value in (*graph.value_info, *graph.output))


def _has_wrong_rank(value: ValueInfoProto, shapes: Shapes) -> bool:
    ranks = rank(value.type), shapes.rank(value.name)
    return None not in ranks and ranks[0] != ranks[1]


def _axes(value: ValueInfoProto, shapes: Shapes) -> list[tuple[Dim, Dim]]:
    """Pair each recorded size with the one that follows from the nodes, if the two have the same rank."""
    if rank(value.type) is None or rank(value.type) != shapes.rank(value.name):
        return []
    return list(zip(declared_dims(value.type), shapes[value.name].dims, strict=True))

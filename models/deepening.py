"""This module makes a deep decoder of a shallow one for GenAI, so that a benchmark exports only two layers.

The copies of a layer name the same bytes of the data file, but each gets its own memory on the GPU.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import GraphProto, NodeProto

from mixq_onnx.data.companions import GENAI_CONFIG
from mixq_onnx.data.roles import Role, role_of
from mixq_onnx.execution.cuda import MODEL_NAME
from mixq_onnx.graph.walk import assign
from mixq_onnx.passes.normalize.grouped_query import has_grouped_query
from mixq_onnx.support.files import write_json


def deepen(folder: Path, layers: int) -> None:
    """Repeat the nodes that lead from a folder's first attention through its second, until it has so many layers."""
    model = onnx.load(folder / MODEL_NAME, load_external_data=False)
    config = json.loads((folder / GENAI_CONFIG).read_bytes())
    onnx.save(model, folder / MODEL_NAME, save_as_external_data=True, location="shallow.data")  # if it had none
    _repeat(model.graph, layers)
    (folder / MODEL_NAME).write_bytes(model.SerializeToString())
    decoder = config["model"]["decoder"]
    decoder["num_hidden_layers"] = layers
    for group in decoder.get("state_groups", ()):
        group["layer_ids"] = list(range(layers))
    write_json(folder / GENAI_CONFIG, config)


def _repeat(graph: GraphProto, layers: int) -> None:
    first, second = (number + 1 for number, node in enumerate(graph.node) if has_grouped_query(node))
    start, layer, end = graph.node[:first], graph.node[first:second], graph.node[second:]
    carried = dict(zip(_carried(start, layer), _carried(layer, end), strict=True))
    shared = {name for node in (*start, *end) for name in node.input}
    weights = [tensor for tensor in graph.initializer if tensor.name not in shared]
    caches = [(side, value) for side in (graph.input, graph.output) for value in side if _is_cache(value.name, layer)]
    nodes, latest = [*start, *layer], {name: name for name in carried.values()}
    for number in range(2, layers):
        own = [*(name for node in layer for name in node.output if name), *(tensor.name for tensor in weights)]
        names = {name: f"{name}/{number}" for name in own} | {old: latest[new] for old, new in carried.items()}
        for side, value in caches:
            side.append(value)
            names[value.name] = side[-1].name = re.sub(r"\d+", str(number), value.name, count=1)
        for tensor in weights:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = names[tensor.name]
        nodes += [_renamed(node, names, f"{node.name}/{number}") for node in layer]
        latest = {name: names[name] for name in latest}
    assign(graph.node, [*nodes, *(_renamed(node, latest, node.name) for node in end)])


def _carried(before: Sequence[NodeProto], after: Sequence[NodeProto]) -> tuple[str, str]:
    """Return the two values that go from one layer to the next: attention's result, and the residual stream."""
    result, made = before[-1].output[0], {name for node in before if node.input for name in node.output if name}
    read = (name for node in after if not has_grouped_query(node) for name in node.input)
    (residual,) = made.intersection(read) - {result}
    return result, residual


def _is_cache(name: str, layer: Sequence[NodeProto]) -> bool:
    return name in layer[-1].output or (role_of(name) is Role.CACHE and name in layer[-1].input)


def _renamed(node: NodeProto, names: dict[str, str], name: str) -> NodeProto:
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.name = name
    copy.input[:], copy.output[:] = ([names.get(each, each) for each in side] for side in (node.input, node.output))
    return copy

"""Reading values from inside a model."""

from collections.abc import Iterable, Sequence

import numpy as np
from onnx import NodeProto, helper

from mixq_onnx.data import Feed
from mixq_onnx.data.inputs import Input
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.surgery import pruned
from mixq_onnx.graph.walk import Names, assign
from mixq_onnx.session import open_session


class Tap:
    """A session that gives the named values of a prepared model's top graph."""

    def __init__(self, model: Model, names: Iterable[str]) -> None:
        model = model.copy()
        self._names = list(dict.fromkeys(names))
        assign(model.proto.graph.output, map(helper.make_empty_tensor_value_info, self._names))
        self._session = open_session(pruned(model))
        declared = {value.name: Input.of(value).dtype for value in model.inputs}
        # The session of a bf16 model takes fp32.
        self._types = {name: np.float32 if dtype.name == "bfloat16" else dtype for name, dtype in declared.items()}

    def run(self, feed: Feed) -> dict[str, np.ndarray]:
        typed = {name: np.asarray(feed[name], dtype) for name, dtype in self._types.items()}
        return dict(zip(self._names, self._session.run(self._names, typed), strict=True))


def apart(model: Model, nodes: Sequence[NodeProto], dtypes: Sequence[np.dtype]) -> tuple[Model, list[str]]:
    """A model of these nodes alone, each with a first input of its own, and the names of those inputs."""
    model = model.copy()
    graph = model.proto.graph
    names = Names.of(graph)
    assign(graph.node, nodes)
    del graph.input[:], graph.value_info[:]
    for node, dtype in zip(graph.node, dtypes, strict=True):
        node.input[0] = names.fresh("x")
        graph.input.append(helper.make_tensor_value_info(node.input[0], helper.np_dtype_to_tensor_dtype(dtype), None))
    return model, [value.name for value in graph.input]

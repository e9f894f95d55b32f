"""This module checks the standard ops that take a MixQ layer's place, which a thin model can't show."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper

from mixq_onnx.execution.cpu import open_session, runtime_errors
from mixq_onnx.graph.functions import define_ops
from mixq_onnx.graph.model import Model, dtype_of
from mixq_onnx.graph.quantized import QuantizedNode, quantized_nodes
from mixq_onnx.graph.walk import attributes
from mixq_onnx.graph.widen import widened
from mixq_onnx.passes.linear.merged_layers import sliced
from mixq_onnx.support.errors import MixQError

_CHANNELS, _TOKENS = 64, 8
_TOLERANCE = 0.03  # of the output's norm. Both round to the same codes, but bf16 has only 8 bits.


def find_lowering_fault(model: Model, lower: Callable[[Model], Model]) -> str | None:
    """Say how a lowered layer differs from its node. The first channels of one layer of each kind and width are run."""
    kinds: dict[object, QuantizedNode] = {}
    for layer in quantized_nodes(model):
        kind = layer.op, attributes(layer.node)["dtype"], layer.k, layer.outliers > 0, *layer.options.values()
        kinds.setdefault(kind, layer)
    for layer in kinds.values():
        alone, dtype = _alone(layer), dtype_of(attributes(layer.node)["dtype"])
        feed = widened({"x": np.random.default_rng(0).standard_normal((_TOKENS, layer.k)).astype(dtype)})
        try:
            with runtime_errors("it fails"):
                wanted, got = (open_session(m).run(None, feed)[0].astype(np.float64) for m in (alone, lower(alone)))
        except MixQError as error:
            return f"layer '{layer.key}' can't be run: {error}"
        finite = np.isfinite(wanted)
        size, difference = np.linalg.norm(wanted[finite]), np.linalg.norm(got[finite] - wanted[finite])
        if not difference <= _TOLERANCE * size:
            return f"layer '{layer.key}' is off by {difference / (size or 1):.2g}"
    return None


def _alone(layer: QuantizedNode) -> Model:
    """Return a model of a plain layer's first output channels, from x to y."""
    source, dtype, n = layer.model, attributes(layer.node)["dtype"], min(layer.n, _CHANNELS)
    tensors = [
        sliced(source.weights, role, tensor, 0, n if role in layer.op.per_channel else tensor.dims[0])
        for role, tensor in layer.tensors.items()
    ]
    node = NodeProto(op_type=layer.node.op_type, domain=layer.node.domain, attribute=layer.node.attribute)
    node.input[:], node.output[:] = ["x", *layer.tensors], ["y"]
    x, y = (helper.make_tensor_value_info(name, dtype, [_TOKENS, width]) for name, width in (("x", layer.k), ("y", n)))
    graph = GraphProto(name="layer", node=[node], input=[x], output=[y], initializer=tensors)
    proto = ModelProto(ir_version=source.proto.ir_version, opset_import=source.proto.opset_import, graph=graph)
    define_ops(proto)
    return replace(source, proto=proto, files=(), withheld=())

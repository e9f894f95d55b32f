"""Random packed layers, and the one-node model of each."""

import numpy as np
from onnx import helper, numpy_helper

from mixq_onnx.ops import DOMAIN


def node_model(op, packed, shape=("batch", "rows"), opset=None):
    opset = opset or max(op.min_opset, 13)
    kind, stored = helper.np_dtype_to_tensor_dtype(packed.dtype), packed.arrays
    graph = helper.make_graph(
        [helper.make_node(op.name, ["x", *stored], ["y"], "fc", domain=DOMAIN, **op.attributes(packed))],
        "layer",
        [helper.make_tensor_value_info("x", kind, [*shape, len(stored["column_gain"])])],
        [helper.make_tensor_value_info("y", kind, [*shape, len(stored["scale"])])],
        [numpy_helper.from_array(array, name) for name, array in stored.items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=opsets, functions=[op.function(opset)], ir_version=10)


def relative_error(actual, expected):
    return np.linalg.norm(actual.astype(np.float64) - expected) / max(np.linalg.norm(expected), 1e-300)

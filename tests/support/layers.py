"""Random packed layers, and the one-node model of each."""

import numpy as np
from onnx import helper, numpy_helper
from support.graphs import info

from mixq_onnx.ops import DOMAIN, Linear
from mixq_onnx.plugins.launch.layer import LayerSpec


def node_model(op, packed, shape=("batch", "rows"), opset=None):
    opset = opset or max(op.min_opset, 13)
    kind, stored = helper.np_dtype_to_tensor_dtype(packed.dtype), packed.arrays
    widths = LayerSpec.of(op, packed).widths()
    values = {name: helper.make_tensor_value_info(name, kind, [*shape, width]) for name, width in widths.items()}
    for each in op.fusion.vectors:
        values[each.name] = helper.make_tensor_value_info(each.name, kind, ["sequences", packed.options[each.width]])
    for name in {"cos", "sin", "head_gamma"}.intersection(op.inputs):
        values[name] = info(name, [None] * len(op.tensors[name].shape), packed.dtype)
    graph = helper.make_graph(
        [
            helper.make_node(
                op.name, op.inputs, op.outputs, "fc", domain=DOMAIN, **op.attributes(packed.options, packed.dtype)
            )
        ],
        "layer",
        [values[name] for name in op.inputs if name in values],
        [values[name] for name in op.outputs],
        [numpy_helper.from_array(array, name) for name, array in stored.items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=opsets, functions=[op.function(opset)], ir_version=10)


def relative_error(actual, expected):
    return np.linalg.norm(actual.astype(np.float64) - expected) / max(np.linalg.norm(expected), 1e-300)


DYNAMIC_OPS = [op for op in Linear.variants() if op.dynamic]
PLAIN_OPS = [op for op in Linear.variants() if op.is_plain]


def op_model(op, feed, dtype, opset, **options):
    """Return a model of one node, which takes inputs like these in any size."""
    node = helper.make_node(op.name, op.inputs, op.outputs, domain=DOMAIN, **op.attributes(options, dtype))
    types = op.output_types(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    inputs = [info(name, [None] * array.ndim, array.dtype) for name, array in feed.items()]
    outputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(DOMAIN, 1)]
    graph = helper.make_graph([node], "op", inputs, outputs)
    return helper.make_model(graph, functions=[op.function(opset)], opset_imports=opsets, ir_version=10)

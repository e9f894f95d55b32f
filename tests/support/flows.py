"""Models in which a MixQ node lies inside If or Loop."""

import numpy as np
from onnx import helper, numpy_helper
from support.graphs import info
from support.layers import node_model


def in_control_flow(case):
    """Return a model that applies a square layer to x: `count` times in a Loop, and once more in an If if `again`."""
    model = node_model(case.op, case.packed)
    (layer,), shape = model.graph.node, ["batch", "rows", case.weight.shape[0]]

    def applied(x, y):
        node = helper.make_node(layer.op_type, [x, *layer.input[1:]], [y], y, domain=layer.domain)
        node.attribute.extend(layer.attribute)
        return node

    def value(name):
        return info(name, shape, case.packed.dtype)

    going_on = helper.make_node("Identity", ["go"], ["go_on"])
    steps = (
        [info("step", [], np.int64), info("go", [], bool), value("before")],
        [info("go_on", [], bool), value("after")],
    )
    body = helper.make_graph([applied("before", "after"), going_on], "body", *steps)
    then = helper.make_graph([applied("looped", "more")], "then", [], [value("more")])
    otherwise = helper.make_graph([helper.make_node("Identity", ["looped"], ["same"])], "else", [], [value("same")])
    nodes = [
        helper.make_node("Loop", ["count", "always", "x"], ["looped"], body=body),
        helper.make_node("If", ["again"], ["y"], then_branch=then, else_branch=otherwise),
    ]
    inputs = [value("x"), info("count", [], np.int64), info("again", [], bool)]
    stored = [*model.graph.initializer, numpy_helper.from_array(np.array(True), "always")]
    model.graph.CopyFrom(helper.make_graph(nodes, "flows", inputs, [value("y")], stored))
    return model

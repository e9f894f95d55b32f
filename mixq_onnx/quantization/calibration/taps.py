"""This module brings each layer's input out of a graph as rows [M,K], also from inside If, Loop and Scan.

A layer that a sample doesn't reach gives no rows, and one in a loop gives the rows of every iteration.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from mixq_onnx.graph.builder import Builder
from mixq_onnx.graph.walk import Names, all_nodes, assign, attributes, is_op, subgraphs
from mixq_onnx.passes.linear.layer import Layer, Permutation


@dataclass(frozen=True)
class Tap:
    """A tap is what a layer reads. Layers that read the same, such as Q, K and V, have equal taps."""

    input: str
    perm: Permutation
    k: int

    @classmethod
    def of(cls, layer: Layer) -> "Tap":
        return cls(layer.input, layer.input_perm, layer.k)


def add_taps(graph: GraphProto, layers: Mapping[str, Layer]) -> dict[str, list[Layer]]:
    """Add outputs to an fp32 graph for the `layers`, keyed by product, that are in it. Returns each one's layers."""
    rows = _Tapper(layers, Names.of(graph)).tap(graph)
    graph.output.extend(_rows_type(name, group) for name, group in rows.items())
    return rows


def out_of_reach(graph: GraphProto) -> dict[str, str]:
    """Map each value that no tap can bring out to the op whose body makes it, such as BeamSearch."""
    closed = [node for node in all_nodes(graph) if not is_op(node, "If", "Loop", "Scan")]
    return {
        name: node.op_type
        for node in closed
        for body in subgraphs(node)
        for inner in all_nodes(body)
        for name in inner.output
    }


def _rows_type(name: str, group: Sequence[Layer]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, group[0].k])


class _Tapper:
    def __init__(self, layers: Mapping[str, Layer], names: Names) -> None:
        self._layers, self._names = layers, names

    def tap(self, graph: GraphProto) -> dict[str, list[Layer]]:
        """Add nodes that make rows within this scope."""
        b = self._builder()
        rows: dict[str, list[Layer]] = {}
        direct: dict[Tap, list[Layer]] = {}
        for node in graph.node:
            holds_layers = any(self._layer(inner) for body in subgraphs(node) for inner in all_nodes(body))
            if layer := self._layer(node):
                direct.setdefault(Tap.of(layer), []).append(layer)
            elif holds_layers and is_op(node, "If"):
                rows |= self._through_if(node)
            elif holds_layers and is_op(node, "Loop"):
                rows |= self._through_loop(node, b)
            elif holds_layers and is_op(node, "Scan"):
                loop = self._as_loop(node, b)
                rows |= self._through_loop(loop, b)
                b.nodes.append(loop)
            b.nodes.append(node)
        for tap, group in direct.items():
            value = b("Transpose", tap.input, perm=tap.perm) if tap.perm else tap.input
            rows[b("Reshape", value, np.array([-1, tap.k], np.int64))] = group
        assign(graph.node, b.nodes)
        return rows

    def _builder(self, graph: GraphProto | None = None) -> Builder:
        return Builder(self._names, "tap", graph and graph.node)

    def _layer(self, node: NodeProto) -> Layer | None:
        return self._layers.get(node.output[0]) if node.output else None

    def _through_if(self, node: NodeProto) -> dict[str, list[Layer]]:
        rows = {}
        branches = list(subgraphs(node))
        for branch, other in (branches, branches[::-1]):
            for name, group in self.tap(branch).items():
                branch.output.append(_rows_type(name, group))
                other.output.append(_rows_type(_no_rows(self._builder(other), node.input[0], group[0].k), group))
                node.output.append(self._names.fresh("rows"))
                rows[node.output[-1]] = group
        return rows

    def _through_loop(self, node: NodeProto, before: Builder) -> dict[str, list[Layer]]:
        """Rows pile up in one more carried value, since their number may differ between iterations."""
        rows = {}
        (body,) = subgraphs(node)
        node.input.extend([""] * (len(body.input) - len(node.input)))
        for name, group in self.tap(body).items():
            carried = len(body.input) - 2
            so_far, final = self._names.fresh("rows"), self._names.fresh("rows")
            node.input.append(before("Constant", value=numpy_helper.from_array(np.empty((0, group[0].k), np.float32))))
            body.input.append(_rows_type(so_far, group))
            body.output.insert(1 + carried, _rows_type(self._builder(body)("Concat", so_far, name, axis=0), group))
            node.output.insert(carried, final)
            rows[final] = group
        return rows

    def _as_loop(self, scan: NodeProto, before: Builder) -> NodeProto:
        """Return a Loop that takes the same steps. A Scan's own outputs must keep one shape, which rows needn't."""
        options = attributes(scan)
        count = options["num_scan_inputs"]
        states = len(scan.input) - count
        axes = options.get("scan_input_axes", [0] * count)
        backwards = options.get("scan_input_directions", [0] * count)
        steps = before("Gather", before("Shape", scan.input[states]), np.array(axes[0], np.int64))
        last = before("Sub", steps, np.array(1, np.int64))

        body = GraphProto()
        body.CopyFrom(options["body"])
        step, go = self._names.fresh("step"), self._names.fresh("go")
        slicing = self._builder()
        for whole, part, axis, backward in zip(scan.input[states:], body.input[states:], axes, backwards, strict=True):
            slicing("Gather", whole, slicing("Sub", last, step) if backward else step, outputs=[part.name], axis=axis)
        go_on = slicing("Identity", go)
        scalar = helper.make_tensor_value_info
        assign(body.node, [*slicing.nodes, *body.node])
        assign(
            body.input, [scalar(step, TensorProto.INT64, []), scalar(go, TensorProto.BOOL, []), *body.input[:states]]
        )
        assign(body.output, [scalar(go_on, TensorProto.BOOL, []), *body.output[:states]])
        outputs = [self._names.fresh("state") for _ in range(states)]
        return self._builder().node("Loop", steps, "", *scan.input[:states], outputs=outputs, body=body)


def _no_rows(b: Builder, condition: str, k: int) -> str:
    """Build zero rows whose number only shows at run time. Before opset 11, an If takes one branch's 0 for both."""
    never = b("Reshape", b("Xor", condition, condition), np.array([1], np.int64))
    return b("Compress", np.zeros((1, k), np.float32), never, axis=0)

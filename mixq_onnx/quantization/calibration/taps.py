"""This module brings each layer's input out of a graph as rows [M,K], also from inside If, Loop and Scan.

A layer that a sample doesn't reach gives no rows, and one in a loop gives the rows of every iteration.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.walk import all_nodes, assign, attributes, is_op, subgraphs
from mixq_onnx.ops.builder import Builder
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


def add_taps(editor: Editor, layers: Mapping[str, Layer]) -> dict[str, list[Layer]]:
    """Add an fp32 output for the `layers`, keyed by product, that are in the model. Return each output's layers."""
    rows = _Tapper(editor, layers).tap(editor.graph)
    editor.graph.output.extend(_rows_type(name, group) for name, group in rows.items())
    return rows


def product_of(b: Builder, layer: Layer, weight: str, after: tuple[str, np.ndarray]) -> str:
    """Add a product of the layer's input with another weight [K,N], and `after` it one op with a value by channel."""
    rows = b("Transpose", layer.input, perm=layer.input_perm) if layer.input_perm else layer.input
    product = b(after[0], b("MatMul", rows, weight), after[1].astype(np.float32))
    return b("Transpose", product, perm=layer.output_perm) if layer.output_perm else product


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
    def __init__(self, editor: Editor, layers: Mapping[str, Layer]) -> None:
        self._editor, self._layers, self._names = editor, layers, editor.names

    def tap(self, graph: GraphProto) -> dict[str, list[Layer]]:
        """Add nodes that make rows within this scope."""
        b = self._editor.builder("tap")
        rows: dict[str, list[Layer]] = {}
        direct: dict[Tap, list[Layer]] = {}
        for node in graph.node:
            holds_layers = any(self._layer(inner) for body in subgraphs(node) for inner in all_nodes(body))
            if layer := self._layer(node):
                direct.setdefault(Tap.of(layer), []).append(layer)
            elif holds_layers and is_op(node, "If"):
                rows |= self._through_if(node)
            elif holds_layers and is_op(node, "Loop", "Scan"):
                rows |= self._through_loop(self._as_loop(node, b) if is_op(node, "Scan") else node, b)
        for tap, group in direct.items():
            value = b("Transpose", tap.input, perm=tap.perm) if tap.perm else tap.input
            rows[b("Reshape", b.fp32(value), [-1, tap.k])] = group
        self._editor.insert(graph, b.nodes)
        return rows

    def _layer(self, node: NodeProto) -> Layer | None:
        return self._layers.get(node.output[0]) if node.output else None

    def _through_if(self, node: NodeProto) -> dict[str, list[Layer]]:
        rows = {}
        branches = list(subgraphs(node))
        for branch, other in (branches, branches[::-1]):
            b = self._editor.builder("tap")
            for name, group in self.tap(branch).items():
                branch.output.append(_rows_type(name, group))
                other.output.append(_rows_type(_no_rows(b, node.input[0], group[0].k), group))
                node.output.append(self._names.fresh("rows"))
                rows[node.output[-1]] = group
            self._editor.insert(other, b.nodes)
        return rows

    def _through_loop(self, node: NodeProto, before: Builder) -> dict[str, list[Layer]]:
        """Rows pile up in one more carried value, since their number may differ between iterations."""
        rows, inside, (body,) = {}, self._editor.builder("tap"), subgraphs(node)
        node.input.extend([""] * (len(body.input) - len(node.input)))
        for name, group in self.tap(body).items():
            carried = len(body.input) - 2
            so_far, final = self._names.fresh("rows"), self._names.fresh("rows")
            node.input.append(before.constant(np.empty((0, group[0].k), np.float32)))
            body.input.append(_rows_type(so_far, group))
            body.output.insert(1 + carried, _rows_type(inside("Concat", so_far, name, axis=0), group))
            node.output.insert(carried, final)
            rows[final] = group
        self._editor.insert(body, inside.nodes)
        return rows

    def _as_loop(self, scan: NodeProto, before: Builder) -> NodeProto:
        """Add a Loop that takes the same steps. A Scan's own outputs must keep one shape, which rows needn't."""
        options = attributes(scan)
        count = options["num_scan_inputs"]
        states = len(scan.input) - count
        axes = options.get("scan_input_axes", [0] * count)
        backwards = options.get("scan_input_directions", [0] * count)
        steps = before("Gather", before("Shape", scan.input[states]), axes[0])
        last, outputs = before("Sub", steps, 1), [self._names.fresh("state") for _ in range(states)]
        loop = before.node("Loop", steps, "", *scan.input[:states], body=options["body"])
        loop.output[:] = outputs

        (body,), inside = subgraphs(loop), self._editor.builder("tap")
        step, go = self._names.fresh("step"), self._names.fresh("go")
        for whole, part, axis, backward in zip(scan.input[states:], body.input[states:], axes, backwards, strict=True):
            inside("Gather", whole, inside("Sub", last, step) if backward else step, outputs=[part.name], axis=axis)
        scalar = partial(helper.make_tensor_value_info, shape=[])
        assign(body.input, [scalar(step, TensorProto.INT64), scalar(go, TensorProto.BOOL), *body.input[:states]])
        assign(body.output, [scalar(inside("Identity", go), TensorProto.BOOL), *body.output[:states]])
        self._editor.insert(body, inside.nodes)
        return loop


def _no_rows(b: Builder, condition: str, k: int) -> str:
    """Build zero rows whose number only shows at run time. Before opset 11, an If takes one branch's 0 for both."""
    never = b("Reshape", b("Xor", condition, condition), [1])
    return b("Compress", np.zeros((1, k), np.float32), never, axis=0)

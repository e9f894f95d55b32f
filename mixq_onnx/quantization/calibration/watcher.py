"""This module watches the range of every value that fp16 may have to hold, in runs that are made for other ends too.

Each value is reduced to its two extremes inside the graph, right where it is made, so none is kept for longer.
"""

from collections.abc import Mapping

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import inline_all
from mixq_onnx.graph.walk import is_op, subgraphs
from mixq_onnx.ops.builder import Builder
from mixq_onnx.passes.experts.spell import spell_float_experts
from mixq_onnx.passes.fp16.ranges import Range, values_to_watch

_NOTHING = np.float32(-np.inf)  # the highest of no numbers


class RangeWatcher:
    def __init__(self, source: Model) -> None:
        self.model = spell_float_experts(inline_all(source))
        """The form of the source that must be run, as each expert and each call of a function has its own ranges."""
        self.names = values_to_watch(Editor(self.model))
        self.seen: dict[str, Range] = {}
        self._watched = set(self.names)

    def add_outputs(self, editor: Editor) -> dict[str, list[str]]:
        """Add outputs to a stage of the model. Return for each the values whose extremes it holds, for `take`."""
        graph, outputs = editor.graph, dict[str, list[str]]()
        given: list[tuple[GraphProto | NodeProto, list[str]]] = [(graph, [value.name for value in graph.input])]
        for place, names in (*given, *((node, list(node.output)) for node in graph.node)):
            b = editor.builder("range")
            for name in filter(self._watched.__contains__, names):
                outputs |= {b(op_type, name): [name] for op_type in ("ReduceMax", "ReduceMin")}
            if isinstance(place, NodeProto):
                outputs |= self._through_bodies(editor, place, b)
            editor.insert(place, b.nodes)
        graph.output.extend(ValueInfoProto(name=name) for name in outputs)
        editor.settle()
        return outputs

    def take(self, names: list[str], extremes: np.ndarray) -> None:
        """Take in one output: an extreme of one value, or the highest and the negated lowest of each in a body."""
        if extremes.size == 1:
            self._include(names[0], extremes.item())
        elif extremes.size:
            for name, (high, negated_low) in zip(names, extremes.reshape(-1, 2).tolist(), strict=True):
                self._include(name, high)
                self._include(name, -negated_low)

    def merge(self, ranges: Mapping[str, Range]) -> None:
        for name, extremes in ranges.items():
            for number in extremes:
                self._include(name, number)

    def _include(self, name: str, number: float) -> None:
        if -np.inf < number < np.inf:  # fp16 holds the source's own infinities and NaN as they are
            low, high = self.seen.get(name, (0.0, 0.0))
            self.seen[name] = min(low, number), max(high, number)

    def _through_bodies(self, editor: Editor, node: NodeProto, after: Builder) -> dict[str, list[str]]:
        """Bring one vector out of each body. It is -inf for a branch that isn't taken and a loop that takes no step."""
        outputs = {}
        bodies = list(subgraphs(node)) if is_op(node, "If", "Loop", "Scan") else []
        for body in bodies:
            vector, names = self._vector(editor, body)
            if not names:
                continue
            nothing, outer = np.full(2 * len(names), _NOTHING), editor.names.fresh("ranges")
            for each in bodies:
                b = editor.builder("range")
                result = vector if each is body else b.constant(nothing)
                each.output.append(helper.make_tensor_value_info(result, TensorProto.FLOAT, nothing.shape))
                editor.insert(each, b.nodes)
            node.output.append(outer)
            if not is_op(node, "If"):
                for attribute in node.attribute:
                    attribute.ints.extend([0] if attribute.name.startswith("scan_output_") else [])
                steps = after("Concat", after("Reshape", outer, [-1, nothing.size]), nothing[None], axis=0)
                outer = after.reduce("ReduceMax", steps, 0, keepdims=False)
            outputs[outer] = names
        return outputs

    def _vector(self, editor: Editor, body: GraphProto) -> tuple[str, list[str]]:
        """Add a vector with two numbers for each watched value in a body. Return its name, and those values."""
        ends, parts, names = editor.builder("range"), [], []
        flat, nothing = ends.constant([-1]), ends.constant([_NOTHING])
        for node in body.node:
            b = editor.builder("range")
            for name in filter(self._watched.__contains__, node.output):
                for extreme in (b("ReduceMax", name), b("Neg", b("ReduceMin", name))):  # which may have no element
                    parts.append(b("ReduceMax", b("Concat", b("Reshape", extreme, flat), nothing, axis=0)))
                names.append(name)
            for vector, inner in self._through_bodies(editor, node, b).items():
                parts.append(vector)
                names += inner
            editor.insert(node, b.nodes)
        vector = ends("Concat", *parts, axis=0) if parts else ""
        editor.insert(body, ends.nodes)
        return vector, names

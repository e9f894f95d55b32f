"""This module tells the output head from a layer that merely comes last, such as an encoder's final projection."""

import re
from collections.abc import Iterator

from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.walk import RESHAPES, is_op
from mixq_onnx.passes.linear.layer import Layer

_HEAD_NAME = re.compile(r"logit|lm_?head|classifier|(?<![a-z])(head|scores?|probs|probabilities)(?![a-z])", re.I)
_PRODUCT = re.compile(r"MatMul|Gemm|Attention|Einsum|MoE|Experts|^Conv|^MixQ")
_DECISIONS = ("Softmax", "LogSoftmax", "ArgMax", "TopK")
_REARRANGING = ("Identity", "Cast", *RESHAPES, "Transpose", "Slice", "Split", "Gather")
_RESCALING = ("Add", "Sub", "Mul", "Div", "Tanh", "Sigmoid")


class Heads:
    """A head has no other product after it, and scores something: it is tied to an embedding, is as wide as the
    vocabulary, ends in a Softmax or the like, or is named as one."""

    def __init__(self, editor: Editor) -> None:
        self._flow, self._constants, constants = editor.flow, editor.constants, editor.constants
        tables = {n.input[0] for n in editor.nodes("Gather") if n.input[0] in constants and n.input[1] not in constants}
        shapes = {name: shape for name in tables if len(shape := constants.describe(name)[0]) == 2}
        self._embeddings = {tensor.name for name in shapes for tensor in constants[name].tensors[:1]}
        self._vocabulary = max((shape[0] for shape in shapes.values()), default=0)

    def __contains__(self, layer: Layer) -> bool:
        if any(_PRODUCT.search(node.op_type) for node in self._after(layer.product)):
            return False
        values, decided = self._same_scores(layer.product)
        names = [layer.key, *layer.aliases, *(name for name in values if name in self._flow.graph_outputs)]
        return (
            decided
            or any(tensor.name in self._embeddings for tensor in layer.weight.tensors[:1])
            or layer.k < layer.n == self._vocabulary
            or any(_HEAD_NAME.search(name) for name in names)
        )

    def _after(self, start: str) -> Iterator[NodeProto]:
        """Yield the nodes that depend on a value's contents, nearest first."""
        names, seen = [start], {start}
        for name in names:
            readers = [node for node in self._flow.readers[name] if not is_op(node, "Shape", "Size")]
            yield from readers
            for later in [*self._flow.leaves_as[name], *(output for node in readers for output in node.output)]:
                if later and later not in seen:
                    seen.add(later)
                    names.append(later)

    def _same_scores(self, start: str) -> tuple[list[str], bool]:
        """Return the values that are this one rearranged or rescaled, and whether a decision is taken on any."""
        names, decided = [start], False
        for name in names:
            later = list(self._flow.leaves_as[name])
            for node in self._flow.readers[name]:
                decided |= is_op(node, *_DECISIONS)
                alone = all(other == name or other in self._constants for other in node.input)
                if is_op(node, *_REARRANGING) or (alone and is_op(node, *_RESCALING)):
                    later += node.output
            names += [value for value in later if value not in names]
        return names, decided

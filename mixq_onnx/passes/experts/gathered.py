"""This module reads a mixture whose stacked weights are gathered by expert, as PyTorch's exporters write it.

For P pairs of a token and one of its `top_k` experts, the graph is:

    inner = Gather(up, ids) @ x repeated top_k times + Gather(up_bias, ids)          [P,N]
    results = Gather(down, ids) @ activation(inner) + Gather(down_bias, ids)         [P,H]
    y = ReduceSum(results * shares [P,1], as [T,top_k,H], axis=1)

Each value holds a row for each pair in the same order, so any reshaping in between changes nothing.
"""

from dataclasses import dataclass, replace
from functools import partial

from onnx import NodeProto, TensorProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.walk import attributes, is_op
from mixq_onnx.ops.builder import Builder
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.experts.curves import Curve, fixed_dims, forms_of, keeps_values
from mixq_onnx.passes.experts.found import Found, Side, Stack

_MOST_STEPS = 12  # from the second layer's product to the weighted sum
_NO_SUM = "its results don't end in a weighted sum over each token's experts"


@dataclass(frozen=True)
class _Product:
    """A product is one layer of every expert, or some of its output channels."""

    node: NodeProto
    weight: Stack
    ids: str
    vector: str
    pairs: tuple[int | None, ...]
    """The axes of the gathered weights that count the pairs."""
    batch: tuple[int | None, ...]
    """The same axes of the vector."""
    bias: Stack | None = None

    def sliced(self, rows: slice) -> "_Product":
        kept = (self.weight.rows or range(self.weight.dims[0]))[rows]
        return replace(self, weight=replace(self.weight, rows=kept), bias=self.bias and replace(self.bias, rows=kept))


class Gathered:
    def __init__(self, editor: Editor) -> None:
        self._editor, self._flow = editor, editor.flow

    def second_products(self) -> list[NodeProto]:
        """List the products with gathered weights that end in a sum, or are the last to use their ids."""
        nodes = self._editor.nodes("MatMul", "Einsum")
        products = [
            (node, self._ids(gather[0])) for node in nodes for x in node.input if (gather := self._gather(x, 3))
        ]
        last = {ids: node for node, ids in products}
        return [node for node, ids in products if last[ids] is node or self._sum_after(node)]

    def _sum_after(self, product: NodeProto) -> NodeProto | None:
        """Return the ReduceSum that a product's result reaches with no other product in between."""
        node: NodeProto | None = product
        for _ in range(_MOST_STEPS):
            readers = [x for x in self._flow.readers[node.output[0]] if not is_op(x, "Shape")] if node else []
            node = readers[0] if len(readers) == 1 and not is_op(readers[0], "MatMul", "Einsum") else None
            if node and is_op(node, "ReduceSum"):
                return node
        return None

    def read(self, product: NodeProto) -> Found:
        """Return the mixture of which this is the second product."""
        if not (total := self._sum_after(product)):
            raise Declined(_NO_SUM)
        down, shares, top_k = self._weighted(total)
        activation, options, ups = Curve(self._editor, down.vector, self._channels).identify()
        sources = {self._tokens(up, top_k) for up in ups}
        if len(sources) > 1 or len({each.ids for each in (*ups, down)}) > 1 or down.batch != down.pairs:
            raise Declined("its layers don't share their tokens and their experts")
        hidden, element_type = down.weight.dims[0], down.weight.element_type

        def inputs(b: Builder) -> tuple[str, str, str]:
            rows = partial(self._as_rows, b)
            x, ids = rows(min(sources), hidden, element_type), rows(down.ids, top_k, TensorProto.INT64)
            return x, ids, rows(shares, top_k, element_type)

        def output(b: Builder, y: str) -> str:
            wanted = self._editor.element_type(total.output[0])
            y = y if wanted in (element_type, TensorProto.UNDEFINED) else b("Cast", y, to=wanted)
            keeps = attributes(total).get("keepdims", 1)
            if len(fixed_dims(self._editor, total.input[0])) == 3:
                return b("Unsqueeze", y, [1]) if keeps else y
            leading = b("Slice", b("Shape", shares), [0], [-2])
            return b("Reshape", y, b("Concat", leading, [1] * keeps + [hidden], axis=0))

        up = Side([each.weight for each in ups], [each.bias for each in ups])
        return Found(total, up, Side([down.weight], [down.bias]), activation, top_k, inputs, output, options)

    def _weighted(self, total: NodeProto) -> tuple[_Product, str, int]:
        """Return the second layer, the shares and their number for each token."""
        editor, dims = self._editor, fixed_dims(self._editor, total.input[0])
        mul = editor.made_by(self._origin(total.input[0]), total, "Mul")
        sums_pairs = len(dims) > 2 and self._integers(total, 1) in ([-2], [len(dims) - 2])
        for results, shares in (mul.input, mul.input[::-1]) if mul and sums_pairs else ():
            down, (*pairs, width) = self._layer(results), fixed_dims(editor, results) or (None,)
            # Unless the sum's input is [T,top_k,H], the output takes its leading axes from the shares.
            is_aligned = fixed_dims(editor, shares) == (*pairs, 1) and (len(dims) == 3 or (*pairs, width) == dims)
            if down and (top_k := dims[-2]) and is_aligned and width == dims[-1] == down.weight.dims[0]:
                return down, shares, top_k
        raise Declined(_NO_SUM)

    def _tokens(self, up: _Product, top_k: int) -> str:
        """Return the value that has each token once, whether the graph repeats it or lets the product broadcast it."""
        if up.pairs[-1:] == (top_k,) and up.batch in ((*up.pairs[:-1], 1), up.pairs[:-1]):
            return self._origin(up.vector)
        source, width = self._origin(up.vector), up.weight.dims[1]
        if up.batch == up.pairs and top_k == 1:
            return source
        if up.batch == up.pairs and (repeat := self._editor.made_by(source, up.node, "Expand", "Tile")):
            before, counts = fixed_dims(self._editor, repeat.input[0]), self._integers(repeat, 1)
            is_repeat = counts == [1] * (len(before) - 2) + [top_k, 1]
            if is_op(repeat, "Expand"):
                is_repeat |= fixed_dims(self._editor, source) == (*before[:-2], top_k, width)
            if is_repeat and before[-2:] == (1, width):
                return self._origin(repeat.input[0])
        raise Declined("its first layer doesn't read each token once for each of its experts")

    def _channels(self, name: str) -> _Product | None:
        """Return the layer of which a value holds some or all output channels."""
        node = self._flow.producer.get(name)
        if not node or not is_op(node, "Slice", "Split"):
            return None if node and keeps_values(self._editor, node) else self._layer(name)
        whole, dims = self._layer(node.input[0]), fixed_dims(self._editor, node.input[0])
        if not whole or dims[-1] != (n := whole.weight.dims[0]):
            return None
        if is_op(node, "Split"):
            sizes = self._integers(node, 1) or [-(-n // len(node.output))] * len(node.output)
            place, axes = list(node.output).index(name), [attributes(node).get("axis", 0)]
            rows = slice(sum(sizes[:place]), sum(sizes[: place + 1]))
        else:
            starts, ends, axes, steps = (self._integers(node, place) for place in range(1, 5))
            steps = steps if any(node.input[4:]) else [1]
            if not len(starts) == len(ends) == len(steps) == 1 or steps[0] < 1:
                return None
            rows = slice(starts[0], ends[0], steps[0])
        return whole.sliced(rows) if axes in ([-1], [len(dims) - 1]) else None

    def _layer(self, name: str) -> _Product | None:
        """Return the product, with any bias, whose result a value is."""
        node = self._flow.producer.get(self._origin(name))
        if not node or not is_op(node, "Add"):
            return node and self._product(node)
        for result, bias in (node.input, node.input[::-1]):
            made, gather = self._flow.producer.get(self._origin(result)), self._gather(self._origin(bias), 2)
            if made and gather and (product := self._product(made)) and self._ids(gather[0]) == product.ids:
                is_aligned = fixed_dims(self._editor, result) == fixed_dims(self._editor, bias)
                return replace(product, bias=Stack.of(self._editor, gather[0].input[0], 2)) if is_aligned else None
        return None

    def _product(self, node: NodeProto) -> _Product | None:
        if not is_op(node, "MatMul", "Einsum") or len(node.input) != 2:
            return None
        for place in (0, 1):
            if gather := self._gather(node.input[place], 3):
                vector, pairs = node.input[1 - place], fixed_dims(self._editor, node.input[place])[:-2]
                sums_rows, batch = _contraction(node, place, fixed_dims(self._editor, vector))
                weight = replace(Stack.of(self._editor, gather[0].input[0], 3), transposed=sums_rows != gather[1])
                return _Product(node, weight, self._ids(gather[0]), vector, pairs, batch)
        return None

    def _gather(self, name: str, rank: int) -> tuple[NodeProto, bool] | None:
        """Return the node that picks entries of a constant of this rank, and whether they are then transposed."""
        editor, node = self._editor, self._flow.producer.get(name)
        if not node or name in editor.constants:
            return None
        if is_op(node, "Cast") and keeps_values(editor, node):
            return self._gather(node.input[0], rank)
        options = attributes(node)
        if is_op(node, "Transpose") and (order := options.get("perm", [])) and rank == 3:
            inner, axes = self._gather(node.input[0], rank), len(order)
            return (inner[0], not inner[1]) if inner and order == [*range(axes - 2), axes - 1, axes - 2] else None
        if not is_op(node, "Gather", "GatherND") or any(options.values()) or node.input[0] not in editor.constants:
            return None
        is_by_entry = is_op(node, "Gather") or editor.shapes.width(node.input[1]) == 1
        return (node, False) if is_by_entry and len(editor.constants.describe(node.input[0])[0]) == rank else None

    def _ids(self, gather: NodeProto) -> str:
        return self._origin(gather.input[1])

    def _origin(self, name: str) -> str:
        return forms_of(self._editor, name)[-1]

    def _as_rows(self, b: Builder, name: str, width: int, element_type: int) -> str:
        """Return a value as a matrix of this width and type, from a form that the graph has if there is one."""
        forms = forms_of(self._editor, name)
        typed = [form for form in reversed(forms) if self._editor.element_type(form) == element_type]
        shapes = self._editor.shapes
        if ready := [form for form in typed if (shapes.rank(form), shapes.width(form)) == (2, width)]:
            return ready[0]
        return b("Reshape", typed[0] if typed else b("Cast", forms[-1], to=element_type), [-1, width])

    def _integers(self, node: NodeProto, place: int) -> list[int]:
        """Return one of a node's inputs if it is a short constant, and else nothing."""
        value = self._editor.fixed_value(node.input[place], 8) if place < len(node.input) else None
        return [] if value is None else value.reshape(-1).tolist()


def _contraction(node: NodeProto, place: int, vector: tuple[int | None, ...]) -> tuple[bool, tuple[int | None, ...]]:
    """Return whether a product sums over the rows of the matrices at this input, and the vector's leading axes."""
    if is_op(node, "MatMul") and len(vector) > 2 and vector[-2 if place else -1] == 1:
        return place == 1, vector[:-2]
    if is_op(node, "Einsum"):
        operands, _, result = attributes(node)["equation"].decode().replace(" ", "").partition("->")
        weight, other = operands.split(",")[:: -1 if place else 1]
        pairs, summed = weight[:-2], other[-1:]
        is_plain = weight.isalpha() and len(set(weight)) == len(weight) and summed in weight[-2:]
        if is_plain and other[:-1] in (pairs, pairs[:-1]) and result == weight.replace(summed, ""):
            return summed == weight[-2], vector[:-1]
    raise Declined("it doesn't multiply each gathered matrix by one vector")

"""This module follows a block's operands back, and its result on, through nodes that only rearrange or scale."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import FLOATS
from mixq_onnx.graph.shapes.sizes import Dim
from mixq_onnx.graph.walk import RESHAPES, attributes, is_op
from mixq_onnx.passes.attention.axis_origins import Origins
from mixq_onnx.passes.attention.block import Arrangement, Extent, HeadSteps, Operands
from mixq_onnx.passes.attention.expression_reader import ExpressionReader
from mixq_onnx.passes.attention.expressions import Expression
from mixq_onnx.passes.attention.heads import projections_behind
from mixq_onnx.passes.attention.layouts import AXES, Layout
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.patterns import View

_MERGED: tuple[Arrangement, ...] = ("tokens", "rows")


@dataclass(frozen=True)
class Operand:
    """An operand is the place where a block reads Q, K or V."""

    name: str
    reader: NodeProto
    axes: tuple[str, ...]
    dims: tuple[Dim, ...]
    """As [B,H,S,D]."""


@dataclass(frozen=True)
class Form:
    """A form is an earlier value that holds an operand's elements, but for a factor."""

    name: str
    layout: Layout
    by_head: Expression
    scale: float
    private: bool
    """Whether nothing else needs it, or what is made of it on the way to the block."""


class FormReader:
    """A form reader follows an operand back to the earlier values that hold it."""

    def __init__(self, editor: Editor, extent: Extent, element_type: int) -> None:
        self._editor, self._extent, self._type = editor, extent, element_type
        self._reader = ExpressionReader(editor, extent)

    def projection(self, operand: Operand) -> Form:
        """Return an operand's earliest form of the shape [B,S,H*D], or decline it."""
        forms = [form for form in self._forms(operand) if form.layout.fits("tokens")]
        if not forms or forms[-1].layout.heads != self._extent.heads:
            raise Declined("its heads don't lie in their projections one after the other")
        return forms[-1]

    def _forms(self, operand: Operand) -> Iterator[Form]:
        """Yield an operand's forms that have the block's type, from the operand itself backwards."""
        editor, name, reader, scale, private = self._editor, operand.name, operand.reader, 1.0, True
        layout: Layout | None = Layout.of(operand.axes, operand.dims)
        while layout and editor.element_type(name) in FLOATS:
            private = private and not self._is_needed(name, reader)
            if editor.element_type(name) == self._type and (by_head := layout.by_head(name)):
                yield Form(name, layout, by_head, scale, private)
            if not (node := editor.flow.producer.get(name)) or not node.input:
                return
            source = node.input[0]
            if is_op(node, "Transpose", "Expand", *RESHAPES):
                layout = self._moved(layout, node, source)
            elif scaled := self._scaled(node):
                source, scale = scaled[0], scale * scaled[1]
            elif not is_op(node, "Identity", "Cast", "CastLike"):
                return
            name, reader = source, node

    def _is_needed(self, name: str, reader: NodeProto) -> bool:
        """Return whether another node needs a value. Exports leave Transposes of which only the shape is read."""
        editor = self._editor
        idle = [n for n in editor.flow.readers[name] if is_op(n, "Transpose") and not editor.is_needed(n.output[0], [])]
        return editor.is_needed(name, [reader, *idle])

    def _scaled(self, node: NodeProto) -> tuple[str, float] | None:
        """Return the value and the factor, if the node only multiplies by a positive number."""
        if not is_op(node, "Mul", "Div"):
            return None
        shapes = self._editor.shapes
        for value, other in (node.input, node.input[::-1]) if node.op_type == "Mul" else [node.input]:
            single = shapes[value] == shapes[node.output[0]] and set(shapes[other].dims) <= {1}
            if single and (number := self._reader.number(other)) and number > 0:
                return value, number if node.op_type == "Mul" else 1 / number
        return None

    def _moved(self, layout: Layout, node: NodeProto, to: str) -> Layout | None:
        """Return the layout on the node's other side, at the value `to`."""
        shapes = self._editor.shapes
        if shapes[to].stem:
            return None
        if node.op_type == "Transpose":
            order = list(attributes(node).get("perm", range(len(layout.axes))[::-1]))
            return layout.permuted(order if to in node.output else list(map(order.index, range(len(order)))))
        if node.op_type == "Expand":
            return layout.unexpanded(shapes[to].dims)
        return layout.reshaped(shapes[to].dims, shapes.sizes)


class Tracer(FormReader):
    def __init__(self, editor: Editor, origins: Origins, extent: Extent, element_type: int) -> None:
        super().__init__(editor, extent, element_type)
        self._origins = origins

    def operands(self, operands: Sequence[Operand], scale: float) -> tuple[Operands, Operands | None]:
        """Return Q, K and V by head, from before their scales and repeats, and by token if they can be had so."""
        q, k, v = (list(self._forms(operand))[::-1] for operand in operands)
        q, v = [form for form in q if form.layout.heads == self._extent.heads], [form for form in v if form.scale == 1]
        kv_heads = min({form.layout.heads for form in k} & {form.layout.heads for form in v}, default=0)
        if not q or not kv_heads:
            raise Declined("Q, K and V differ in type, or K and V in their number of heads")
        k, v = ([form for form in forms if form.layout.heads == kv_heads] for forms in (k, v))

        def scale_of(chosen: list[Form]) -> float:
            return scale * chosen[0].scale * chosen[1].scale

        # The earliest forms, but rather those that need no new node.
        ready = [max(forms, key=lambda form: form.by_head == form.name) for forms in (q, k, v)]
        by_head = Operands(tuple(form.by_head for form in ready), kv_heads, scale_of(ready))
        plain = [
            form for forms in (q, k, v) for form in [f for f in forms if f.private and f.layout.fits("tokens")][:1]
        ]
        by_token = Operands(tuple(form.name for form in plain), kv_heads, scale_of(plain)) if len(plain) == 3 else None
        earliest = [q[0], k[0], v[0]]
        makers = (self._editor.flow.producer.get(form.name) for form in earliest)
        is_turned = any(node and node.op_type == "RotaryEmbedding" for node in makers)
        if all(form.private for form in earliest) and (is_turned or not by_token):
            view = View(self._editor, operands[0].reader, self._type, self._extent.head_size)
            with suppress(Declined):  # The block is fused all the same, and those nodes stay in front of it.
                (first, *second), rope = projections_behind(view, [(form.name, form.layout) for form in earliest])
                by_token = Operands(first.values, kv_heads, scale_of(earliest), HeadSteps(first.norm, rope), *second)
        streams = [tuple(map(str, each.values)) for each in (by_token, by_token and by_token.second) if each]
        are_whole = all(self._have_same_tokens(names[0], name) for names in streams for name in names)
        return by_head, by_token if are_whole else None

    def results(self, name: str, arrangement: Arrangement) -> dict[str, Arrangement]:
        """Return the block's own output, after the first value that has its heads merged again, if there is one."""
        extent, flow, value = self._extent, self._editor.flow, name
        dims = extent.batch, extent.heads, extent.queries, extent.head_size
        layout = None if arrangement in _MERGED else Layout.of(AXES[arrangement], dims)
        while layout and (node := next((n for n in flow.readers[value] if is_op(n, "Transpose", *RESHAPES)), None)):
            value = node.output[0]
            layout = self._moved(layout, node, value) if flow.scope[value] == flow.scope[name] else None
            for merged in filter(layout.fits, _MERGED) if layout else ():
                return {value: merged, name: arrangement}
        return {name: arrangement}

    def _have_same_tokens(self, one: str, other: str) -> bool:
        """Return whether two values of shape [B,S,width] are one sequence, and not only as long as each other."""
        same_origin = self._origins.of_axis(one, 1) == self._origins.of_axis(other, 1)
        return same_origin and self._editor.shapes.same_rows(one, other)

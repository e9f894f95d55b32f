"""Following batch, heads, tokens and columns through the Reshapes, Transposes and Expands around attention."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

from onnx import NodeProto

from mixq_onnx.attention.block import Arrangement, Declined, Extent, Operands
from mixq_onnx.attention.expressions import Expression, Step, step
from mixq_onnx.attention.reader import Reader
from mixq_onnx.attention.values import FLOATS
from mixq_onnx.fusion.editor import Editor
from mixq_onnx.fusion.sizes import Dim
from mixq_onnx.graph.walk import attributes, is_op

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
AXES: dict[Arrangement, tuple[str, ...]] = {
    "heads": ("b", "h", "s", "d"),
    "batched": ("bh", "s", "d"),
    "tokens": ("b", "s", "hd"),
    "rows": ("bs", "hd"),
}
"""The roles that make up each axis, the slowest first."""

_HEADS_FIRST = (0, 2, 1, 3)


class _Factor(NamedTuple):
    role: str
    """One of b, h, s and d, or c for the copies of a KV head."""
    size: Dim


_Layout = tuple[tuple[_Factor, ...], ...]
"""The factors of each axis, without those of size 1."""


@dataclass(frozen=True)
class Operand:
    """Where a block reads Q, K or V."""

    name: str
    reader: NodeProto
    axes: tuple[str, ...]
    dims: tuple[Dim, ...]
    """As [B,H,S,D]."""


@dataclass(frozen=True)
class _Form:
    """An earlier value that holds an operand's elements, but for a factor."""

    name: str
    layout: _Layout
    scale: float
    private: bool
    """Whether nothing else needs it, or what is made of it on the way to the block."""

    @property
    def heads(self) -> int:
        return next((int(factor.size) for axis in self.layout for factor in axis if factor.role == "h"), 1)


def to_heads(value: Expression, arrangement: Arrangement, heads: int) -> Expression:
    """From any arrangement but rows. Reshape copies a dimension for a 0."""
    if arrangement == "batched":
        single = step("Unsqueeze", value, (1,))
        return single if heads == 1 else step("Reshape", single, (-1, heads, 0, 0))
    if arrangement == "tokens":
        return step("Transpose", step("Reshape", value, (0, 0, heads, -1)), perm=_HEADS_FIRST)
    return value


def from_tokens(value: Step, arrangement: Arrangement, extent: Extent) -> Step:
    if arrangement in ("tokens", "rows"):
        return value if arrangement == "tokens" else step("Reshape", value, (-1, extent.heads * extent.head_size))
    by_head = step("Transpose", step("Reshape", value, (0, 0, extent.heads, extent.head_size)), perm=_HEADS_FIRST)
    return by_head if arrangement == "heads" else step("Squeeze", step("Reshape", by_head, (-1, 1, 0, 0)), (1,))


class Layouts:
    def __init__(self, editor: Editor, extent: Extent, element_type: int) -> None:
        self._editor, self._extent, self._type = editor, extent, element_type
        self._reader = Reader(editor, extent)

    def operands(self, operands: Sequence[Operand], scale: float) -> tuple[Operands, Operands | None]:
        """Q, K and V by head, from before their scales and repeats, and by token if they can be had so."""
        q, k, v = (list(self._forms(operand)) for operand in operands)
        forms = [form for form in q if form.heads == self._extent.heads], k, [form for form in v if form.scale == 1]
        by_head = [[(form, value) for form in some if (value := _by_head(form))] for some in forms]
        counts = {form.heads for form, _ in by_head[1]} & {form.heads for form, _ in by_head[2]}
        if not by_head[0] or not counts:
            raise Declined("Q, K and V differ in type, or K and V in their number of heads")
        heads = self._extent.heads, min(counts), min(counts)
        # The earliest form, but rather one that needs no new node.
        chosen = [
            max(reversed([pair for pair in some if pair[0].heads == count]), key=lambda pair: isinstance(pair[1], str))
            for some, count in zip(by_head, heads, strict=True)
        ]
        separate = Operands(
            tuple(value for _, value in chosen), heads[1], scale * chosen[0][0].scale * chosen[1][0].scale
        )
        tokens = [
            form
            for some, count in zip(forms, heads, strict=True)
            for form in [f for f in some if f.private and f.heads == count and _has(f.layout, AXES["tokens"])][-1:]
        ]
        if len(tokens) < 3 or not all(self._editor.shapes.same_rows(tokens[0].name, form.name) for form in tokens):
            return separate, None
        return separate, Operands(tuple(f.name for f in tokens), heads[1], scale * tokens[0].scale * tokens[1].scale)

    def results(self, name: str, arrangement: Arrangement) -> dict[str, Arrangement]:
        """The block's own output, after the first value that has its heads merged again, if there is one."""
        extent, flow, value = self._extent, self._editor.flow, name
        layout = _layout(AXES[arrangement], (extent.batch, extent.heads, extent.queries, extent.head_size))
        while node := next((n for n in flow.readers[value] if is_op(n, "Transpose", *RESHAPES)), None):
            value = node.output[0]
            moved = self._moved(layout, node, value)
            if moved is None or flow.scope[value] != flow.scope[name] or arrangement == "tokens":
                break
            layout = moved
            for merged in ("tokens", "rows"):
                if _has(layout, AXES[merged]):
                    return {value: merged, name: arrangement}
        return {name: arrangement}

    def _forms(self, operand: Operand) -> Iterator[_Form]:
        """Those of the block's type, from the operand itself backwards."""
        editor, name, reader, scale, private = self._editor, operand.name, operand.reader, 1.0, True
        layout: _Layout | None = _layout(operand.axes, operand.dims)
        while layout is not None and editor.element_type(name) in FLOATS:
            private = private and not self._is_needed(name, reader)
            if editor.element_type(name) == self._type:
                yield _Form(name, layout, scale, private)
            if not (node := editor.flow.producer.get(name)):
                return
            source = node.input[0] if node.input else ""
            if is_op(node, "Transpose", "Expand", *RESHAPES):
                layout = self._moved(layout, node, source)
            elif scaled := self._scaled(node):
                source, scale = scaled[0], scale * scaled[1]
            elif not self._is_exact(node):
                return
            name, reader = source, node

    def _is_needed(self, name: str, reader: NodeProto) -> bool:
        """By another node. Exports leave Transposes of which only the shape is read."""
        editor = self._editor
        idle = [n for n in editor.flow.readers[name] if is_op(n, "Transpose") and not editor.is_needed(n.output[0], [])]
        return editor.is_needed(name, [reader, *idle])

    def _is_exact(self, node: NodeProto) -> bool:
        return is_op(node, "Identity", "Cast", "CastLike") or (is_op(node, "Concat") and len(node.input) == 1)

    def _scaled(self, node: NodeProto) -> tuple[str, float] | None:
        """The value and the factor, if the node only multiplies by a positive number."""
        if not is_op(node, "Mul", "Div"):
            return None
        for value, other in [node.input, *[node.input[::-1]] * (node.op_type == "Mul")]:
            shapes = self._editor.shapes
            single = shapes[value] == shapes[node.output[0]] and set(shapes[other].dims) <= {1}
            if single and (number := self._reader.number(other)) and number > 0:
                return value, number if node.op_type == "Mul" else 1 / number
        return None

    def _moved(self, layout: _Layout, node: NodeProto, to: str) -> _Layout | None:
        """The layout on the node's other side, at the value `to`."""
        shape = self._editor.shapes[to]
        if shape.stem:
            return None
        if node.op_type == "Transpose":
            order = list(attributes(node).get("perm", range(len(layout))[::-1]))
            return tuple(layout[order[axis] if to in node.output else order.index(axis)] for axis in range(len(order)))
        if node.op_type == "Expand":
            return _unexpanded(layout, shape.dims)
        return self._regrouped([factor for axis in layout for factor in axis], shape.dims)

    def _regrouped(self, pending: list[_Factor], dims: Sequence[Dim]) -> _Layout | None:
        axes = []
        for dim in dims:
            axis: list[_Factor] = []
            while (rest := self._editor.shapes.sizes.quotient([dim], [factor.size for factor in axis])) != 1:
                if not rest or not pending:
                    return None
                role, size = pending.pop(0)
                if role == "h" and isinstance(rest, int) and int(size) > rest and not int(size) % rest:
                    pending.insert(0, _Factor("c", int(size) // rest))
                    size = rest
                axis.append(_Factor(role, size))
            axes.append(tuple(axis))
        return None if pending else tuple(axes)


def _layout(axes: Sequence[str], dims: Sequence[Dim]) -> _Layout:
    sizes = dict(zip("bhsd", dims, strict=True))
    return tuple(tuple(_Factor(role, sizes[role]) for role in axis if sizes[role] != 1) for axis in axes)


def _has(layout: _Layout, axes: Sequence[str]) -> bool:
    present = {factor.role for axis in layout for factor in axis}
    found = [[factor.role for factor in axis] for axis in layout]
    return found == [[role for role in axis if role in present] for axis in axes]


def _unexpanded(layout: _Layout, dims: Sequence[Dim]) -> _Layout | None:
    """Only heads may be repeated. An axis that isn't keeps its role, though Expand may have given it another symbol."""
    if len(dims) != len(layout) or any(len(axis) > 1 for axis in layout):
        return None
    pairs = list(zip(layout, dims, strict=True))
    if any(
        axis[0].role not in "hc" if dim == 1 else isinstance(dim, str) != isinstance(axis[0].size, str)
        for axis, dim in pairs
        if axis
    ):
        return None
    return tuple((_Factor(axis[0].role, dim),) if axis and dim != 1 else () for axis, dim in pairs)


def _by_head(form: _Form) -> Expression | None:
    """The form as [B,H,S,D], if that takes little."""
    for arrangement in ("heads", "tokens", "batched"):
        if _has(form.layout, AXES[arrangement]):
            return to_heads(form.name, arrangement, form.heads)
    for arrangement in ("heads", "batched"):
        for order in permutations(range(len(form.layout))) if len(form.layout) == len(AXES[arrangement]) else ():
            if _has(tuple(form.layout[axis] for axis in order), AXES[arrangement]):
                return to_heads(step("Transpose", form.name, perm=order), arrangement, form.heads)
    return None

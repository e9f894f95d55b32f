"""This module proves that two values have the same shape, since kernels never broadcast.

ONNX's inference loses the shapes of most exports at their first Reshape. Here it is run node by node, with rules of
our own for what it can't do with symbols: broadcasting, and the arithmetic behind a Reshape.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import onnx
from onnx import NodeProto, TensorProto, TypeProto, helper, shape_inference

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.shapes.sizes import Dim, Sizes
from mixq_onnx.graph.shapes.vectors import PAST_ANY_END, TYPES, Integers
from mixq_onnx.graph.types import declared_dims, rank
from mixq_onnx.graph.walk import all_nodes, attributes, is_op, opset_of, subgraphs
from mixq_onnx.ops import Op, op_of
from mixq_onnx.ops.builder import MICROSOFT

_BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Sum", "Min", "Max", "Where", "And", "Or", "Xor"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"),
)
_PRESERVING = (
    *("Identity", "Cast", "CastLike", "Dropout", "Sqrt", "Reciprocal", "Neg", "Erf", "Tanh", "Sigmoid", "Relu", "Gelu"),
    *("Swish", "Softmax", "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
)
_HIGHEST_RANK = 16
ANONYMOUS = ("", "?", "*", "-1", "None")  # what some converters call every dynamic dimension

_Dims = Sequence[Dim | None]
Namesakes = Mapping[str, Mapping[tuple[str, int], Hashable]]
"""Dimension names that don't prove equal sizes. Each maps its inputs' axes to a key, which equal axes share."""


@dataclass(frozen=True)
class Shape:
    dims: tuple[Dim, ...]
    stem: str | None = None
    """If the rank is unknown, `dims` is the last axis alone, and the axes before it are those of this value."""

    @property
    def rows(self) -> tuple[object, ...]:
        return self.stem, self.dims[:-1]

    def with_width(self, width: Dim) -> "Shape":
        return Shape((*self.dims[:-1], width), self.stem)


class Shapes:
    """This maps each value of a prepared model, at any depth, to its shape."""

    def __init__(self, model: Model, types: Mapping[str, TypeProto], namesakes: Namesakes | None = None) -> None:
        self._types, self._opset, self._namesakes = types, opset_of(model.proto), namesakes or {}
        self.sizes = Sizes()
        self.integers = Integers(model, self.sizes)
        self._known: dict[str, Shape] = {}
        self._input_sizes = {dim for value in model.inputs for dim in declared_dims(value.type)}
        always = {name for node in model.proto.graph.node for name in node.output}
        for node in all_nodes(model.proto.graph):
            self._visit(node)
            if node.output and node.output[0]:
                self._follow_numbers(node, always_runs=node.output[0] in always)

    def __getitem__(self, name: str) -> Shape:
        return self._known.get(name) or self._declared(name)

    def __setitem__(self, name: str, shape: Shape) -> None:
        self._known[name] = shape

    def rank(self, name: str) -> int | None:
        return None if self[name].stem else len(self[name].dims)

    def width(self, name: str) -> int | None:
        """Return the last dimension, if it is fixed."""
        return next((dim for dim in self[name].dims[-1:] if isinstance(dim, int)), None)

    def same(self, one: str, other: str) -> bool:
        return self[one] == self[other] or self._declared(one) == self._declared(other)

    def same_rows(self, one: str, other: str) -> bool:
        """Return whether all but the last axis agree."""
        return self[one].rows == self[other].rows or self._declared(one).rows == self._declared(other).rows

    def is_last_axis(self, axis: int, name: str) -> bool:
        return axis == -1 or axis + 1 == self.rank(name)

    def _declared(self, name: str) -> Shape:
        if rank(self._types.get(name)) is None:
            return Shape((self.sizes.symbol((name, -1)),), name)
        dims = enumerate(declared_dims(self._types[name]))
        return Shape(tuple(dim if isinstance(dim, int) else self._symbol(dim, (name, axis)) for axis, dim in dims))

    def _symbol(self, name: str, place: tuple[str, int]) -> Dim:
        if name in ANONYMOUS:
            return self.sizes.symbol(place)
        return self.sizes.symbol((name, self._namesakes[name].get(place, place)) if name in self._namesakes else name)

    def _visit(self, node: NodeProto) -> None:
        if is_op(node, "Constant"):
            self.integers.visit(node, None)
            return
        inputs = [self[name] for name in node.input if name]
        if not inputs or not node.output or any(subgraphs(node)):
            return
        self.integers.visit(node, None if inputs[0].stem else inputs[0].dims)
        if op := op_of(node.op_type):
            self._ask(op, node)
            return
        if shape := self._by_rows(node, inputs):
            self[node.output[0]] = shape
            return
        for name, dims in self._by_axes(node, inputs).items():
            declared = self._declared(name)
            spare = declared.dims if not declared.stem and len(declared.dims) == len(dims) else None
            gaps = spare or [self.sizes.symbol((name, axis)) for axis in range(len(dims))]
            self[name] = Shape(tuple(gap if dim is None else dim for dim, gap in zip(dims, gaps, strict=True)))
        if is_op(node, "Concat") and not any(shape.stem for shape in (*inputs, self[node.output[0]])):
            self._add_up(node, inputs)

    def _add_up(self, concat: NodeProto, inputs: list[Shape]) -> None:
        """Give all Concats of the same sizes one size, unless this one's is named like a size of an input."""
        name, dims = concat.output[0], list(self[concat.output[0]].dims)
        axis = attributes(concat).get("axis", 1)
        if any(len(shape.dims) != len(dims) for shape in inputs) or axis not in range(-len(dims), len(dims)):
            return
        terms, is_given = [shape.dims[axis] for shape in inputs], self._recorded(name, axis) in self._input_sizes
        if isinstance(dims[axis], str):
            dims[axis] = (None if is_given else self.sizes.sum(terms)) or dims[axis]
            self.sizes.name_sum(terms, dims[axis])
            self[name] = Shape(tuple(dims))

    def _recorded(self, name: str, axis: int) -> Dim | None:
        """Return a size, or its name, as the model records it. Names that ONNX's inference made up don't count."""
        dims = declared_dims(self._types[name]) if rank(self._types.get(name)) else ()
        dim = dims[axis] if axis in range(-len(dims), len(dims)) else ""
        return None if dim in ANONYMOUS or str(dim).startswith("unk__") else dim

    def _follow_numbers(self, node: NodeProto, *, always_runs: bool) -> None:
        """Follow the sizes that a graph works out by arithmetic, as PyTorch's exporter does after a convolution."""
        shape, kinds = self[node.output[0]], [self._element_type(name) for name in (node.output[0], *node.input[:1])]
        if kinds[0] in TYPES and shape in (Shape(()), Shape((1,))):
            self.integers.follow_number(node, of_booleans=kinds[1:] == [TensorProto.BOOL])
        if is_op(node, "Reshape") and len(node.input) == 2 and always_runs and not shape.stem:
            self.integers.learn(node.input[1], shape.dims)

    def _element_type(self, name: str) -> int:
        return self._types.get(name, TypeProto()).tensor_type.elem_type

    def _ask(self, op: Op, node: NodeProto) -> None:
        """Take a MixQ node's shapes from its op. An output with its first input's rows needs no rank."""
        given, options = {role: self[name] for role, name in zip(op.inputs, node.input, strict=False)}, attributes(node)
        if len(given) < len(op.inputs) or op.options.keys() - options.keys():
            return  # Whatever reads a damaged node's parts refuses it.
        first, first_axes = given[op.inputs[0]], op.schema.inputs[0].shape
        found = op.output_shapes({role: shape.dims for role, shape in given.items() if not shape.stem}, options)
        for tensor, name in zip(op.schema.outputs, node.output, strict=False):
            dims = found[tensor.name]
            if tensor.shape == first_axes:
                self[name] = first
            elif None not in dims:
                self[name] = Shape(tuple(dims))
            elif dims[-1] is not None:
                self[name] = (first if tensor.shape[:-1] == first_axes[:-1] else self._declared(name)).with_width(
                    dims[-1]
                )

    def _by_rows(self, node: NodeProto, inputs: list[Shape]) -> Shape | None:
        """Apply the rules that need no rank."""
        if is_op(node, *_PRESERVING):
            return inputs[0]
        if is_op(node, *_BROADCASTING):
            return self._broadcast(inputs, node.output[0])
        if (node.domain, node.op_type) == (MICROSOFT, "RotaryEmbedding"):
            return inputs[0]
        if node.domain == MICROSOFT and node.op_type in ("GroupQueryAttention", "PagedAttention"):
            return inputs[0] if any(node.input[1:2]) else inputs[0].with_width(self._width_of_queries(node))
        if is_op(node, "MatMul") and len(inputs[1].dims) == 2:
            return inputs[0].with_width(inputs[1].dims[1])
        if is_op(node, "ReduceMean") and self.reduces_last_axis(node):
            return inputs[0].with_width(1)
        return None

    def _width_of_queries(self, node: NodeProto) -> Dim:
        """Return the width of the queries in such attention's packed input, which is that of its output."""
        options, packed = attributes(node), self.width(node.input[0])
        heads, kv_heads = options.get("num_heads", 0), options.get("kv_num_heads", 0)
        if packed and min(heads, kv_heads) > 0:
            return int(packed // (heads + 2 * kv_heads) * heads)
        return self._declared(node.output[0]).dims[-1]

    def reduces_last_axis(self, node: NodeProto) -> bool:
        """Return whether a reduction takes that axis alone, and keeps it."""
        axes, keeps = self.reduced_axes(node), attributes(node).get("keepdims", 1)
        return bool(keeps) and len(axes) == 1 and self.is_last_axis(axes[0], node.input[0])

    def reduced_axes(self, node: NodeProto) -> Sequence[int]:
        """Return the axes that a reduction names, if they are known."""
        return (self.integers.numbers(node.input[1]) if node.input[1:] else attributes(node).get("axes")) or ()

    def _broadcast(self, inputs: Sequence[Shape], result: str) -> Shape:
        axes = zip_longest(*(reversed(shape.dims) for shape in inputs), fillvalue=1)
        dims = tuple(map(self.sizes.broadcast, axes))[::-1]
        if not (stems := {shape.stem for shape in inputs if shape.stem}):
            return Shape(dims)
        if len(stems) == len(dims) == 1:
            return Shape(dims, stems.pop())
        return self._declared(result).with_width(dims[-1])

    def _by_axes(self, node: NodeProto, inputs: list[Shape]) -> Mapping[str, _Dims]:
        """Return the dimensions of a node's outputs, with None for each that isn't known."""
        if is_op(node, "Reshape") and len(inputs) == 2 and (target := self._target(node.input[1])) is not None:
            return {node.output[0]: self._reshaped(inputs[0], target, attributes(node).get("allowzero", 0))}
        if is_op(node, "ConstantOfShape") and (target := self._target(node.input[0])) is not None:
            return {node.output[0]: target}
        if is_op(node, "Range"):
            start, limit, step = map(self.integers.get, node.input)
            terms = self.integers.terms_of(node.input[1])
            if limit and (start, step) == ((0,), (1,)):
                if terms:  # A Concat of a cache and the new tokens then gets the same size.
                    (length,) = self._declared(node.output[0]).dims or [self.sizes.symbol((node.output[0], 0))]
                    self.sizes.name_sum(terms, length)
                return {node.output[0]: self.integers.get(node.input[1]) or limit}
            if start and start[0] in terms and step == (1,):
                return {node.output[0]: [terms[1 - terms.index(start[0])]]}
        if not is_op(node, node.op_type) or any(shape.stem for shape in inputs):
            return {}
        if is_op(node, "MatMul") and min(len(shape.dims) for shape in inputs) > 1:
            batch = self._broadcast([Shape(shape.dims[:-2]) for shape in inputs], node.output[0])
            return {node.output[0]: (*batch.dims, inputs[0].dims[-2], inputs[1].dims[-1])}
        if is_op(node, "Expand") and (target := self._target(node.input[1])) is not None:
            wanted = [self.sizes.symbol((node.input[1], i)) if dim is None else dim for i, dim in enumerate(target)]
            return {node.output[0]: self._broadcast([inputs[0], Shape(tuple(wanted))], node.output[0]).dims}
        if is_op(node, "Flatten"):
            old, axis = inputs[0].dims, attributes(node).get("axis", 1)
            return {node.output[0]: [self.sizes.product(part) for part in (old[:axis], old[axis:])]}
        if is_op(node, "Tile") and (counts := self.integers.get(node.input[1])):
            pairs = zip(inputs[0].dims, counts, strict=False)
            return {node.output[0]: [None if count is None else self.sizes.product([d, count]) for d, count in pairs]}
        if is_op(node, "Slice") and (sliced := self._sliced(node, inputs[0].dims)):
            return {node.output[0]: sliced}
        if is_op(node, "Split") and inputs[1:] and len(parts := self._target(node.input[1]) or ()) == len(node.output):
            axis = attributes(node).get("axis", 0)
            return {name: _with(inputs[0].dims, axis, part) for name, part in zip(node.output, parts, strict=True)}
        if is_op(node, "Conv") and len(inputs) > 1 and _keeps_size(node, inputs[1].dims[2:]):
            return {node.output[0]: _with(inputs[0].dims, 1, inputs[1].dims[0])}
        is_plain = not attributes(node).keys() & {"axes", "keep_aspect_ratio_policy"}
        if is_op(node, "Resize") and len(node.input) == 4 and is_plain and (target := self.integers.get(node.input[3])):
            return {node.output[0]: target}
        return self._by_onnx(node)

    def _sliced(self, node: NodeProto, dims: Sequence[Dim]) -> _Dims | None:
        """Return the dimensions of x[:, :n], by which models take their positions, of x[:, n:] or of x[:, -1:]."""
        axes = self.integers.numbers(node.input[3]) if node.input[3:] else None
        if not axes or any(axis not in range(-len(dims), len(dims)) for axis in axes):
            return None
        axis, start, end = self.integers.run_of(node) or (axes[0], None, None)
        whole = dims[axis]
        takes_rest = end == whole or (isinstance(end, int) and end >= PAST_ANY_END)
        if start == 0 and isinstance(end, str):
            is_term = self.sizes.difference(whole, end) is not None
            return _with(dims, axis, end if is_term else self.sizes.at_most(end, whole))
        if takes_rest and isinstance(start, str):
            return _with(dims, axis, self.sizes.difference(whole, start))
        if takes_rest and start == -1 and isinstance(whole, str) and not self._recorded(node.output[0], axis):
            return _with(dims, axis, self.sizes.at_most(whole, 1))
        if all(map(self.integers.numbers, filter(None, node.input[1:]))):
            return None  # ONNX works this one out.
        return [None if {i, i - len(dims)} & set(axes) else dim for i, dim in enumerate(dims)]

    def _target(self, name: str) -> _Dims | None:
        """Return the shape that a vector holds, if at least its length is known."""
        if (elements := self.integers.get(name)) is not None:
            return elements
        length = self.width(name)
        return None if length is None or length > _HIGHEST_RANK else [None] * length

    def _reshaped(self, source: Shape, target: _Dims, allow_zero: bool) -> _Dims:
        copied = dict(enumerate(() if source.stem else source.dims))
        dims = [copied.get(axis) if dim == 0 and not allow_zero else dim for axis, dim in enumerate(target)]
        given = [dim for dim in dims if dim is not None and dim != -1]
        rest = self.sizes.quotient(source.dims, given) if len(given) == len(dims) - 1 and not source.stem else None
        return [rest if dim in (None, -1) else dim for dim in dims]

    def _by_onnx(self, node: NodeProto) -> Mapping[str, _Dims]:
        names = [name for name in node.input if name]
        elements = {name: self._element_type(name) for name in names}
        if not all(elements.values()):
            return {}
        types = {name: helper.make_tensor_type_proto(elements[name], self[name].dims) for name in names}
        data = {
            name: helper.make_tensor(name, elements[name], [len(numbers)] * len(self[name].dims), numbers)
            for name in names
            if elements[name] in TYPES and (numbers := self.integers.numbers(name)) is not None
            if self.rank(name) == 1 or (self.rank(name), len(numbers)) == (0, 1)
        }
        try:
            found = shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self._opset), node, types, data
            )
        except (shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError):
            return {}  # as for ONNX Runtime's own ops in the standard domain
        shapes = {name: declared_dims(kind) for name, kind in found.items() if rank(kind) is not None}
        return {name: [None if dim == "" else dim for dim in dims] for name, dims in shapes.items()}


def _with(dims: _Dims, axis: int, dim: Dim | None) -> _Dims:
    return [dim if axis in (i, i - len(dims)) else other for i, other in enumerate(dims)]


def _keeps_size(conv: NodeProto, kernel: Sequence[Dim]) -> bool:
    """Return whether a convolution's padding makes up for its kernel, so that the picture keeps its size."""
    options, axes = attributes(conv), len(kernel)
    pads = options.get("pads", [0] * 2 * axes)
    is_dense = {*options.get("strides", ()), *options.get("dilations", ())} <= {1}
    return is_dense and axes > 0 and list(kernel) == [sum(pads[axis::axes]) + 1 for axis in range(axes)]

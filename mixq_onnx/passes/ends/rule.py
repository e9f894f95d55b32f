"""What the rules at a model's ends share: trying the latest nodes first, and putting one MixQ node in their place."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from mixq_onnx.graph.model import FLOATS, dtype_of
from mixq_onnx.graph.schemas import element_types
from mixq_onnx.graph.widen import uses_type
from mixq_onnx.ops import Op
from mixq_onnx.ops.builder import Builder
from mixq_onnx.ops.norm import WIDEST
from mixq_onnx.ops.results import Results, WideningOp
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.patterns import Captures, Pattern, View
from mixq_onnx.passes.rule import Rule, key_of


class Place(NamedTuple):
    """A place is a node at whose output a rule's pattern fits."""

    view: View
    captures: Captures

    @property
    def result(self) -> str:
        return self.view.beside.output[0]


class Plan(NamedTuple):
    op: Op
    dtype: int
    inputs: Mapping[str, str | np.ndarray]
    """By role, a value or an array to store."""
    options: Mapping[str, float]
    nodes: Sequence[NodeProto]
    """Those that it replaces."""
    squeezed: int | None = None
    """An axis of size 1 that the first input has to lose."""


@dataclass
class EndRule(Rule[Place, Plan]):
    """A pattern that ends later takes in more, so the nodes are tried from the last to the first."""

    pattern: ClassVar[Pattern]
    last_ops: ClassVar[tuple[str, ...]]
    """The ops with which the pattern can end."""
    _taken: set[str] = field(default_factory=set, init=False)

    def find(self) -> Iterator[Place]:
        for node in reversed(list(self.editor.nodes("Cast", "CastLike", "Identity", *self.last_ops))):
            result = node.output[0]
            if result in self.editor.constants or result not in self._types:
                continue
            view = View(self.editor, node, self._precision, self.editor.shapes.width(result) or 1)
            if self._taken.isdisjoint(view.forms(result)) and (captures := view.match(self.pattern, result)):
                yield Place(view, captures)

    def keys(self, place: Place) -> list[str]:
        return [key_of(place.view.producer(place.result))]

    def replace(self, place: Place, plan: Plan) -> str:
        """Let the new node make every form of the result that is needed, so that the old nodes are left unused."""
        editor, (view, _), (key,), op = self.editor, place, self.keys(place), plan.op
        forms = [name for name in view.forms(place.result) if name == place.result or self._is_read(name, plan)]
        wanted = {name: self._types[name] for name in forms}
        if isinstance(op, WideningOp):
            op = replace(op, results=_results_for({*wanted.values()}, plan.dtype))
        b, types = editor.builder(key), op.input_types(plan.dtype)
        inputs = [self._input(b, f"{key}.{role}", plan.inputs[role], types[role]) for role in op.inputs]
        if plan.squeezed is not None:
            inputs[0] = b("Squeeze", inputs[0], [plan.squeezed])
        b.several(len(op.outputs), op.name, *inputs, name=key, **op.attributes(plan.options, dtype_of(plan.dtype)))
        _name_results(b, list(op.output_types(plan.dtype).values()), wanted)
        editor.freeze(name for node in plan.nodes for name in node.input)
        editor.replace(view.producer(place.result), b.nodes)
        self._taken.update(name for node in plan.nodes for name in node.output)
        return op.name

    def _is_read(self, name: str, plan: Plan) -> bool:
        """Return whether a node that stays reads a value, if only its shape."""
        flow, inside = self.editor.flow, {node.output[0] for node in plan.nodes}
        return name in flow.graph_outputs or any(node.output[0] not in inside for node in flow.readers[name])

    def _input(self, b: Builder, stem: str, given: str | np.ndarray, element_type: int) -> str:
        if isinstance(given, np.ndarray):
            return self.editor.store(stem, given.astype(dtype_of(element_type)))
        return given if self.editor.element_type(given) == element_type else b("Cast", given, to=element_type)

    @cached_property
    def _types(self) -> Mapping[str, int]:
        return element_types(self.editor.model, self.editor.types)

    @cached_property
    def _precision(self) -> int:
        is_bf16 = uses_type(self.editor.model.proto, TensorProto.BFLOAT16)
        return TensorProto.BFLOAT16 if is_bf16 else TensorProto.FLOAT16


def _results_for(wanted: set[int], dtype: int) -> Results:
    if dtype == TensorProto.FLOAT or TensorProto.FLOAT not in wanted:
        return "y"
    return "wide" if len(wanted) == 1 else "both"


def _name_results(b: Builder, types: Sequence[int], wanted: Mapping[str, int]) -> None:
    """Give the last node's outputs, of these types, the wanted values' names. Any other value is a Cast of one."""
    node = b.nodes[-1]
    for number, element_type in enumerate(types):
        node.output[number] = next((name for name in wanted if wanted[name] == element_type), node.output[number])
    for name in [name for name in wanted if name not in node.output]:
        source = node.output[types.index(wanted[name]) if wanted[name] in types else -1]
        b("Cast", source, outputs=[name], to=wanted[name])


def checked_width(view: View, name: str) -> int:
    """Return the width of a value whose rows the kernels can take, or decline it."""
    width = view.editor.shapes.width(name)
    if not width or width % 8 or width > WIDEST:
        raise Declined(f"its width is not a fixed multiple of 8, up to {WIDEST}")
    if view.editor.element_type(name) not in FLOATS:
        raise Declined("it is not fp16, bf16 or fp32")
    return width


def narrowest_form(view: View, name: str) -> str:
    """Return the earliest form of a value in 16 bits, or else its earliest."""
    return next((x for x in view.forms(name)[::-1] if view.editor.element_type(x) == view.precision), view.origin(name))

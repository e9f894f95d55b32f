"""This module proves that nothing reads a padded position into a real one, so that it may hold anything.

The proof walks the graph from the mask and from the packed values, and knows of each value that they reach where its
batch and its tokens lie. A value may be wrong at padding until a node multiplies it by the mask, replaces it there, or
hides it from a Softmax. Until then every node must carry both axes.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto, TensorProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import FLOATS, dtype_of
from mixq_onnx.graph.walk import attributes, is_op, subgraphs
from mixq_onnx.ops import Attention
from mixq_onnx.passes.attention.axes import COPYING, Place, carried, reduced_axes, whole_axis
from mixq_onnx.passes.attention.axis_origins import Origins
from mixq_onnx.passes.attention.block import Unproved
from mixq_onnx.passes.attention.expression_reader import ExpressionReader
from mixq_onnx.passes.attention.expressions import ELEMENTWISE
from mixq_onnx.passes.attention.intervals import SCORES, ZERO, Range, applied
from mixq_onnx.passes.attention.mask_inputs import PaddingMask
from mixq_onnx.passes.attention.options import AttentionOptions
from mixq_onnx.passes.base import Declined

_Places = tuple[Place | None, Place | None]
"""Those of the batch and of the tokens. None for an axis of size 1."""

_POSITIVE_OPERAND = {"Div": 1, "Reciprocal": 0, "Log": 0, "Sqrt": 0, "Pow": 0}
"""The operand that makes an op give NaN or infinity unless it is positive."""
_NOT_HIDDEN = "a later block doesn't hide the same padding"


@dataclass(frozen=True)
class _Fact:
    """What is known of a value that has a position for each token."""

    places: _Places
    padded: Range = SCORES
    """Its elements at padding, with the padding removed or not."""
    real: Range = SCORES
    differs: bool = True
    """Whether it may differ from the source at padding."""
    finite: bool = True
    """Whether it is sure to hold no NaN at padding, which a factor of 0 would keep."""

    is_float_mask: bool = False
    """Whether it is a copy of a float mask, which may be anything but 0 at the real tokens."""

    @property
    def hides_padding(self) -> bool:
        return self.finite and self.padded.is_far_below(self.real)


class Leaks:
    """This proves for one mask that no padded position reaches a real one."""

    def __init__(
        self,
        editor: Editor,
        origins: Origins,
        mask: PaddingMask,
        blocks: list[str],
        options: AttentionOptions,
        *,
        keeps_first_token: bool,
    ) -> None:
        """`blocks` has the outputs of the attention nodes to be packed, in the order of the graph."""
        self._editor, self._origins, self._reader = editor, origins, ExpressionReader(editor, None)
        self._blocks, self._options, self._keeps_first_token = blocks, options, keeps_first_token
        rank = len(editor.shapes[mask.name].dims)
        places = whole_axis(editor, mask.name, 0) if rank > 1 else None, whole_axis(editor, mask.name, -1)
        is_float = editor.element_type(mask.name) in (*FLOATS, TensorProto.DOUBLE)
        real = Range(-np.inf, np.inf) if is_float else Range.of(mask.real)
        self._facts = {mask.name: _Fact(places, Range.of(1 - mask.real), real, differs=False, is_float_mask=is_float)}
        self._tokens = origins.of_axis(blocks[0], 1) | {(mask.name, rank - 1)}
        self._walk(())

    def repeats_the_mask(self, name: str) -> bool:
        """Return whether a value has one number at padding and another at the real tokens."""
        return (fact := self._facts.get(name)) is not None and fact.padded.is_point and fact.real.is_point

    def check(self, zeroed: Collection[str]) -> None:
        """Decline unless the real tokens' results stay as they are when these values become 0 at padding."""
        self._walk(zeroed)

    def _walk(self, zeroed: Collection[str]) -> None:
        for node in self._editor.nodes():
            known = {index: self._facts[name] for index, name in enumerate(node.input) if name in self._facts}
            if is_op(node, "Shape", "Size", "CastLike"):
                known.pop(len(node.input) - 1, None)
            for output in filter(None, node.output):
                if output in self._blocks and output in zeroed:
                    fact: _Fact | None = known.get(0)
                else:
                    fact = self._after(node, output, known) if known else None
                if output in zeroed:
                    fact = self._zeroed(node, output, fact)
                self._record(node, output, fact)
            for value in (value for body in subgraphs(node) for value in body.output):
                self._record(node, value.name, self._facts.get(value.name))

    def _record(self, node: NodeProto, name: str, fact: _Fact | None) -> None:
        if not fact:
            self._facts.pop(name, None)
            return
        self._facts[name] = fact
        if not fact.differs:
            return
        if self._options.keep_outputs and name in self._editor.flow.graph_outputs:
            raise Unproved(f"'{name}' has a result for each padded position")
        if (tokens := fact.places[1]) and not self._origins.places(name).get(tokens, frozenset()) <= self._tokens:
            raise Unproved(f"a {node.op_type} lines its tokens up with those of another sequence")
        for outer in self._editor.flow.leaves_as[name]:
            owner = self._editor.flow.producer[outer]
            if not is_op(owner, "If") or self._editor.shapes[outer].stem:
                raise Unproved(f"its result leaves the body of a {owner.op_type}")
            places = self._moved(fact.places, name, outer)
            if (other := self._facts.get(outer)) and other.places != places:
                raise self._leak(owner)
            self._record(owner, outer, _Fact(places, finite=fact.finite and (not other or other.finite)))

    def _moved(self, places: _Places, name: str, outer: str) -> _Places:
        """Return the places of a branch's output in the output of its If, whose sizes have symbols of their own."""
        batch, tokens = (
            whole_axis(self._editor, outer, place.axis)
            if place and place == whole_axis(self._editor, name, place.axis)
            else place
            for place in places
        )
        return batch, tokens

    def _zeroed(self, node: NodeProto, name: str, fact: _Fact | None) -> _Fact:
        """Return the fact of a value that is computed for the real tokens alone."""
        editor = self._editor
        if editor.shapes.rank(name) == 3:
            places = whole_axis(editor, name, 0), whole_axis(editor, name, 1)
        else:
            batch, length = editor.shapes[self._blocks[0]].dims[:2]
            places = (None if batch == 1 else Place(0, batch, length)), (None if length == 1 else Place(0, length))
        if fact and fact.differs and fact.places != places:
            raise self._leak(node)
        is_zero = fact and fact.places == places and fact.padded == ZERO and name not in self._blocks
        return fact if fact and is_zero else _Fact(places)

    def _after(self, node: NodeProto, output: str, known: dict[int, _Fact]) -> _Fact | None:
        """Return the fact of a node's output, or None if it is the source's and tells nothing of the mask."""
        wrong = [index for index, fact in known.items() if fact.differs]
        if wrong and (Attention.named(node.op_type) or is_op(node, "Attention")):
            return self._after_attention(node, output, known, wrong)
        if wrong and self._leaves_out_padding(node, known, wrong):
            return None
        if wrong and is_op(node, "Softmax") and self._is_over_tokens(node, known[0]) and known[0].hides_padding:
            return _Fact(known[0].places, ZERO, Range(0, 1), differs=False)
        moved = {index: self._carried(node, index, output, fact) for index, fact in known.items()}
        places = {moved[index] for index in wrong or known}
        if len(places) > 1 or (found := places.pop()) is None:
            if wrong:
                raise self._leak(node)
            return None
        aligned = {index: fact for index, fact in known.items() if moved[index] == found}
        if is_op(node, *COPYING) and list(known) == [0]:
            return replace(known[0], places=found)
        if not is_op(node, *ELEMENTWISE, "Cast", "CastLike", "Clip"):
            safe = self._is_safe(node, aligned)
            return _Fact(found, finite=safe and all(known[index].finite for index in wrong)) if wrong else None
        return self._after_arithmetic(node, found, aligned)

    def _after_arithmetic(self, node: NodeProto, places: _Places, aligned: dict[int, _Fact]) -> _Fact | None:
        padded = self._range(node, {index: fact.padded for index, fact in aligned.items()})
        real = self._range(node, {index: self._real_for(node, fact) for index, fact in aligned.items()})
        read = list(aligned.values())
        if is_op(node, "Where") and 0 in aligned and not aligned[0].differs and aligned[0].padded.is_point:
            read = [aligned[index] for index in [2 - int(aligned[0].padded.low)] if index in aligned]
        differs = any(fact.differs for fact in read)
        finite = all(fact.finite for fact in read) and (not differs or self._is_safe(node, aligned))
        if not differs and not padded.is_point:
            return None
        return _Fact(places, padded, real, differs and not (finite and padded.is_point), finite)

    def _real_for(self, node: NodeProto, fact: _Fact) -> Range:
        """Return an operand's range at the real tokens. A node that tests a float mask for 0 takes them all for 1."""
        if not fact.is_float_mask:
            return fact.real
        is_cast = is_op(node, "Cast") and attributes(node)["to"] == TensorProto.BOOL
        is_test = is_cast or (is_op(node, "Equal") and ZERO in map(self._reader.known_range, node.input))
        return Range.of(1) if is_test else fact.real

    def _range(self, node: NodeProto, given: dict[int, Range]) -> Range:
        """Return the range of an elementwise node's output, from those of some of its inputs."""
        editor = self._editor
        if not all(editor.element_type(name) for name in (*node.input, *node.output) if name):
            return Range(-np.inf, np.inf)
        operands, dtype = {}, dtype_of(editor.element_type(node.output[0]))
        for index, name in enumerate(node.input):
            if name:
                kind = dtype_of(editor.element_type(name))
                found = given.get(index) or self._reader.known_range(name)
                is_bounded = found and (found.is_point or kind.kind not in "biu")  # SCORES speaks only of floats
                operands[index] = found if found and is_bounded else Range.of_type(kind), kind
        if is_op(node, "Cast", "CastLike"):
            return applied("Cast", [operands[0]], dtype, to=editor.element_type(node.output[0]))
        if not is_op(node, "Clip", "Min", "Max"):
            return applied(node.op_type, list(operands.values()), dtype)
        result = operands.pop(0)[0]
        for index, operand in operands.items():
            op = ("Max", "Min")[index - 1] if node.op_type == "Clip" else node.op_type
            result = applied(op, [(result, dtype), operand], dtype)
        return result

    def _is_safe(self, node: NodeProto, aligned: dict[int, _Fact]) -> bool:
        """Return whether the node gives finite results for whatever its inputs may hold at padding."""
        if not is_op(node, *_POSITIVE_OPERAND) or not (fact := aligned.get(_POSITIVE_OPERAND[node.op_type])):
            return True
        is_square = node.op_type == "Pow" and self._reader.known_range(node.input[1]) == Range.of(2)
        return is_square or not fact.differs or fact.padded.low > 0

    def _leaves_out_padding(self, node: NodeProto, known: dict[int, _Fact], wrong: list[int]) -> bool:
        """Return whether the node takes the token axis away in a manner that gives padding no part in the result."""
        fact = known[wrong[0]]
        if is_op(node, "ReduceMax") and wrong == [0] and fact.hides_padding:
            return bool(fact.places[1] and fact.places[1].axis in (reduced_axes(self._editor, node) or ()))
        if is_op(node, "MatMul", "Einsum") and len(known) == len(node.input) == 2 and len(wrong) == 1:
            weights = known[1 - wrong[0]]
            return fact.finite and weights.padded == ZERO and self._sums_over_tokens(node, known)
        return self._keeps_first_token and wrong == [0] and self._takes_first_token(node)

    def _sums_over_tokens(self, node: NodeProto, known: dict[int, _Fact]) -> bool:
        """Return whether a product pairs each token with itself in its two operands, and sums over the tokens."""
        editor, batches, labels = self._editor, set(), set()
        for index, (batch, tokens) in ((index, fact.places) for index, fact in known.items()):
            name = node.input[index]
            if not tokens or tokens != whole_axis(editor, name, tokens.axis):
                return False
            if carried(editor, node, index, node.output[0], tokens):
                return False
            if batch and not carried(editor, node, index, node.output[0], batch):
                return False
            batches.add(batch and carried(editor, node, index, node.output[0], batch))
            if is_op(node, "Einsum"):
                equation = attributes(node)["equation"].decode().replace(" ", "")
                if "." in equation or "->" not in equation:
                    return False
                labels.add(equation.split("->")[0].split(",")[index][tokens.axis])
        return len(batches) == 1 and len(labels) <= 1 and not editor.shapes[node.output[0]].stem

    def _takes_first_token(self, node: NodeProto) -> bool:
        fact, integers = self._facts.get(node.input[0]), self._editor.shapes.integers
        if not fact or not (tokens := fact.places[1]) or tokens != whole_axis(self._editor, node.input[0], tokens.axis):
            return False
        axes = tokens.axis, tokens.axis - len(self._editor.shapes[node.input[0]].dims)
        if is_op(node, "Gather"):
            return attributes(node).get("axis", 0) in axes and integers.numbers(node.input[1]) == (0,)
        return is_op(node, "Slice") and integers.run_of(node) in [(axis, 0, 1) for axis in axes]

    def _is_over_tokens(self, softmax: NodeProto, fact: _Fact) -> bool:
        return fact.places[1] == whole_axis(self._editor, softmax.input[0], attributes(softmax).get("axis", -1))

    def _after_attention(self, node: NodeProto, output: str, known: dict[int, _Fact], wrong: list[int]) -> _Fact | None:
        """Wrong keys must be hidden by the bias. Wrong queries give wrong rows."""
        editor, op = self._editor, Attention.named(node.op_type)
        if not op or op.layout == "varlen" or not all(editor.shapes.rank(name) for name in node.input):
            raise Declined(_NOT_HIDDEN)
        operands = 3 if op.layout == "separate" else 1
        for index in wrong:
            name, fact = node.input[index], known[index]
            if index >= operands or fact.places != (whole_axis(editor, name, 0), whole_axis(editor, name, -2)):
                raise self._leak(node)
        if any(index or op.layout == "packed" for index in wrong):
            bias, name = known.get(operands), node.input[operands if op.mask else 0]
            hides = op.mask == "bias" and bias and bias.hides_padding and all(known[index].finite for index in wrong)
            if not hides or not bias or bias.places != (whole_axis(editor, name, 0), whole_axis(editor, name, -1)):
                raise Declined(_NOT_HIDDEN)
            if attributes(node)["causal"] and op.layout == "separate" and not self._options.right_padded:
                raise Unproved("a later block may leave a query nothing but padding to see")
        if 0 not in wrong:
            return None
        return _Fact((whole_axis(editor, output, 0), whole_axis(editor, output, 1)), finite=known[0].finite)

    def _carried(self, node: NodeProto, index: int, output: str, fact: _Fact) -> _Places | None:
        batch, tokens = (place and carried(self._editor, node, index, output, place) for place in fact.places)
        is_lost = (fact.places[0] and not batch) or (fact.places[1] and not tokens)
        return None if is_lost or any(subgraphs(node)) else (batch, tokens)

    def _leak(self, node: NodeProto) -> Declined:
        """Return the reason for a node that may read padding into a real position."""
        if self._reaches_a_block(node):
            return Declined(f"a {node.op_type} between its blocks may mix padding into real tokens")
        if self._takes_first_token(node):
            return Unproved(f"a {node.op_type} takes the first token, which only --right-padded promises to be real")
        return Unproved(f"a {node.op_type} after its blocks may read padding into real results")

    def _reaches_a_block(self, start: NodeProto) -> bool:
        reached = set(start.output)
        for node in self._editor.nodes():
            if not reached.isdisjoint(filter(None, node.input)) and not is_op(node, "Shape"):
                reached.update(node.output)
        return not reached.isdisjoint(self._blocks)

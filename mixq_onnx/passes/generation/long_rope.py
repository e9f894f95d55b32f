"""These passes take the control flow out of RoPE that has other frequencies for long texts, as Phi's has.

The two tables are stored one after the other, and the positions choose between them on the GPU.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from mixq_onnx.data.roles import Role, role_of
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import attributes
from mixq_onnx.ops.cached_attention import GROUPED, in_order, operands_of
from mixq_onnx.ops.steps import SwitchedPositions
from mixq_onnx.passes.attention.rule import AttentionRule
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.generation.steps import Tokens
from mixq_onnx.passes.patterns import View, constant, node, value
from mixq_onnx.support.scratch import Scratch

_MASK_IS_LONG = node("Greater", node("Gather", node("Shape", value("mask"), start=0), 1), constant("limit"))
_LENGTH = node("ReduceMax", value("positions")).where(lambda view, name: view.editor.shapes.rank(name) == 0) + 1
_CHOICE = node("Where", node("Greater", _LENGTH, constant("limit")), value("long"), value("short"))
_TABLES = "cos", "sin"


class Switch(NamedTuple):
    """Texts of up to `limit` tokens get the short frequencies."""

    limit: int
    short: np.ndarray
    long: np.ndarray


def take_switch(editor: Editor) -> Switch | None:
    """Give an export's RoPE its frequencies for long texts, and return the choice that it made, if it made one."""
    for where in editor.nodes("Where"):
        found = View(editor, where).match(_CHOICE, where.output[0])
        if not found or found["positions"] in editor.flow.producer or role_of(found["positions"]) is not Role.POSITIONS:
            continue
        short, long = (editor.fixed_value(found[name], 2**10) for name in ("short", "long"))
        if short is not None and long is not None and short.shape == long.shape:
            editor.reroute(where.output[0], found["long"])
            return Switch(int(found["limit"][0]), short, long)
    return None


def switch_limits(model: Model) -> set[int]:
    """Return the lengths after which a converted decoder changes its tables."""
    return {attributes(each)["limit"] for each in model.proto.graph.node if SwitchedPositions.named(each.op_type)}


class _Choice(NamedTuple):
    limit: int
    tables: dict[str, tuple[str, str]]
    """The constants for short and for long texts, by the node's input."""


@dataclass
class StackTables(AttentionRule[_Choice]):
    """This replaces the If with which GenAI's builder chooses the tables of GroupQueryAttention."""

    tokens: Tokens
    _scratch: Scratch = field(default_factory=lambda: Scratch(None), init=False)

    kind = "choice of RoPE's tables"

    def find(self) -> Iterator[NodeProto]:
        for found in self.editor.nodes():
            if found.op_type == GROUPED and self.editor.made_by(operands_of(found)["cos"], found, "If"):
                yield found

    def check(self, found: NodeProto) -> _Choice:
        editor, given = self.editor, operands_of(found)
        choice = editor.flow.producer[given["cos"]]
        test = View(editor, found).match(_MASK_IS_LONG, choice.input[0])
        if not test or test["mask"] != self.tokens.mask.name or given["sin"] not in choice.output:
            raise Declined("it doesn't go by the length of the mask")
        if given["position_ids"] or given["real_tokens"]:
            raise Declined("attention has positions of its own")
        branches = [attributes(choice)[f"{side}_branch"].output for side in ("else", "then")]
        places = {role: list(choice.output).index(given[role]) for role in _TABLES}
        tables = {role: (branches[0][place].name, branches[1][place].name) for role, place in places.items()}
        if not all(name in editor.constants for pair in tables.values() for name in pair):
            raise Declined("its tables are not constants")
        if any(editor.constants.describe(short)[0][0] < test["limit"][0] for short, _ in tables.values()):
            raise Declined("its tables for short texts end before the long ones begin")
        return _Choice(int(test["limit"][0]), tables)

    def replace(self, found: NodeProto, choice: _Choice) -> str:
        editor, given = self.editor, operands_of(found)
        for role, names in choice.tables.items():
            short, long = (editor.constants[name].read() for name in names)
            given[role] = editor.store_weight(role, np.concatenate([short[: choice.limit], long]), self._scratch)
        given["position_ids"] = self._writer.write(self.tokens.switched_positions(editor, choice.limit), found)
        found.input[:] = in_order(GROUPED, given)
        return found.op_type

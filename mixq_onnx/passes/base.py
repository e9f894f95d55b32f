"""This module says what a pass is, and runs a list of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model


class Declined(Exception):
    """A pass raises this, before it edits anything, with the reason why a match stays as it is."""

    def __init__(self, reason: str, cure: str | None = None) -> None:
        """`cure` is what a user can do about it, if anything."""
        super().__init__(reason)
        self.cure = cure


@dataclass(frozen=True)
class Match:
    """A match is one place where a pass found its pattern."""

    key: str
    """The name of the layer or node at which it was found."""
    op_type: str | None
    """The op that it became, or None if it was declined."""
    reason: str | None = None
    kind: str = field(kw_only=True)
    """What was found, such as "norm"."""
    cure: str | None = field(default=None, kw_only=True, repr=False)


M = TypeVar("M", bound=Match, covariant=True)

Pass = Callable[[Editor], Iterable[M]]
"""A pass edits the model, and yields every match that it rewrote or declined."""


class Outcome(NamedTuple, Generic[M]):
    model: Model
    matches: tuple[M, ...] = ()
    notes: tuple[str, ...] = ()


Rewrite = Callable[[Model], Outcome[Match]]


def run_passes(
    source: Model, converted: Model, passes: Sequence[Pass[M]], preparing: Sequence[Pass[M]] = ()
) -> Outcome[M]:
    """Run the passes on `converted`, which is the source in the opset that they need.

    The `preparing` ones come first, and only clear the way. If no other rewrites anything, the source itself is kept.
    """
    editor, matches, changed = Editor(converted), [], False
    for run in (*preparing, *passes):
        found = list(run(editor))
        editor.settle()
        matches += found
        changed |= run in passes and any(match.op_type for match in found)
    return Outcome(editor.finish() if changed else source, tuple(matches))

"""A rule is a pass in three steps: find a pattern, check that the graph proves the rewrite right, and replace it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.passes.base import Declined, Match

Found = TypeVar("Found")
Checked = TypeVar("Checked")


@dataclass
class Rule(ABC, Generic[Found, Checked]):
    """A subclass is a `Pass`: it is called with an editor, and iterating over the result runs it."""

    editor: Editor

    kind: ClassVar[str]
    """What it finds, as `mixq inspect` calls it."""
    checks_all_first: ClassVar[bool] = False
    """Whether every check comes before the first edit. Otherwise each place is seen as the earlier ones left it."""

    @abstractmethod
    def find(self) -> Iterable[Found]:
        """Yield each place that has the pattern, or comes so near that a user would ask why it stays."""

    @abstractmethod
    def check(self, found: Found) -> Checked:
        """Raise `Declined` with the reason why the place stays, or return what `replace` needs. Edit nothing."""

    @abstractmethod
    def replace(self, found: Found, checked: Checked) -> str:
        """Edit the graph, and return the op type that the place now has."""

    @abstractmethod
    def keys(self, found: Found) -> list[str]:
        """Return the names under which a place is reported."""

    def kind_of(self, found: Found) -> str:
        return self.kind

    def __iter__(self) -> Iterator[Match]:
        verdicts = ((found, self._verdict(found)) for found in self.find())
        for found, verdict in list(verdicts) if self.checks_all_first else verdicts:
            keys, kind = self.keys(found), self.kind_of(found)  # An edit may rename the place.
            if isinstance(verdict, Declined):
                yield from (Match(key, None, str(verdict), kind=kind, cure=verdict.cure) for key in keys)
            else:
                op_type = self.replace(found, verdict)
                yield from (Match(key, op_type, kind=kind) for key in keys)

    def _verdict(self, found: Found) -> Checked | Declined:
        try:
            return self.check(found)
        except Declined as reason:
            return reason


class NodeRule(Rule[NodeProto, Checked]):
    """This is a rule whose places are single nodes."""

    def keys(self, found: NodeProto) -> list[str]:
        return [key_of(found)]


def key_of(node: NodeProto) -> str:
    return node.name or node.output[0]

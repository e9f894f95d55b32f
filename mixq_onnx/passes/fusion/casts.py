"""This pass bypasses casts of a float to its own type, with which an fp32 RMSNorm is often exported."""

from collections.abc import Iterator

from onnx import NodeProto

from mixq_onnx.graph.model import FLOATS
from mixq_onnx.passes.rule import NodeRule


class BypassCasts(NodeRule[None]):
    kind = "Cast"

    def find(self) -> Iterator[NodeProto]:
        constants, type_of = self.editor.constants, self.editor.element_type
        for cast in self.editor.nodes("Cast", "Identity"):
            if cast.input[0] not in constants and type_of(cast.input[0]) == type_of(cast.output[0]) in FLOATS:
                yield cast

    def check(self, cast: NodeProto) -> None:
        """Such a cast can always go."""

    def replace(self, cast: NodeProto, checked: None) -> str:
        self.editor.reroute(cast.output[0], cast.input[0])
        return "Identity"

"""This pass bypasses a Concat that only puts a value's parts together again, as there is between Flux's blocks."""

from collections.abc import Iterator
from itertools import pairwise

from onnx import NodeProto

from mixq_onnx.graph.shapes.vectors import PAST_ANY_END
from mixq_onnx.graph.walk import attributes
from mixq_onnx.passes.base import Match
from mixq_onnx.passes.rule import NodeRule


class BypassRejoins(NodeRule[str]):
    kind = "Concat"

    def __iter__(self) -> Iterator[Match]:
        """Run the rule, and let the shapes be worked out again, since the later ones followed from the Concats'."""
        yield from (matches := list(super().__iter__()))
        if matches:
            self.editor.open(self.editor.settle())

    def find(self) -> Iterator[NodeProto]:
        return (concat for concat in self.editor.nodes("Concat") if self._is_whole(concat))

    def check(self, concat: NodeProto) -> str:
        """Return the value that it equals."""
        return self.editor.flow.producer[concat.input[0]].input[0]

    def replace(self, concat: NodeProto, whole: str) -> str:
        self.editor.reroute(concat.output[0], whole)
        return "Identity"

    def _is_whole(self, concat: NodeProto) -> bool:
        """Return whether it joins all the parts of a Split, or of some Slices, along the axis of the cuts."""
        editor = self.editor
        cuts = [cut for name in concat.input if (cut := editor.made_by(name, concat, "Split", "Slice"))]
        if len(cuts) < len(concat.input) or len({cut.input[0] for cut in cuts}) != 1:
            return False
        axis, rank = attributes(concat)["axis"], editor.shapes.rank(concat.output[0]) or 0
        axes = axis, axis - rank if axis >= 0 else axis + rank
        if cuts[0].op_type == "Split":
            return cuts[0].output == concat.input and attributes(cuts[0]).get("axis", 0) in axes
        runs = [run for cut in cuts if cut.op_type == "Slice" and (run := editor.shapes.integers.run_of(cut))]
        if len(runs) < len(cuts) or any(run[0] not in axes for run in runs):
            return False
        meet = all(
            cut.input[2] == following.input[1] or (end is not None and end == start)
            for (cut, (_, _, end)), (following, (_, start, _)) in pairwise(zip(cuts, runs, strict=True))
        )
        in_order = len(runs) == 2 or all(isinstance(x, int) and isinstance(y, int) and x <= y for _, x, y in runs)
        return runs[0][1] == 0 and meet and in_order and isinstance(end := runs[-1][2], int) and end >= PAST_ANY_END

"""This pass turns arithmetic on the distance between two tokens into one lookup.

MPNet and T5 sort the distances j - i into buckets with twenty nodes. Here those nodes run once, for every distance
that there can be.
"""

from collections.abc import Iterator

import numpy as np
from onnx import NodeProto

from mixq_onnx.graph.shapes.vectors import TYPES
from mixq_onnx.passes.attention.distances import Distance, find_distances
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.rule import Rule, key_of

_FEWEST_NODES = 4


class TabulateDistances(Rule[Distance, tuple[NodeProto, np.ndarray]]):
    kind = "distance"

    def find(self) -> Iterator[Distance]:
        return find_distances(self.editor)

    def keys(self, distance: Distance) -> list[str]:
        return [key_of(distance.node)]

    def check(self, distance: Distance) -> tuple[NodeProto, np.ndarray]:
        """Return the arithmetic's last node, and its result for each distance."""
        editor, nodes = self.editor, distance.steps()
        needed = [node for node in nodes if editor.is_needed(node.output[0], nodes)]
        if len(nodes) < _FEWEST_NODES or len(needed) != 1 or editor.element_type(needed[0].output[0]) not in TYPES:
            raise Declined("it doesn't lead to one tensor of integers, or does so in a few steps already")
        return needed[0], distance.tabulate(nodes)[needed[0].output[0]]

    def replace(self, distance: Distance, checked: tuple[NodeProto, np.ndarray]) -> str:
        (last, table), b = checked, self.editor.builder(distance.node.name or "distance")
        stored = self.editor.store(f"{last.output[0]}.by_distance", table)
        b("Gather", stored, distance.node.output[0], outputs=last.output)
        self.editor.replace(last, b.nodes)
        return "Gather"

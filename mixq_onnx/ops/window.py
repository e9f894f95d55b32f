"""A window limits the keys that a query attends to.

Query i has the keys from i - left to i + right in its window, and a size of -1 sets no limit on its side. Any other key
gets `outside` in the place of its bias. That is at most -10,000, so such a key has no weight unless the bias hides the
whole window, as it may at a padded position. So a kernel can skip those keys for all other queries, and still agree
with a graph that hides them by a finite number.
"""

from typing import NamedTuple

import numpy as np

from mixq_onnx.ops.builder import Builder, Ref
from mixq_onnx.ops.schema import Schema

HIDDEN = -1e4
"""A bias this low leaves a key no weight beside a visible one. The first BERT uses just that."""
UNLIMITED, WIDEST = -1, 2**29
WINDOW_SCHEMA = Schema(attributes=(("left", int), ("right", int), ("outside", float)))


class Window(NamedTuple):
    left: int
    right: int
    outside: float

    @property
    def counts_positions(self) -> bool:
        """Whether it matters how far apart two tokens are, and not only which comes first."""
        return max(self.left, self.right) > 0

    def holds(self, length: int) -> np.ndarray:
        """Return whether each key is in each query's window, as [length, length]."""
        ahead = np.arange(length) - np.arange(length)[:, None]
        return ((self.left < 0) | (-ahead <= self.left)) & ((self.right < 0) | (ahead <= self.right))


def window_nodes(b: Builder, positions: str, bias: str | float) -> str:
    """Add the nodes that give the bias of every query and key, from the positions 0, 1, 2 and so on."""
    ahead = b("Sub", positions, b("Unsqueeze", positions, [1]))
    sides = [
        b("Or", b("Less", size, 0), b("LessOrEqual", distance, size))
        for name, distance in (("left", b("Neg", ahead)), ("right", ahead))
        for size in [b("Constant", value_int=Ref(name, int))]
    ]
    return b("Where", b("And", *sides), bias, b("Constant", value_float=Ref("outside", float)))

"""Trying a layer's tactics on the current GPU: whether each gives the right answer, and how long it takes."""

import statistics
from functools import cached_property

import numpy as np

from mixq_onnx.plugins.launch.cases import row_errors
from mixq_onnx.plugins.launch.driver import Buffer, Graph, Stream
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.pools import PooledLayer
from mixq_onnx.plugins.launch.program import Program
from mixq_onnx.plugins.launch.resident import Resident

_ROTATED_BYTES, _MOST_COPIES = 150_000_000, 32  # In a real model, weights come from memory and not from L2.
_LEAST_CALLS, _REPLAYS = 4, 5
_CHECKED_ROWS = 160  # They are evenly spaced, so up to 16,384 rows they meet every tile of 128 tokens or more.
_LENIENCE = 2  # The tolerances are for rounding in a test's one layer. A fault is far larger.


class TrialLayer:
    """A random layer like the node's, on the GPU."""

    def __init__(self, node: LinearNode) -> None:
        self.pooled = PooledLayer(node.spec)
        self.resident = Resident(node, self.pooled.stored)

    @cached_property
    def weight_copies(self) -> list[Buffer]:
        weight = self.pooled.stored["weight"]
        return [Buffer.of(weight) for _ in range(min(_ROTATED_BYTES // weight.nbytes + 1, _MOST_COPIES))]


class Trial:
    """One call of such a layer, with so many rows. In a counted layer, five eighths of them are tokens."""

    def __init__(self, layer: TrialLayer, rows: int) -> None:
        self._layer, self._problem, self._stream = layer, layer.pooled.problem(rows), Stream()
        feed, tokens = {name: pool[self._problem.draws] for name, pool in self._problem.inputs.items()}, rows
        feed |= layer.pooled.vectors
        op = layer.resident.node.op
        if op.heads and not op.counted:
            feed |= {name: feed[name][None] for name in ("cos", "sin")}
        if op.counted:
            tokens = max(rows * 5 // 8, 1)
            feed["count"] = np.array([tokens], np.int32)
        self._placed = layer.resident.place(feed)
        self._checked = np.unique(np.linspace(0, tokens - 1, _CHECKED_ROWS).astype(int))

    def find_fault(self, program: Program) -> str | None:
        """Run the program once, and say what is wrong with its answer, if anything."""
        problem, placed = self._problem, self._placed
        placed.poison()
        placed.launch(program, self._stream)
        self._stream.synchronize()
        for name, expected in problem.outputs.items():
            errors = row_errors(placed.read_rows(name, self._checked), expected[problem.draws[self._checked]])
            if not errors.max() <= _LENIENCE * problem.tolerance:
                return f"row {self._checked[errors.argmax()]} of its {name} is off by {errors.max():.2g}"
        return None

    def microseconds(self, program: Program) -> float:
        """Return the median time of a few calls in a row."""
        copies = self._layer.weight_copies

        def record() -> None:
            for call in range(max(len(copies), _LEAST_CALLS)):
                self._placed.launch(program, self._stream, {"weight": copies[call % len(copies)]})

        graph = Graph(self._stream, record)
        return statistics.median(graph.microseconds() for _ in range(_REPLAYS))

"""Timing a node's candidate tactics on the current GPU. The choices are kept on disk."""

import hashlib
import statistics
from collections.abc import Sequence
from itertools import chain

from mixq_onnx.plugins.launch import disk_cache
from mixq_onnx.plugins.launch.compiler import architecture_for, compile_all, kernel_version
from mixq_onnx.plugins.launch.driver import Buffer, Graph, Stream, current_gpu
from mixq_onnx.plugins.launch.node import Node, Tactic, Tactics
from mixq_onnx.plugins.launch.program import Program
from mixq_onnx.plugins.launch.resident import Resident

_ROTATED_BYTES, _MOST_COPIES = 150_000_000, 32  # in a real model, weights come from memory and not from L2
_LEAST_CALLS, _REPLAYS = 4, 5
_MARGIN = 0.98  # a smaller gain over the default may be noise


def tuned_tactics(node: Node, most_rows: int) -> Tactics:
    gpu = current_gpu()
    architecture = architecture_for(gpu.capability)
    options = {rows: node.candidates(rows, architecture, gpu.multiprocessors) for rows in node.bounds(most_rows)}
    compile_all(node.sources(chain(*options.values())), architecture)  # on every core at once
    return {rows: _choice(node, rows, tactics) for rows, tactics in options.items()}


def _choice(node: Node, rows: int, candidates: Sequence[Tactic]) -> Tactic:
    if len(candidates) == 1:
        return candidates[0]
    gpu = current_gpu()
    key = hashlib.sha256(repr((gpu.name, gpu.multiprocessors, kernel_version(), node, rows, candidates)).encode())
    return candidates[
        disk_cache.cached(f"tactics/{key.hexdigest()}", lambda: bytes([fastest(node, rows, candidates)]))[0]
    ]


def fastest(node: Node, rows: int, candidates: Sequence[Tactic]) -> int:
    stored, feed = node.example(rows)
    placed, stream = Resident(node, stored).place(feed), Stream()
    count = min(_ROTATED_BYTES // stored["weight"].nbytes + 1, _MOST_COPIES)
    copies = [{"weight": Buffer.of(stored["weight"])} for _ in range(count)]

    def microseconds(tactic: Tactic) -> float:
        program, calls = Program.for_rows(node, rows, tactic), range(max(count, _LEAST_CALLS))

        def record() -> None:
            for call in calls:
                placed.launch(program, stream, copies[call % count])

        graph = Graph(stream, record)
        return statistics.median(graph.microseconds() for _ in range(_REPLAYS))

    times = [microseconds(tactic) for tactic in candidates]
    return times.index(min(times)) if min(times) < _MARGIN * times[0] else 0

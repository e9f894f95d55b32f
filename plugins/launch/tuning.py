"""Choosing among a node's candidate tactics by trying them on the current GPU. The choices are kept on disk."""

import hashlib
import logging
from collections.abc import Sequence
from functools import cached_property
from itertools import chain

from mixq_onnx.plugins.launch import disk_cache
from mixq_onnx.plugins.launch.compiler import architecture_for, compile_all
from mixq_onnx.plugins.launch.driver import current_gpu
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.node import Node, Tactic, Tactics
from mixq_onnx.plugins.launch.program import Program
from mixq_onnx.plugins.launch.source import kernel_version
from mixq_onnx.plugins.launch.trial import Trial, TrialLayer
from mixq_onnx.support.errors import MixQError

_MARGIN = 0.98  # A smaller gain over the default may be noise.

_log = logging.getLogger("mixq_onnx")


def tuned_tactics(node: Node, most_rows: int) -> Tactics:
    """Return the best tactic for each range of rows. Only a linear layer has several to choose from."""
    gpu = current_gpu()
    architecture = architecture_for(gpu.capability)
    if not isinstance(node, LinearNode):
        return node.default_tactics(architecture, gpu.multiprocessors, most_rows)
    node = LinearNode(node.spec.for_tuning)
    options = {rows: node.candidates(rows, architecture, gpu.multiprocessors) for rows in node.bounds(most_rows)}
    compile_all(node.sources(chain(*options.values())), architecture)  # on every core at once
    tuner = Tuner(node)
    return {rows: tuner.choose(rows, tactics) for rows, tactics in options.items()}


class Tuner:
    def __init__(self, node: LinearNode) -> None:
        self._node = node

    def choose(self, rows: int, candidates: Sequence[Tactic]) -> Tactic:
        """Return the choice that the cache has, or else try the candidates."""
        gpu = current_gpu()
        what = gpu.name, gpu.multiprocessors, kernel_version(), self._node, rows, candidates
        entry = f"tactics/{hashlib.sha256(repr(what).encode()).hexdigest()}"
        (number,) = disk_cache.cached(entry, lambda: bytes([candidates.index(self.find_fastest(rows, candidates))]))
        return candidates[number]

    def find_fastest(self, rows: int, candidates: Sequence[Tactic]) -> Tactic:
        """Return the fastest candidate that gives the right answer. The first wins a near tie."""
        trial, spec, times = Trial(self._layer, rows), self._node.spec, dict[Tactic, float]()
        call = f"a {spec.op_type} from {spec.k} to {spec.n} columns, at {rows} tokens"
        for tactic in candidates:
            try:
                program = Program.for_rows(self._node, rows, tactic)
                if fault := trial.find_fault(program):
                    _log.warning("%s is left out for %s, since %s. Please report this.", tactic, call, fault)
                else:
                    times[tactic] = trial.microseconds(program)
            except MixQError as error:  # After a kernel has failed, the process can run no other.
                raise MixQError(f"tuning stopped, since {tactic} failed on {call}: {error}") from error
        if not times:
            raise MixQError(f"no kernel gives the right answer on this GPU for {call}. Please report this.")
        first, best = next(iter(times)), min(times, key=times.__getitem__)
        return best if times[best] < _MARGIN * times[first] else first

    @cached_property
    def _layer(self) -> TrialLayer:
        return TrialLayer(self._node)

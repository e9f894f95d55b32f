"""Chains of random layers, and their results one layer at a time."""

from dataclasses import dataclass
from itertools import count

import numpy as np

from mixq_onnx.plugins.launch.cases import head_inputs
from mixq_onnx.plugins.launch.chain import Chain
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.resident import Resident


@dataclass(frozen=True)
class Layers:
    """Each layer reads the one before as its `role`. A norm's other input is the last stream that was emitted."""

    cases: tuple
    role: str = "x"

    @property
    def nodes(self):
        return [LinearNode.packed(case.op, case.packed) for case in self.cases]

    @property
    def chain(self):
        numbers, steps, last, stream, needed = count(), [], None, None, set()
        for node in self.nodes:
            values = {role: next(numbers) for role in node.op.tensors}
            role = self.role if "addend" in values else "x"
            if stream is not None and "addend" in values:
                values["addend" if role == "x" else "x"] = stream
            if last is not None:
                values[role] = last
            if emits := node.op.fusion.emits:
                needed.add(stream := values[emits])
            steps.append((node, list(values.values())))
            last = values["y"]
        return Chain.of_layers(steps, needed | {last})[0]

    @property
    def stored(self):
        pairs = zip(self.cases, self.chain.spec.names, strict=True)
        return {names[role]: case.packed.arrays[role] for case, names in pairs for role in case.op.stored}

    def feed(self, m, tokens=None):
        """A counted chain gets so many `tokens`."""
        chain, feed = self.chain, {}
        for case, names in zip(self.cases, chain.spec.names, strict=True):
            own = case.feed(m) | head_inputs(case.op, case.packed.options, [m], case.packed.dtype)
            own["count"] = np.array([m if tokens is None else tokens], np.int32)
            feed |= {names[role]: own[role] for role in case.op.inputs if role not in case.op.stored}
        return {name: feed[name] for name in chain.varying}

    def run(self, feed, tactic):
        return Resident(self.chain, self.stored).run(feed, tactic)

    def run_apart(self, feed, tactics):
        """Return every layer's results from its own launches."""
        values = dict(feed)
        for case, node, names, tactic in zip(self.cases, self.nodes, self.chain.spec.names, tactics, strict=True):
            outputs = Resident(node, case.packed.arrays).run(
                {role: values[names[role]] for role in node.varying}, tactic
            )
            values |= {names[role]: array for role, array in outputs.items()}
        return values

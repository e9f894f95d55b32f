"""Finding the chains of layers in a run, as the last step before its launch tables are written."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from mixq_onnx.plugins.launch.chain import Chain
from mixq_onnx.plugins.launch.compiler import HOPPER
from mixq_onnx.plugins.launch.handover import can_follow
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.node import Tactics
from mixq_onnx.plugins.launch.run import Run, Step
from mixq_onnx.plugins.launch.table import Choices
from mixq_onnx.plugins.launch.targets import HOPPER_MULTIPROCESSORS

_MOST_TENSORS = 48  # of one table, as in runtime/table.h
_MOST_LAYERS = 4  # as many as lie between two attentions


def link_runs(choices: Choices, runs: Iterable[Run]) -> tuple[Choices, list[Run]]:
    """Return the choices with those of the chains, and the runs with their chains in the layers' places.

    A run keeps its name, since it still computes the same.
    """
    linked, results = dict(choices), []
    for run in runs:
        steps: list[Step] = []
        for group in _groups(run):
            if len(group) > 1 and HOPPER in choices[group[0].node]:
                step = _joined(group, run)
                assert isinstance(step.node, Chain)
                if step.node not in linked:
                    architectures = choices[group[0].node]
                    linked[step.node] = {each: _tactics(step.node, group, choices, each) for each in architectures}
                group = [step]
            steps += group
        results.append(replace(run, steps=tuple(steps)))
    return linked, results


def _tactics(chain: Chain, group: Sequence[Step], choices: Choices, architecture: int) -> Tactics:
    apart = [choices[step.node][architecture] for step in group]
    return {rows: chain.link([tactics[rows] for tactics in apart], rows, HOPPER_MULTIPROCESSORS) for rows in apart[0]}


def _reads(steps: Iterable[Step]) -> Counter[int]:
    return Counter(value for step in steps for value in step.values[: len(step.node.op.inputs)])


def _uses(run: Run) -> Counter[int]:
    """Return how often each value is read, by a step or as an output of the run."""
    return _reads(run.steps) + Counter(range(run.inputs, run.inputs + run.outputs))


def _groups(run: Run) -> Iterator[list[Step]]:
    """Yield all steps in order, in groups of layers that each are the only reader of the one before."""
    uses, group = _uses(run), list[Step]()
    for step in run.steps:
        if group and not (_can_follow(group, step, uses) and _fits([*group, step])):
            yield group
            group = []
        group.append(step)
    yield group


def _fits(group: Sequence[Step]) -> bool:
    return len(group) <= _MOST_LAYERS and sum(len(step.values) for step in group) <= _MOST_TENSORS


def _by_role(step: Step) -> dict[str, int]:
    return dict(zip(step.node.op.tensors, step.values, strict=True))


def _can_follow(group: Sequence[Step], step: Step, uses: Counter[int]) -> bool:
    last = group[-1]
    if not (isinstance(last.node, LinearNode) and isinstance(step.node, LinearNode)):
        return False
    first, second = _by_role(last), _by_role(step)
    is_only_reader = uses[first["y"]] == 1 and first["y"] in (second["x"], second.get("addend"))
    # The native core can't check the shapes of the values inside a chain.
    made = {_by_role(each)[role]: each.node.spec.widths()[role] for each in group for role in each.node.op.outputs}
    widths = step.node.spec.widths()
    agree = all(made[value] == widths.get(role) for role, value in second.items() if value in made)
    has_same_count = first.get("count") == second.get("count")
    return is_only_reader and agree and has_same_count and can_follow(last.node.spec, step.node.spec)


def _joined(group: Sequence[Step], run: Run) -> Step:
    needed = set(_uses(run) - _reads(group))
    return Step(*Chain.of_layers([(step.node, step.values) for step in group], needed))

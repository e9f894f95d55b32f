"""This module holds what the layers of one mixture of experts must agree on, since one node stores them all."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from mixq_onnx.ops.experts import EXPERT_SCHEMES
from mixq_onnx.ops.rotation import BLOCK
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.quantization.calibration.statistics import ColumnStats
from mixq_onnx.quantization.planning.choice import Choice
from mixq_onnx.quantization.planning.groups import Group
from mixq_onnx.quantization.planning.schemes import DEFAULT_SCHEME
from mixq_onnx.support.errors import MixQError

_SPOKESMEN = 3


def by_mixture(layers: Iterable[Layer]) -> dict[str, list[Layer]]:
    """Return the layers of each mixture, by its key."""
    found = defaultdict(list)
    for layer in layers:
        if layer.expert:
            found[layer.expert.mixture].append(layer)
    return dict(found)


def as_stored(choice: Choice, layer: Layer) -> Choice:
    """Return the nearest choice that a layer's node can have. It is the same for both layers of an expert."""
    if not layer.expert:
        return replace(choice, rotate=choice.rotate and layer.k >= BLOCK)  # A narrower layer has nothing to rotate.
    if choice.scheme not in EXPERT_SCHEMES:
        choice = replace(choice, scheme=DEFAULT_SCHEME, rotate=True)
    narrowest = layer.expert.narrowest
    size, rotate = choice.grid_options(narrowest).get("group_size"), choice.rotate and narrowest >= BLOCK
    return replace(choice, group_size=size, dynamic_outliers=False, rotate=rotate)


def check_agreement(choices: Mapping[str, Choice], layers: Sequence[Layer]) -> None:
    """Refuse a plan that gives the layers of one mixture different forms. Their outlier columns may differ."""
    for first, *others in by_mixture(layers).values():

        def form(layer: Layer) -> Choice | None:
            return replace(as_stored(choices[layer.key], layer), outliers=0) if layer.key in choices else None

        if other := next((layer for layer in others if form(layer) != form(first)), None):
            raise MixQError(
                f"'{first.key}' and '{other.key}' are in one mixture of experts, "
                "so they need the same scheme, group size and rotation"
            )


def units(groups: Iterable[Group]) -> list[list[Group]]:
    """Return the groups that get a scheme together: those of each mixture, and any other alone."""
    found: dict[object, list[Group]] = defaultdict(list)
    for group in groups:
        found[place.mixture if (place := group[0].expert) else group].append(group)
    return list(found.values())


def spokesmen(unit: Sequence[Group], seen: Mapping[Group, ColumnStats | None]) -> dict[str, list[Group]]:
    """Return for each side of a mixture the few layers with the most tokens, from which the others' needs are told."""
    sides = defaultdict(list)
    for group in sorted(unit, key=lambda group: -stats.rows if (stats := seen[group]) else 0):
        sides[place.side if (place := group[0].expert) else ""].append(group)
    return {side: groups[:_SPOKESMEN] for side, groups in sides.items()}

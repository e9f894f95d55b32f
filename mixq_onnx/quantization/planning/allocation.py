"""This module spends a total where it buys the most, by picking one option for each group."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mixq_onnx.quantization.planning.choice import Choice


@dataclass(frozen=True)
class Option:
    choice: Choice
    cost: float
    error: float


def upgrades(menus: Sequence[Sequence[Option]]) -> Iterator[tuple[Option, ...]]:
    """Yield the steps from each group's cheapest option to its most exact, one change at a time, best bargain first."""
    paths = [_bargains(menu) for menu in menus]
    steps = [
        (-_rate(path[step - 1], path[step]), index, step)
        for index, path in enumerate(paths)
        for step in range(1, len(path))
    ]
    chosen = [path[0] for path in paths]
    yield tuple(chosen)
    for _, index, step in sorted(steps):
        chosen[index] = paths[index][step]
        yield tuple(chosen)


def _bargains(menu: Sequence[Option]) -> list[Option]:
    """Return the lower convex hull: each option costs more than the last, and cuts the error at a worse rate."""
    path: list[Option] = []
    for option in sorted(menu, key=lambda option: (option.cost, option.error)):
        if path and option.error >= path[-1].error:
            continue
        while len(path) > 1 and _rate(path[-1], option) > _rate(path[-2], path[-1]):
            path.pop()
        path.append(option)
    return path


def _rate(cheaper: Option, dearer: Option) -> float:
    return (cheaper.error - dearer.error) / (dearer.cost - cheaper.cost)

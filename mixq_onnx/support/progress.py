"""This module defines how long work reports its progress to whoever displays it."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

Progress = Callable[[str, int, int], None]
"""Called with the stage's name, the steps done and the steps in all."""


def silent(stage: str, done: int, total: int) -> None:
    """Show nothing."""


def titled(progress: Progress, title: str) -> Progress:
    """Return a progress whose stages start with a title, such as the name of one graph of several."""
    return lambda stage, done, total: progress(f"{title}: {stage}", done, total)


def tracked(items: Iterable[T], stage: str, total: int, progress: Progress) -> Iterator[T]:
    """Yield the items, with a step reported as each is done with."""
    if total:
        progress(stage, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        progress(stage, done, total)

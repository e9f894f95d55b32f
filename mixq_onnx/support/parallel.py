"""This module works on several things at once, within a limit on memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from threadpoolctl import threadpool_limits

Item = TypeVar("Item")
Result = TypeVar("Result")

_MIB_PER_CORE = 256


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Within this block a sum is added up in the same order on any number of cores, which our own threads share out."""
    with threadpool_limits(1, "blas"):
        yield


def in_blocks(work: Callable[[slice], object], start: int, stop: int, size: int) -> None:
    """Do some work in place on each block of a range, on all cores."""
    with ThreadPoolExecutor(count_cores()) as pool:
        list(pool.map(work, (slice(first, min(first + size, stop)) for first in range(start, stop, size))))


def in_background(work: Callable[[Item], Result], item: Item) -> Future[Result]:
    """Start some work in a thread of its own."""
    pool = ThreadPoolExecutor(1)
    started = pool.submit(work, item)
    pool.shutdown(wait=False)
    return started


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Workers:
    """They are threads, one for each core, since NumPy lets go of the interpreter while it computes."""

    memory_mib: int | None = None
    """What the items in progress may take together. One item is always worked on, however large it is."""

    def map(
        self, work: Callable[[Item], Result], items: Iterable[Item], bytes_of: Callable[[Item], int]
    ) -> Iterator[Result]:
        """Yield the results in the order of the items."""
        cores = count_cores()
        limit = (self.memory_mib or cores * _MIB_PER_CORE) << 20
        started: deque[tuple[Future[Result], int]] = deque()
        with ThreadPoolExecutor(cores) as pool:
            for item in items:
                size = bytes_of(item)
                while started and (len(started) > cores or size + sum(taken for _, taken in started) > limit):
                    yield started.popleft()[0].result()
                started.append((pool.submit(work, item), size))
            while started:
                yield started.popleft()[0].result()


ONE_AT_A_TIME = Workers(memory_mib=1)

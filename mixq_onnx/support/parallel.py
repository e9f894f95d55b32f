"""This module works on several things at once, within a limit on memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any, TypeVar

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

    @property
    def limit(self) -> int:
        """It is that memory in bytes."""
        return (self.memory_mib or count_cores() * _MIB_PER_CORE) << 20

    def map(
        self, work: Callable[[Item], Result], items: Iterable[Item], bytes_of: Callable[[Item], int]
    ) -> Iterator[Result]:
        """Yield the results in the order of the items."""
        cores, limit = count_cores(), self.limit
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


class Backlog:
    """A backlog is work that goes on behind the caller, in lanes. Each lane does its work in order."""

    def __init__(self, limit: int) -> None:
        """The caller waits while unfinished work holds more than `limit` bytes. With 0 it does all work itself."""
        self._limit, self._started = limit, deque[tuple[Future[Any], int]]()
        # An odd number, lest the same few threads get every fourth lane, which in a transformer is the slowest.
        self._threads = cycle([ThreadPoolExecutor(1) for _ in range(count_cores() | 1)])

    def lane(self) -> Callable[[Callable[[], Any], int], Future[Any]]:
        """Return the function that adds work, with the bytes that it holds, to a new lane."""
        thread = next(self._threads)

        def submit(work: Callable[[], Any], size: int) -> Future[Any]:
            # The caller would wait anyway, and another thread's heap would keep its memory.
            if size > self._limit or not self._limit:
                self.wait()
                (done := Future[Any]()).set_result(work())
                return done
            self._started.append((future := thread.submit(work), size))
            self.wait(self._limit)
            return future

        return submit

    def wait(self, limit: int = -1) -> None:
        """Wait until at most so many bytes are held, by default for all of the work. Its errors are raised here."""
        while self._started and sum(size for _, size in self._started) > limit:
            self._started.popleft()[0].result()

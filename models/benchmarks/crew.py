"""Contenders that prepare side by side, each in its own process, and then take turns on the GPU."""

import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from mixq_onnx.models.benchmarks.report import Row
from mixq_onnx.models.benchmarks.worker import Worker
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.progress import Progress, tracked

Key = tuple[str, str]
"""The names of a model and of a contender."""

_FEW_THREADS = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}  # The processes already fill the cores.


@dataclass
class Results:
    rows: list[Row] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    """The cause of each, by what failed."""

    @contextmanager
    def noting_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except MixQError as error:
            self.failures[what] = str(error)


class Crew(ExitStack):
    """A contender's methods are its steps. One that fails is noted in the results, and the others go on."""

    def __init__(self, contenders: Mapping[Key, object], results: Results, progress: Progress) -> None:
        super().__init__()
        self._results, self._progress, self._workers = results, progress, {}
        # The processes end first, which frees the threads that wait for them.
        self._threads = self.enter_context(ThreadPoolExecutor(4 * len(contenders)))
        for key, contender in contenders.items():
            self._workers[key] = Worker(contender, _FEW_THREADS)
            self.callback(self._workers[key].close)

    def start(self, key: Key, steps: Sequence[str], *after: Future[None], deadline: float | None) -> Future[None]:
        """Let a contender take some steps, once those others have been taken. `deadline` is a `time.monotonic()`."""

        def take_steps() -> None:
            for earlier in after:
                earlier.result()
            for step in steps:
                self._workers[key].call(step, deadline)

        return self._threads.submit(take_steps)

    def wait_for(self, stage: str, futures: Mapping[Key, Future[None]]) -> list[Key]:
        """Return the contenders that succeeded."""
        keys = {future: key for key, future in futures.items()}
        for future in tracked(as_completed(keys), stage, len(keys), self._progress):
            with self._results.noting_failure(", ".join(keys[future])):
                future.result()
        return [key for key, future in futures.items() if not future.exception()]

    def take_turns(self, stage: str, step: str, keys: Sequence[Key], most_seconds: float) -> dict[Key, Any]:
        """Return what each contender gives for a step, which it takes while the others wait."""
        found = {}
        for key in tracked(keys, stage, len(keys), self._progress):
            with self._results.noting_failure(", ".join(key)):
                found[key] = self._workers[key].call(step, time.monotonic() + most_seconds)
        return found

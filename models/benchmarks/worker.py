"""An object that lives in a process of its own, so that it works beside others and can fail without them."""

import multiprocessing
import os
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from mixq_onnx.support.errors import MixQError


class Worker:
    """It calls the methods of `subject`, one at a time. After a failure its process is gone."""

    def __init__(self, subject: object, environment: Mapping[str, str]) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA doesn't survive a fork.
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, dict(environment)))
        self._process.start()
        theirs.close()
        self._send(subject)

    def call(self, method: str, deadline: float | None = None) -> Any:
        """Return a method's result, or raise MixQError with the cause. `deadline` is a `time.monotonic()`."""
        self._send(method)
        try:
            in_time = self._pipe.poll(None if deadline is None else max(deadline - time.monotonic(), 0))
            result, cause = self._pipe.recv() if in_time else (None, f"it ran out of time in the step `{method}`")
        except (EOFError, OSError):
            self._process.join()
            result, cause = None, f"its process ended with code {self._process.exitcode} in the step `{method}`"
        if cause:
            self.close()
            raise MixQError(cause)
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _send(self, message: object) -> None:
        with suppress(OSError):  # If the process is gone, waiting for its answer will say so.
            self._pipe.send(message)


def _serve(pipe: Connection, environment: Mapping[str, str]) -> None:
    os.environ.update(environment)  # The subject's libraries read it as they load.
    # Under `spawn` a lock, such as tqdm's, has a name, which a killed process would leave behind.
    multiprocessing.set_start_method("fork", force=True)
    with suppress(EOFError, KeyboardInterrupt):
        subject = pipe.recv()
        while method := pipe.recv():
            try:
                pipe.send((getattr(subject, method)(), None))
            except Exception as error:  # A model's own code and a compiler may raise anything.
                pipe.send((None, _describe(error)))


def _describe(error: Exception) -> str:
    if isinstance(error, MixQError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error}\nIn {Path(frame.filename).name}, line {frame.lineno}: {frame.line}"

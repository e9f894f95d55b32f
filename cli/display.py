"""Terminal output that all commands share. Results go to stdout; progress, warnings and errors to stderr."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import rich.progress
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mixq_onnx.support.choices import CHOICE
from mixq_onnx.support.progress import Progress

# Nothing in a string is markup or an emoji code, and a long path is never broken across lines.
out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_PIPE_WIDTH = 240
_LOG_INTERVAL_S = 5


def plain(value: object, style: str = "") -> Text:
    """Any value as one line of inert text: control characters are spelled out."""
    return Text("".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value)), style)


def say(message: object, style: str = "") -> None:
    out.print(plain(message, style))


def say_part(text: str) -> None:
    """Print running text as it comes. Its lines and tabs stay, and other control characters are spelled out."""
    out.out("".join(char if char in "\n\t" else plain(char).plain for char in text), end="")


def warn(message: object) -> None:
    err.print(plain(f"Warning: {message}", "bold yellow"))


class WarningHandler(logging.Handler):
    """Shows what the library logs as the command's own warnings and notes."""

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, CHOICE):
            err.print(plain(f"Note: {record.getMessage()}"))
        else:
            warn(record.getMessage())


def fail(message: object) -> None:
    first, *rest = str(message).splitlines() or [""]
    err.print(plain("Error: ", "bold red") + plain(first))
    for line in rest:
        err.print(plain(f"  {line}"))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1) -> None:
    """The first `text_columns` columns are aligned left and may fold; the others are figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(plain(heading), justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    # A log or a pipe has no width to respect, and a name that is kept whole can be searched for.
    (out if out.is_terminal else Console(width=_PIPE_WIDTH)).print(table, soft_wrap=False)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar per stage on a terminal. In a log, a line when a stage starts and then every few seconds."""
    if not err.is_terminal:
        logged: dict[str, float] = {}

        def log(stage: str, done: int, total: int) -> None:
            if stage not in logged or time.monotonic() - logged[stage] >= _LOG_INTERVAL_S:
                logged[stage] = time.monotonic()
                err.print(plain(f"{stage}: {done}/{total}"))

        yield log
        return
    bars = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        console=err,
        transient=True,
        redirect_stdout=False,
    )
    tasks: dict[str, rich.progress.TaskID] = {}

    def draw(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(plain(stage).plain)
        bars.update(tasks[stage], completed=done, total=total)

    with bars:
        yield draw

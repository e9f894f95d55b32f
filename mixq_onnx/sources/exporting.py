"""Running an export quietly, and telling in a few lines why one failed. Importing this module loads PyTorch."""

import logging
import re
import textwrap
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnxscript  # noqa: F401  The exporter needs it, and should not find that out after loading the model.
import transformers

from mixq_onnx.sources.checkpoints import Checkpoint
from mixq_onnx.sources.pytorch import export_model
from mixq_onnx.sources.tasks import Task
from mixq_onnx.support.errors import MixQError

_LONGEST_CAUSE = 400
_OWN_CODE = re.compile(r"(transformers|diffusers)[/\\]models[/\\](?!auto)")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def export_checkpoint(checkpoint: Checkpoint, task: Task, folder: Path) -> None:
    """Write a checkpoint's graphs, each of which agrees with PyTorch."""
    try:
        with quiet():
            if checkpoint.is_diffusion:
                from mixq_onnx.sources.diffusion import export_transformer

                export_transformer(checkpoint, folder)
            else:
                export_model(checkpoint, task, folder)
    except (ModuleNotFoundError, MemoryError):
        raise
    except Exception as error:  # Tracing runs the model's own code, which may raise anything.
        advice = "" if isinstance(_unwrap(error), ImportError) else "\nIf Optimum can export it, name that folder."
        raise MixQError(f"{checkpoint.name} can't be exported for {task.name}: {explain(error)}{advice}") from error


def _unwrap(error: BaseException) -> BaseException:
    while type(error).__module__.startswith(("torch.onnx", "onnx_ir")) and error.__cause__:
        error = error.__cause__
    return error


def explain(error: BaseException) -> str:
    """Return the first paragraph of the error that the exporter wrapped, and the line of the model that raised it."""
    error = _unwrap(error)
    paragraph = _COLOUR.sub("", str(error)).strip().partition("\n\n")[0] or type(error).__name__
    cause = textwrap.shorten(paragraph, _LONGEST_CAUSE, placeholder=" ...")
    if isinstance(error, ImportError):
        return cause  # It names the package to install.
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _OWN_CODE.search(frame.filename)]
    places = [f"In {Path(frame.filename).name}, line {frame.lineno}: {frame.line}" for frame in frames[-1:]]
    return "\n".join([cause, *places])


@contextmanager
def quiet() -> Iterator[None]:
    """The libraries print advice that is meant for a model's authors."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)

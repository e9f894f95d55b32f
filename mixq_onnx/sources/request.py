"""Which of the models behind one name or folder the user means."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    """Each field is the flag of the same name. None leaves the choice to us."""

    variant: str | None = None
    """Which of several ONNX models to take, as fp16."""
    revision: str | None = None
    """A branch, a tag or a commit of a repository on the hub."""
    task: str | None = None
    """What a checkpoint is exported for, by Optimum's name."""


USUAL = Request()

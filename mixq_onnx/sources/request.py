"""Which of the models behind one name or folder the user means."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    """The first three fields are the flags of the same names. None leaves the choice to us."""

    variant: str | None = None
    """Which of several ONNX models to take, as fp16."""
    revision: str | None = None
    """A branch, a tag or a commit of a repository on the hub."""
    task: str | None = None
    """What a checkpoint is exported for, by Optimum's name."""
    earlier_task: str | None = None
    """The task of an output that was made from the model. It stands in for `task` wherever that could be given."""


USUAL = Request()

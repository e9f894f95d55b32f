"""This module holds the options of `quantize` that concern attention."""

from dataclasses import dataclass

from mixq_onnx.support.errors import MixQError


@dataclass(frozen=True)
class AttentionOptions:
    """The object is true if any option is given, since each of the others implies `fuse`."""

    fuse: bool = False
    precision: str | None = None
    remove_padding: bool = False
    right_padded: bool = False
    keep_outputs: bool = False
    """Whether padding is removed only where no output can tell, as it is when nobody has asked."""
    reports_windows: bool = False
    """Whether a window over a cache is reported and left out of its node, for a caller who will replace that node."""

    def __post_init__(self) -> None:
        if self.precision not in (None, "float", "int8"):
            raise MixQError(f"--attention is float or int8, not {self.precision!r}")
        if self.int8 and self.remove_padding:
            raise MixQError("--attention int8 can't go with --remove-padding, whose attention is float; choose one")

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @property
    def int8(self) -> bool:
        return self.precision == "int8"

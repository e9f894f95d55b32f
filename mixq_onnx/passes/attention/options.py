"""The options of `quantize` that concern attention."""

from collections.abc import Mapping
from dataclasses import dataclass

from mixq_onnx.support.errors import MixQError

NO_SCHEME = "none"


@dataclass(frozen=True)
class AttentionOptions:
    """True if any is given, since each of the others implies `fuse`."""

    fuse: bool = False
    precision: str | None = None
    remove_padding: bool = False
    right_padded: bool = False

    def __post_init__(self) -> None:
        if self.precision not in (None, "float", "int8"):
            raise MixQError(f"--attention is float or int8, not {self.precision!r}")
        if self.int8 and self.remove_padding:
            raise MixQError("--attention int8 can't go with --remove-padding, whose attention is float; choose one")

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def stands_alone(self, scheme: str | None, *, has_samples: bool, quantizing: Mapping[str, object]) -> bool:
        """Whether the layers stay as they are. `quantizing` tells which of the options for that are given."""
        given = [name for name, value in quantizing.items() if value]
        if scheme == NO_SCHEME and not self:
            raise MixQError("--scheme none quantizes no layer, so there is nothing to do without --fuse-attention")
        if scheme == NO_SCHEME and given:
            raise MixQError(f"--scheme none quantizes no layer, so --{given[0].replace('_', '-')} can't go with it")
        return scheme == NO_SCHEME or (bool(self) and scheme is None and not has_samples and not given)

    @property
    def int8(self) -> bool:
        return self.precision == "int8"

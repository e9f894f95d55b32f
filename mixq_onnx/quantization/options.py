"""This module holds the options of `quantize` as one object, which is checked when it is made."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from mixq_onnx.data import DataSource
from mixq_onnx.ops import SCHEMES
from mixq_onnx.passes.attention.options import AttentionOptions
from mixq_onnx.quantization.budget import Budget
from mixq_onnx.quantization.converted_source import DTYPES
from mixq_onnx.quantization.planning.choice import Choice, Outliers, is_count
from mixq_onnx.quantization.planning.plan import EFFORTS
from mixq_onnx.quantization.planning.schemes import DEFAULT_SCHEME, MIXED_SCHEMES, gains_by_rotation
from mixq_onnx.quantization.planning.selection import Patterns
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath
from mixq_onnx.support.wording import flag

_NO_SCHEME = "none"
_CHOOSING = ("outliers", "group_size", "dynamic_outliers", "effort", "max_kl", "min_cosine", "rotate")
_FILTERS = ("include", "exclude", "quantize_head", "float_embeddings")
_FILES = ("plan", "save_plan", "stats", "save_stats")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is a keyword of `quantize` and a flag of `mixq quantize`. docs/quantize.md describes them."""

    calib: DataSource | Sequence[StrPath] | None = None
    scheme: str | None = None
    outliers: Outliers = "auto"
    group_size: int | None = None
    dynamic_outliers: bool = False
    rotate: bool | None = None
    """None rotates where that pays."""
    effort: str | None = None
    max_kl: float | None = None
    min_cosine: float | None = None
    plan: StrPath | None = None
    save_plan: StrPath | None = None
    dtype: Literal["fp16", "bf16", "fp32"] | None = None
    cache: Literal["float", "int8"] | None = None
    include: Patterns = None
    exclude: Patterns = None
    quantize_head: bool = False
    float_embeddings: bool = False
    fuse: bool = True
    fuse_attention: bool = False
    attention: Literal["float", "int8"] | None = None
    remove_padding: bool = False
    right_padded: bool = False
    stats: StrPath | None = None
    save_stats: StrPath | None = None
    max_memory: int | None = None

    def __post_init__(self) -> None:
        if not self.for_attention and self.scheme == _NO_SCHEME:
            raise MixQError("--scheme none quantizes no layer, so there is nothing to do without --fuse-attention")
        if self.scheme == _NO_SCHEME and (given := self._for_layers):
            raise MixQError(f"--scheme none quantizes no layer, so {flag(given[0])} can't go with it")
        self._check_choice()
        changed = [name for name in ("scheme", *_CHOOSING) if getattr(self, name) != getattr(Options, name)]
        if self.plan is not None and (given := changed + [name for name in _FILTERS if getattr(self, name)]):
            raise MixQError(f"--plan decides every layer, so {flag(given[0])} can't go with it; edit the plan instead")
        if self.dtype not in (None, *DTYPES):
            raise MixQError(f"--dtype is fp16, bf16 or fp32, not {self.dtype!r}")
        if self.cache not in (None, "float", "int8"):
            raise MixQError(f"--cache is float or int8, not {self.cache!r}")
        if self.cache == "int8" and self.calib is None:
            raise MixQError("--cache int8 measures its scales on samples of real input: pass --calib DATA")
        if self.max_memory is not None and not (is_count(self.max_memory) and self.max_memory):
            raise MixQError(f"--max-memory is a number of MiB from 1 up, not {self.max_memory!r}")
        if self.save_stats is not None and self.calib is self.stats is None:
            raise MixQError("--save-stats needs samples of real input: pass --calib DATA")

    @property
    def for_attention(self) -> AttentionOptions:
        return AttentionOptions(self.fuse_attention, self.attention, self.remove_padding, self.right_padded)

    @property
    def attention_alone(self) -> bool:
        """Whether the layers stay as they are, because nothing but attention is asked for."""
        nothing_else = self.scheme is None and self.calib is None and not self._for_layers
        return self.scheme == _NO_SCHEME or (bool(self.for_attention) and nothing_else)

    @property
    def budget(self) -> Budget | None:
        return None if self.max_kl is self.min_cosine is None else Budget(self.max_kl, self.min_cosine)

    @property
    def allowed(self) -> list[Choice]:
        """The choices that a layer may get, the default first. Only a budget has more than one."""
        schemes = MIXED_SCHEMES if self.budget and self.scheme is None else [self._choice.scheme]
        choices = [self._choice.in_scheme(scheme) for scheme in schemes]
        if self.rotate is not None or self.dynamic_outliers:
            return choices
        # In a mix, float activations are the way out for input unlike the samples, which rotating would spread.
        pays = [gains_by_rotation(choice.op) and bool(choice.op.rows or len(choices) == 1) for choice in choices]
        return [replace(choice, rotate=rotate) for choice, rotate in zip(choices, pays, strict=True)]

    @property
    def for_head(self) -> Choice:
        """What a large head gets unless `quantize_head` is set. A tied table can be read from its 8-bit weights."""
        return Choice("w8a8" if self._choice.op.rows else "w8a16", rotate=self.rotate is not False)

    def without_data(self) -> Self:
        """Return the options for a graph that has no samples, in which only weights can be rounded."""
        if self.attention_alone:
            return replace(self, calib=None, cache=None)
        scheme = self._choice.weight_only().scheme
        return replace(self, calib=None, cache=None, scheme=scheme, dynamic_outliers=False, effort=None)

    @property
    def _for_layers(self) -> list[str]:
        """The options that are given and only make sense if layers are quantized."""
        values = vars(self) | {"outliers": self.outliers != "auto"}
        return [name for name in (*_CHOOSING, *_FILTERS, *_FILES) if values[name]]

    @property
    def _choice(self) -> Choice:
        scheme = DEFAULT_SCHEME if self.scheme is None or self.scheme == _NO_SCHEME else self.scheme
        return Choice(scheme, self.outliers, self.group_size, self.dynamic_outliers, self.rotate or False)

    def _check_choice(self) -> None:
        choice = self._choice
        choice.check_values(flag)
        if self.effort not in (None, *EFFORTS):
            raise MixQError(f"--effort is {' or '.join(EFFORTS)}, not {self.effort!r}")
        if not any(allowed.grouped for allowed in self.allowed) and self.group_size:  # `allowed` checks the budget.
            raise MixQError(f"--group-size applies only to the 4-bit schemes, not to {choice.scheme}")
        if self.dynamic_outliers and not SCHEMES[choice.scheme].rows:
            others = ", ".join(name for name, scheme in SCHEMES.items() if scheme.rows)
            raise MixQError(f"--dynamic-outliers applies only to {others}: {choice.scheme} keeps activations in float")

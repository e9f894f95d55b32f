"""What the kernels need to know about a mixture of experts, and about each of its two stacks of layers."""

from dataclasses import dataclass, replace
from functools import cached_property

from mixq_onnx.ops import Experts
from mixq_onnx.ops.experts import DOWN, UP
from mixq_onnx.ops.fusion import UNFUSED, Fusion
from mixq_onnx.ops.weights import DEFAULT_GROUP_SIZE
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.spec import Spec
from mixq_onnx.support.errors import MixQError

_MOST_EXPERTS = 2048  # The sort keeps three numbers for each in shared memory.


@dataclass(frozen=True, kw_only=True)
class StackSpec(LayerSpec):
    """A stack is one layer of every expert. Its op is a counted one, whose count is that of the sorted rows."""

    experts: int
    top_k: int
    activation: Fusion = UNFUSED
    clamp: tuple[tuple[str, float], ...] = ()
    """The activation's attributes."""

    @property
    def is_stack(self) -> bool:
        return True

    @property
    def stored_rows(self) -> int:
        return self.experts * self.n

    @property
    def fusion(self) -> Fusion:
        return self.activation

    @property
    def weight_only_rows(self) -> int:
        return 0

    @property
    def defines(self) -> dict[str, object]:
        return {**super().defines, "EXPERTS": self.experts}

    @property
    def sum_defines(self) -> dict[str, object]:
        return {"TOP_K": self.top_k}

    @property
    def prologue_defines(self) -> dict[str, object]:
        return {f"CLAMP_{name.upper()}": f"{value:.9e}f" for name, value in self.clamp}


@dataclass(frozen=True)
class ExpertsSpec(Spec[Experts]):
    experts: int
    hidden: int
    inner: int
    up_outliers: int
    down_outliers: int
    top_k: int
    group_size: int = DEFAULT_GROUP_SIZE
    alpha: float = 1.0
    beta: float = 0.0
    limit: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.top_k <= self.experts <= _MOST_EXPERTS:
            raise MixQError(
                f"a {self.op_type} picks some of up to {_MOST_EXPERTS:,} experts, not {self.top_k} of {self.experts}"
            )

    @cached_property
    def stacks(self) -> dict[str, StackSpec]:
        """The two stacks, by side and in order."""
        name, prologue = replace(self.op.layer, counted=True).name, self.op.prologue
        sizes = prologue.width * self.inner, self.hidden, self.up_outliers, self.group_size
        first = StackSpec(name, self.dtype, *sizes, experts=self.experts, top_k=self.top_k)
        clamp = tuple((x, getattr(self, x)) for x in prologue.options)
        second = replace(first, n=self.hidden, k=self.inner, outliers=self.down_outliers)
        return {UP: first, DOWN: replace(second, activation=Fusion(prologue), clamp=clamp)}

    @property
    def sizes(self) -> dict[str, int]:
        outliers = {UP: self.up_outliers, DOWN: self.down_outliers}
        return {"top_k": self.top_k, **self.op.sizes(self.experts, self.hidden, self.inner, outliers, self.group_size)}

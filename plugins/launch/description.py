"""A launch as plain data. Describing one needs no GPU."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from mixq_onnx.plugins.launch.arguments import Argument
from mixq_onnx.plugins.launch.expressions import Value
from mixq_onnx.plugins.launch.source import Source

Pointers = Mapping[str, Value]
"""Device addresses, by the names of an op's inputs and outputs and of the workspace's parts.

The entry "settled" says which of the inputs may be read early, as `SETTLED` describes.
"""


@dataclass(frozen=True, kw_only=True)
class Launch:
    kernel: Source
    entry: str
    grid: tuple[Value, Value]
    """A launch whose grid is empty is left out."""
    threads: int
    argument: Argument
    shared_bytes: int = 0
    cluster: Value = 1
    """A size that isn't fixed needs a kernel that takes any."""
    zeroed: tuple[Value, int] = (0, 0)
    """The address and count of 32-bit words to clear first."""

    @property
    def source(self) -> Source:
        """What is compiled: the kernel, and the checks that its argument and its block are what it relies on."""
        cluster = self.cluster if isinstance(self.cluster, int) else "ANY_CLUSTER"
        block = f"CHECK_LAUNCH(NEEDS_OF_{self.entry}, {self.threads}, {self.shared_bytes}, {cluster})"
        return replace(self.kernel, checks=(*self.argument.assertions(), block))


def require(tactic: object, holds: object, rule: str) -> None:
    """Refuse to make a tactic that breaks one of its kernel's rules."""
    if not holds:
        raise ValueError(f"{tactic} can't work: {rule}")

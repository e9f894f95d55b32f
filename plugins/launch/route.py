"""The choice of each token's experts as a node, and the launch of route.cu. Its size is the number of tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mixq_onnx.ops.route import MOST_CHOSEN, MOST_EXPERTS, MOST_GROUPS, Route
from mixq_onnx.ops.schema import TOKENS
from mixq_onnx.plugins.launch.arguments import Argument, Kind, fields
from mixq_onnx.plugins.launch.description import Launch, Pointers
from mixq_onnx.plugins.launch.expressions import Value, ceil_div
from mixq_onnx.plugins.launch.node import Tactic, TokenNode
from mixq_onnx.plugins.launch.source import Source
from mixq_onnx.plugins.launch.spec import Spec
from mixq_onnx.support.errors import MixQError

_WARPS, _MOST_TOKENS = 4, 2**31 - 1


@dataclass(frozen=True)
class RouteSpec(Spec[Route]):
    experts: int
    top_k: int
    factor: float = 1.0
    groups: int = 1
    top_groups: int = 1
    epsilon: float = 0.0
    least_sum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.top_k <= min(self.experts, MOST_CHOSEN) or self.experts > MOST_EXPERTS:
            raise MixQError(f"a {self.op_type} picks up to {MOST_CHOSEN} of up to {MOST_EXPERTS:,} experts")
        fits = 0 < self.top_groups <= self.groups <= min(self.experts // 2, MOST_GROUPS)
        if self.op.corrected and not (fits and self.experts % self.groups == 0):
            raise MixQError(f"a {self.op_type} keeps some of up to {MOST_GROUPS} equal groups, of two experts or more")


@dataclass(frozen=True)
class WarpForEachToken:
    def launches(self, spec: RouteSpec, size: Value, at: Pointers, multiprocessors: Value) -> list[Launch]:
        op, sizes = spec.op, {"WIDTH": spec.experts, "TOP_K": spec.top_k, "WARPS": _WARPS}
        form = {"SOFTMAX": op.scoring == "Softmax", "NORMALIZED": op.normalized, "CORRECTED": op.corrected}
        groups = {"GROUPS": spec.groups, "TOP_GROUPS": spec.top_groups}
        argument = Argument(
            "Params",
            fields(Kind.POINTER, **{name: at.get(name, 0) for name in ("logits", "correction", "shares", "ids")}),
            fields(Kind.INT, tokens=size),
            fields(Kind.FLOAT, factor=spec.factor, epsilon=spec.epsilon, least_sum=spec.least_sum),
        )
        launch = Launch(
            kernel=Source.of("route.cu", form | sizes | groups, DTYPE=spec.type_name),
            entry="route",
            grid=(ceil_div(size, _WARPS), 1),
            threads=32 * _WARPS,
            argument=argument,
        )
        return [launch]


class RouteNode(TokenNode):
    spec: RouteSpec
    spec_type, tactic_types, row_bounds = RouteSpec, (WarpForEachToken,), (1,)

    def named_sizes(self, size: Value) -> Mapping[str, Value]:
        return {TOKENS: size, **self.op.fixed_sizes(vars(self.spec))}

    @property
    def most_tokens(self) -> int:
        return _MOST_TOKENS

    def workspace_parts(self, size: Value) -> dict[str, Value]:
        return {}

    def candidates(self, rows: int, architecture: int, multiprocessors: int) -> Sequence[Tactic]:
        return [WarpForEachToken()]

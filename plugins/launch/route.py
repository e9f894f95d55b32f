"""The choice of each token's experts as a node, and the launch of route.cu. Its size is the number of tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mixq_onnx.ops.route import MOST_CHOSEN, MOST_EXPERTS, Route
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.top_k <= min(self.experts, MOST_CHOSEN) or self.experts > MOST_EXPERTS:
            raise MixQError(f"a {self.op_type} picks up to {MOST_CHOSEN} of up to {MOST_EXPERTS:,} experts")


@dataclass(frozen=True)
class WarpForEachToken:
    def launches(self, spec: RouteSpec, size: Value, at: Pointers, multiprocessors: Value) -> list[Launch]:
        form = {"SOFTMAX": spec.op.scoring == "Softmax", "NORMALIZED": spec.op.normalized}
        pointers = fields(Kind.POINTER, **{name: at[name] for name in spec.op.tensors})
        launch = Launch(
            kernel=Source.of(
                "route.cu", form, DTYPE=spec.type_name, WIDTH=spec.experts, TOP_K=spec.top_k, WARPS=_WARPS
            ),
            entry="route",
            grid=(ceil_div(size, _WARPS), 1),
            threads=32 * _WARPS,
            argument=Argument("Params", pointers, fields(Kind.INT, tokens=size)),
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

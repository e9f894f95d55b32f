"""This module presents each expert of a mixture as two layers, and finds the routers, which stay float."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import NodeProto

from mixq_onnx.graph.constants import Constant
from mixq_onnx.graph.experts import Mixture
from mixq_onnx.graph.flow import Flow
from mixq_onnx.graph.model import Model, dtype_of
from mixq_onnx.graph.walk import is_op
from mixq_onnx.ops.experts import SIDES
from mixq_onnx.passes.linear.layer import ExpertPlace, Layer, module_names

ROUTER = "the router of a mixture of experts, whose choices rounding would change"


@dataclass(frozen=True, eq=False)
class _Entry(Constant):
    """An entry is one expert's part of a stacked tensor."""

    expert: int

    def read(self) -> np.ndarray:
        return self.model.weights.entry(self.tensors[0], self.expert)


def expert_layers(mixture: Mixture, model: Model) -> Iterator[Layer]:
    """Yield a float mixture's layers. Their values exist only once passes/experts/spell.py has spelled it out."""
    modules, narrowest = module_names(mixture.node), min(mixture.shape(side)[1] for side in SIDES)

    def entry(role: str, expert: int) -> Constant | None:
        stack = mixture.tensors.get(role)
        return stack and _Entry(f"{stack.name}[{expert}]", (stack,), (), model, expert)

    for expert in range(mixture.count):
        for side in SIDES:
            (n, k), named = mixture.shape(side), partial(mixture.value, side, expert)
            weight, bias = entry(f"{side}_weight", expert), entry(f"{side}_bias", expert)
            assert weight
            yield Layer(
                key=mixture.layer_key(side, expert),
                aliases=(weight.name, weight.tensors[0].name, *modules),
                op_type="expert",
                product=named("product"),
                input=named("input"),
                output=named("output" if bias else "product"),
                n=n,
                k=k,
                dtype=dtype_of(mixture.element_type),
                weight=weight,
                stored_transposed=False,
                bias=bias,
                expert=ExpertPlace(mixture.key, side, expert, narrowest),
            )


def router_products(node: NodeProto, flow: Flow) -> set[str]:
    """Return the outputs of the last products on the way to a mixture's choice of experts."""
    found, reached = set(), [node.input[1]]
    for name in reached:
        producer = flow.producer.get(name)
        if producer and is_op(producer, "MatMul", "Gemm"):
            found.add(name)
        elif producer and not is_op(producer, "Shape", "Size"):
            reached += [source for source in producer.input if source not in reached]
    return found

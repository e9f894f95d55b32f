"""This module counts what the MixQ nodes of a model have taken in."""

from dataclasses import dataclass

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.quantized import quantized_nodes
from mixq_onnx.ops.prologues import PLAIN
from mixq_onnx.passes.linear.merged_layers import parts_of


@dataclass(frozen=True)
class Fusions:
    layers: int
    nodes: int
    norms: int
    activations: int
    additions: int

    @classmethod
    def of(cls, model: Model) -> "Fusions":
        nodes = quantized_nodes(model)
        fusions = [node.op.fusion for node in nodes]
        prologues = [fusion.prologue for fusion in fusions if fusion.prologue != PLAIN]
        norms = sum(fusion.prologue.is_norm + fusion.normed_addend for fusion in fusions)
        activations = len([prologue for prologue in prologues if not prologue.is_norm])
        additions = len([add for fusion in fusions for add in (fusion.addend, fusion.residual) if add])
        return cls(sum(len(parts_of(node)) for node in nodes), len(nodes), norms, activations, additions)

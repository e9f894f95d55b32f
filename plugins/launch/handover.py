"""The steps of a layer's prologue that the product before it can take over, where nothing else reads its result."""

from dataclasses import replace
from enum import Enum

from mixq_onnx.ops.fusion import Fusion, fusions
from mixq_onnx.ops.prologues import PLAIN
from mixq_onnx.plugins.launch.layer import LayerSpec


class Handover(Enum):
    ADD = "add"
    """The product takes the addend as its residual. The norm then reads one tensor, and writes no sum."""
    GATE = "gate"
    """The product applies the gated activation, so half as much is written and read."""

    def given_by(self, first: LayerSpec) -> LayerSpec:
        """Return the first layer with any residual that it gains."""
        return _with_fusion(first, replace(first.fusion, residual=True)) if self is Handover.ADD else first

    def rest_of(self, second: LayerSpec) -> LayerSpec:
        """Return the second layer without the step."""
        fusion = second.fusion
        if self is Handover.GATE:
            return _with_fusion(second, replace(fusion, prologue=PLAIN))
        return _with_fusion(
            second, replace(fusion, addend=False, emits=None if fusion.emits == "sum" else fusion.emits)
        )


def can_follow(first: LayerSpec, second: LayerSpec) -> bool:
    """Return whether both layers run on hopper.cu, and TMA writes what the second reads."""
    are_plain = not any(spec.converts_weights or spec.spare_slots for spec in (first, second))
    are_alike = first.dtype == second.dtype and first.op.counted == second.op.counted
    return are_plain and are_alike and first.item_bytes == 2 and first.n % 16 == 0 and not second.fusion.lead


def handover_between(first: LayerSpec, second: LayerSpec) -> Handover | None:
    """Return what the first product can do for a layer that can follow it."""
    if first.fusion.residual or first.op.heads:
        return None
    if second.fusion.addend and not second.fusion.normed_addend:
        return Handover.ADD if replace(first.fusion, residual=True) in fusions() else None
    return Handover.GATE if second.fusion.prologue.is_gated else None


def _with_fusion(spec: LayerSpec, fusion: Fusion) -> LayerSpec:
    return replace(spec, op_type=replace(spec.op, fusion=fusion).name)

"""These passes move an activation function into the quantizing pass of the layer after it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.graph.walk import attributes
from mixq_onnx.ops import prologues
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.vectors import ALIGNMENT
from mixq_onnx.passes.arithmetic import Factor, polynomial, product
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.fusion.layer_rule import LayerRule, Site, check_fusable, convert
from mixq_onnx.passes.fusion.region import Region, boundary, region_from
from mixq_onnx.passes.patterns import constant, either, node, value


class _Activation(NamedTuple):
    prologue: prologues.Prologue
    title: str
    spellings: Sequence[Sequence[Factor]]
    """Each lists the factors of a product, among which a gated form has one more."""
    gated_title: str | None = None


_X = value("x")
_SLOPE = math.sqrt(2 / math.pi)
_ERF = node("Erf", polynomial("x", [0, math.sqrt(0.5)]))
_TANH = node("Tanh", polynomial("x", [0, _SLOPE, 0, 0.044715 * _SLOPE]))
_ACTIVATIONS = (
    _Activation(prologues.RELU, "ReLU", [[node("Relu", _X)]]),
    _Activation(prologues.GELU, "GELU", [[node("Gelu", _X, approximate=b"none")], [0.5, _X, _ERF + 1]]),
    _Activation(prologues.GELU_TANH, "GELU", [[node("Gelu", _X, approximate=b"tanh")], [0.5, _X, _TANH + 1]]),
    _Activation(prologues.SILU, "SiLU", [[node("Swish", _X, alpha=1)], [_X, node("Sigmoid", _X)]], "SwiGLU"),
)
"""A new activation needs one entry here. `ops/prologues.py` says whether an op has it alone, with a gate, or both."""

_ALONE = [each for each in _ACTIVATIONS if each.prologue in prologues.ACTIVATIONS]
_WITH_A_GATE = [each for each in _ACTIVATIONS if each.prologue in prologues.GATED]
_TITLES = [each.title for each in _ALONE] + [each.gated_title or f"gated {each.title}" for each in _WITH_A_GATE]

_UNGATED = either(
    *(product(*factors).labelled(prologue=each.prologue) for each in _ALONE for factors in each.spellings)
)
GATED_ACTIVATION = either(
    *(
        product(value("up"), *factors).labelled(prologue=prologues.GATED[each.prologue])
        for each in _WITH_A_GATE
        for factors in each.spellings
    )
)
"""This is activation(x) * up."""
AFTER_A_LEAD = node("Concat", value("lead"), _UNGATED.named("activated"))
"""This is an MLP's hidden values beside attention's result, where the two share their last layer."""
_CURVE = node(
    ("Gelu", "Erf", "Tanh", "Sigmoid", "Swish", "Relu", "LeakyRelu", "Elu", "Softplus", "Mish", "HardSwish"), ...
)
_ANOTHER_ACTIVATION = product(_CURVE | _CURVE + constant("term"), ...)


class FuseActivations(LayerRule[tuple[Region, str]]):
    kind = "activation"
    before = _UNGATED | GATED_ACTIVATION | _ANOTHER_ACTIVATION
    through_casts = True

    def has_room(self, layer: QuantizedNode) -> bool:
        return layer.op.fusion.prologue == prologues.PLAIN

    def check(self, site: Site) -> tuple[Region, str]:
        """Return the activation's nodes, and the fused op's input."""
        layer, _, found = site
        if not (prologue := found.get("prologue")):
            *titles, last = dict.fromkeys(_TITLES)
            raise Declined(f"a fused op has only {', '.join(titles)} and {last}")
        if prologue.is_gated:
            check_fusable(layer, Fusion(prologue))  # If this fails, gate and up were not merged for the layer.
        region = region_from(site, *(found[role] for role in ("x", "up") if role in found))
        x = _gate_and_up(site) if prologue.is_gated else region.x
        if self.editor.is_needed(layer.node.input[0], [layer.node]):
            raise Declined("other nodes need its result too")
        check_fusable(layer, Fusion(prologue))
        return region, x

    def replace(self, site: Site, checked: tuple[Region, str]) -> str:
        (region, x), prologue = checked, site.captures["prologue"]
        if not prologue.is_gated:
            self.editor.stand_in(site.layer.node.input[0], x)
        self.editor.freeze(region.inputs)
        return convert(self.editor, site.layer, Fusion(prologue), {"x": x})


class FuseLeads(LayerRule[tuple[Region, Fusion, int]]):
    kind = "activation"
    before = AFTER_A_LEAD
    through_casts = True

    def has_room(self, layer: QuantizedNode) -> bool:
        return layer.op.fusion.prologue == prologues.PLAIN

    def check(self, site: Site) -> tuple[Region, Fusion, int]:
        """Return the activation's nodes, the fusion, and the columns of the lead."""
        (layer, view, found), shapes, joined = site, self.editor.shapes, site.layer.node.input[0]
        lead, width = boundary(view, found["lead"]), shapes.width(found["lead"]) or 0
        if not shapes.is_last_axis(attributes(view.producer(joined))["axis"], joined):
            raise Declined("the Concat after it joins tokens, and not columns")
        if not lead or width not in range(ALIGNMENT, layer.k, ALIGNMENT):
            raise Declined(f"the Concat's first part isn't a multiple of {ALIGNMENT} columns of {site.dtype}")
        region = region_from(site, found["x"], result=found["activated"], width=layer.k - width)
        if self.editor.is_needed(joined, [layer.node]):
            raise Declined("other nodes need its result too")
        check_fusable(layer, fusion := Fusion(found["prologue"], lead=True))
        return region, fusion, width

    def replace(self, site: Site, checked: tuple[Region, Fusion, int]) -> str:
        region, fusion, width = checked
        self.editor.freeze(region.inputs)
        values = {"x": region.x, "lead": str(boundary(site.view, site.captures["lead"]))}
        return convert(self.editor, site.layer, fusion, values, lead_width=width)


def _gate_and_up(site: Site) -> str:
    """Return the value that holds gate and up side by side, as a merged node or a model's own layer gives it."""
    gate, up = (_half(site, site.captures[role]) for role in ("x", "up"))
    if not gate or (gate, up) != ((gate[0], 0), (gate[0], 1)):
        raise Declined("its gate and up are not the first and second half of one value")
    return gate[0]


def _half(site: Site, name: str) -> tuple[str, int] | None:
    """Return the value whose columns this is half of, and 0 or 1 for which half."""
    editor, k, half = site.view.editor, site.layer.k, boundary(site.view, name)
    if not half or not (cut := editor.made_by(half, site.layer.node, "Split", "Slice")):
        return None
    whole = cut.input[0]
    if (editor.shapes.width(half), editor.shapes.width(whole)) != (k, 2 * k):
        return None
    if cut.op_type == "Split":
        return (whole, list(cut.output).index(half)) if len(cut.output) == 2 else None
    run = editor.shapes.integers.run_of(cut)
    return (whole, 0 if run[1] == 0 else 1) if run and run[1] in (0, k, -k) else None

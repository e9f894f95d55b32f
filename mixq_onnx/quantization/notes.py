"""This module writes the summary's notes, on everything that was done otherwise than the user might assume."""

from collections.abc import Iterator, Mapping, Sequence

from onnx import TensorProto

from mixq_onnx.graph.experts import quantized_mixtures
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.quantized import quantized_nodes
from mixq_onnx.graph.walk import all_nodes, initializers, is_op, opset_of, reads
from mixq_onnx.graph.widen import uses_type
from mixq_onnx.ops.experts import EXPERT_SCHEMES
from mixq_onnx.passes.base import Match
from mixq_onnx.passes.fp16.bf16_ops import BF16_OPSET
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.quantization.calibration.statistics import Statistics
from mixq_onnx.quantization.calibration.taps import out_of_reach
from mixq_onnx.quantization.planning.choice import Choice, is_count
from mixq_onnx.quantization.planning.recipes import Recipes
from mixq_onnx.quantization.planning.schemes import DEFAULT_SCHEME
from mixq_onnx.support.wording import first_of


def notes(source: Model, layers: Sequence[Layer], statistics: Statistics | None, recipes: Recipes) -> Iterator[str]:
    """`statistics` is None if there was no data."""
    if statistics is None:
        if guessed := [key for key, recipe in recipes.items() if recipe.columns and is_count(recipe.choice.outliers)]:
            yield f"Without data, the outlier columns of {_some(guessed)} are those with the largest weights."
        if plain := [key for key, recipe in recipes.items() if _expects_data(recipe.choice)]:
            cure = "Pass --calib or --stats for less error."
            yield f"Without data, {_some(plain)} got no gains and no compensated rounding. {cure}"
    else:
        yield from _uncalibrated(source, [layer for layer in layers if layer.key not in statistics])
        if bad := [layer.key for layer in layers if layer.key in statistics and statistics[layer.key].bad_rows]:
            yield f"The source model gives NaN or infinity to {_some(bad)}. Calibration left those tokens out."
        yield from _idle(source, [each for each in layers if each.key in statistics], statistics)
    asked = {layer: count for layer in layers if is_count(count := recipes[layer.key].choice.outliers)}
    if narrow := [layer for layer, count in asked.items() if layer.k <= count]:
        keys = [layer.key for layer in narrow]
        yield f"--outliers {asked[narrow[0]]} covers every column of {_some(keys)}, which keep all but one in float."


def _expects_data(choice: Choice) -> bool:
    """Return whether a layer would usually have data, as one whose columns a plan lists had."""
    return bool(choice.rotate and choice.op.rows) or (isinstance(choice.outliers, tuple) and bool(choice.outliers))


def on_experts(taken: Sequence[Match], layers: Sequence[Layer], choices: Mapping[str, Choice]) -> Iterator[str]:
    """`taken` says what became of each mixture of experts."""
    for reason in dict.fromkeys(match.reason for match in taken if match.reason):
        keys = [match.key for match in taken if match.reason == reason]
        yield f"The mixture of experts at {first_of(keys)} stays float, since {reason}."
    asked = {choices[layer.key] for layer in layers if layer.expert}
    if other := {choice.scheme for choice in asked}.difference(EXPERT_SCHEMES):
        yield f"Experts can't be stored in {min(other)}, so they got {DEFAULT_SCHEME}."
    if any(choice.dynamic_outliers for choice in asked):
        yield "Experts find no outliers at run time. They have those that calibration found."


def conversion(loaded: Model, quantized: Model) -> Iterator[str]:
    if (before := opset_of(loaded.proto)) != (after := opset_of(quantized.proto)):
        for_bf16 = after == BF16_OPSET and uses_type(quantized.proto, TensorProto.BFLOAT16)
        cause = "bf16 needs" if for_bf16 else "the MixQ functions need"
        yield f"Converted from opset {before} to {after}, which {cause}."
    layers = quantized_nodes(quantized)
    wide = [layer.key for layer in layers if layer.tensors["column_gain"].data_type == TensorProto.FLOAT]
    mixtures = quantized_mixtures(quantized)
    wide += [mixture.key for mixture in mixtures if mixture.element_type == TensorProto.FLOAT]
    if 0 < len(wide) < len(layers) + len(mixtures):
        yield f"The inputs and outputs of {_some(wide)} stay fp32, in which they can't overflow."


def _uncalibrated(source: Model, layers: Sequence[Layer]) -> Iterator[str]:
    enclosing = out_of_reach(source.proto.graph)
    for op_type in dict.fromkeys(enclosing.get(layer.product) for layer in layers):
        some = _some([layer.key for layer in layers if enclosing.get(layer.product) == op_type])
        if op_type:
            yield f"Calibration can't look inside {op_type}, so {some} got weight-only quantization."
        else:
            yield f"Calibration never reached {some}, which got weight-only quantization."


def _idle(source: Model, layers: Sequence[Layer], statistics: Statistics) -> Iterator[str]:
    """A layer whose input no sample can change, such as the zeros that DETR's decoder starts from, needs no note."""
    idle = [layer for layer in layers if not statistics[layer.key].peak.any()]
    fixed = _fixed_values(source) if idle else set()
    if keys := [layer.key for layer in idle if layer.input not in fixed]:
        yield f"Calibration gave only zeros to {_some(keys)}, so it learned nothing there. Use other samples."


def _fixed_values(source: Model) -> set[str]:
    """Return the values that depend on the inputs' shapes at most, and not on their contents."""
    fixed = {"", *initializers(source.proto.graph)} - {value.name for value in source.inputs}
    for node in all_nodes(source.proto.graph):
        if is_op(node, "Shape", "Size") or fixed.issuperset(node.input[:1] if is_op(node, "CastLike") else reads(node)):
            fixed.update(node.output)
    return fixed


def _some(keys: Sequence[str]) -> str:
    return f"layer '{keys[0]}'" + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")

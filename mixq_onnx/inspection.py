"""This module lists a model's layers, and what `quantize` would do with each. It needs no data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mixq_onnx.graph.defaults import require_inputs, settings
from mixq_onnx.graph.experts import Mixture, quantized_mixtures
from mixq_onnx.graph.gaps import Outside
from mixq_onnx.graph.load import ModelSource, load_model
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.quantized import QuantizedNode, quantized_nodes
from mixq_onnx.graph.walk import opset_of
from mixq_onnx.ops import Attention
from mixq_onnx.ops.experts import SIDES
from mixq_onnx.passes.base import Match, Outcome
from mixq_onnx.passes.experts.take import take_experts
from mixq_onnx.passes.linear.find import FUSED_ATTENTION, find_layers
from mixq_onnx.passes.linear.layer import Layer, Skipped
from mixq_onnx.passes.linear.merged_layers import parts_of
from mixq_onnx.passes.linear.replace import with_placeholders
from mixq_onnx.passes.order import fuse, normalized
from mixq_onnx.passes.outside import outside_on_gpu
from mixq_onnx.quantization.converted_source import ConvertedSource
from mixq_onnx.quantization.planning.choice import Choice
from mixq_onnx.quantization.planning.selection import Patterns, select
from mixq_onnx.support.errors import MixQError

TO_BE_QUANTIZED = "to be quantized"


@dataclass(frozen=True)
class Row:
    key: str
    op_type: str
    state: str
    """Its scheme, TO_BE_QUANTIZED, FUSED_ATTENTION, or why it is skipped."""
    weight: str = ""
    n: int | None = None
    k: int | None = None
    outliers: int | None = None


@dataclass(frozen=True)
class Inspection:
    rows: tuple[Row, ...]
    size: int
    opset: int
    _model: Model
    _chosen: Sequence[Layer]
    _skipped: Sequence[Skipped]

    def unfused(self) -> list[Match]:
        """List what fusion declines."""
        return [match for match in self._fused.matches if match.reason]

    def outside(self) -> tuple[Outside, ...]:
        """List what stays outside our kernels: in a quantized model as it is, and in any other once it is quantized."""
        return outside_on_gpu(self._model if quantized_nodes(self._model) else self._fused.model, self._skipped)

    @cached_property
    def _fused(self) -> Outcome[Match]:
        """The result of fusion, with the chosen float layers taken as quantized in one scheme."""
        model, choice = self._model, Choice("w8a16")
        if self._chosen:
            try:
                model, layers = ConvertedSource(model, self._chosen, None).for_choices([choice])
            except MixQError as error:
                return Outcome(model, tuple(Match(layer.key, None, str(error), kind="layer") for layer in self._chosen))
            model = with_placeholders(model, (layers[layer.key] for layer in self._chosen), choice.op)
        return fuse(model)


def inspect_model(
    source: ModelSource,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    quantize_head: bool = False,
    float_embeddings: bool = False,
) -> Inspection:
    loaded = load_model(source)
    model = normalized(require_inputs(prepare(loaded), settings(loaded)))
    quantized = {node.key: node for node in quantized_nodes(model)}
    neutral, mixtures, _ = take_experts(model)
    stored = {mixture.key: mixture for mixture in quantized_mixtures(model)}
    found = find_layers(neutral)
    chosen = select(
        found, neutral, include=include, exclude=exclude, quantize_head=quantize_head, float_embeddings=float_embeddings
    )
    rows: list[Row] = []
    for layer, choice in zip(found, chosen, strict=True):
        if layer.key in quantized:
            rows += _quantized_rows(quantized[layer.key])
        else:
            rows += _expert_rows(stored[layer.key]) if layer.key in stored else [_float_row(layer, choice)]
    rows += [Row(match.key, match.kind, f"skipped: {match.reason}") for match in mixtures if match.reason]
    layers = [layer for layer in chosen if isinstance(layer, Layer)]
    skipped = [layer for layer in chosen if isinstance(layer, Skipped)]
    return Inspection(tuple(rows), loaded.size_on_disk, opset_of(model.proto), model, layers, skipped)


def _quantized_rows(node: QuantizedNode) -> list[Row]:
    state = f"{node.op.scheme} with dynamic outliers" if node.op.dynamic else node.op.scheme
    return [Row(key, node.op.name, state, n=n, k=node.k, outliers=node.outliers) for key, n in parts_of(node)]


def _expert_rows(mixture: Mixture) -> list[Row]:
    assert mixture.op
    return [
        Row(mixture.layer_key(side, expert), mixture.op.name, mixture.op.scheme, "", *mixture.shape(side), outliers)
        for expert in range(mixture.count)
        for side, outliers in zip(SIDES, map(mixture.outliers, SIDES), strict=True)
    ]


def _float_row(layer: Layer | Skipped, choice: Layer | Skipped) -> Row:
    if attention := Attention.named(layer.op_type):
        return Row(layer.key, layer.op_type, f"{FUSED_ATTENTION} in INT8" if attention.int8 else FUSED_ATTENTION)
    state = f"skipped: {choice.reason}" if isinstance(choice, Skipped) else TO_BE_QUANTIZED
    if isinstance(layer, Skipped):
        return Row(layer.key, layer.op_type, state)
    return Row(layer.key, layer.op_type, state, layer.aliases[0], layer.n, layer.k)

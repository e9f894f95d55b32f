"""This module selects the layers that the user wants quantized, among those that can be."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from mixq_onnx.data.roles import has_cache
from mixq_onnx.graph.experts import float_mixtures
from mixq_onnx.graph.model import Model, byte_size
from mixq_onnx.graph.quantized import quantized_nodes
from mixq_onnx.passes.linear.layer import Layer, Skipped
from mixq_onnx.passes.linear.merged_layers import parts_of
from mixq_onnx.quantization.calibration.taps import out_of_reach
from mixq_onnx.support.errors import MixQError

Patterns = str | Iterable[str] | None

HEAD = "the output head (--quantize-head quantizes it)"
LARGE_SHARE = 0.1
"""An embedding table or a head that is this much of the model is quantized unless the user says otherwise."""
_HEAD_WITHOUT_DATA = "the output head, whose outlier columns only data shows (pass --calib)"
_ANGLES = "it turns positions into angles, which need all of fp32's precision"


def large_bytes(model: Model) -> float:
    """Return the size from which a table or a head is large. Experts don't count, as a token reads few of them."""
    stacks = {stack.name: stack for mixture in float_mixtures(model) for stack in mixture.tensors.values()}
    return LARGE_SHARE * (model.size - sum(map(byte_size, stacks.values())))


def select(
    found: Sequence[Layer | Skipped],
    model: Model,
    *,
    include: Patterns,
    exclude: Patterns,
    quantize_head: bool,
    float_embeddings: bool,
    has_data: bool = True,
) -> list[Layer | Skipped]:
    """Return the same list, with the layers that are not wanted turned into skips."""
    layers = [layer for layer in found if isinstance(layer, Layer)]
    included = _matching(include, "--include", layers, model.name)
    excluded = _matching(exclude, "--exclude", layers, model.name)

    enclosing, least_bytes = out_of_reach(model.proto.graph), large_bytes(model)
    if has_cache(value.name for value in model.inputs):
        # Each generated token reads the whole head and a byte for every other weight, but only one row of a table.
        others = sum(layer.n * layer.k for layer in layers if not (layer.is_head or layer.expert))
        least_bytes = min(least_bytes, LARGE_SHARE / (1 - LARGE_SHARE) * others)

    def reason(layer: Layer) -> str | None:
        if layer.key in excluded:
            return "matches --exclude"
        if included and layer.key not in included:
            return "doesn't match --include"
        if layer.makes_angles:  # On a GPU, a MixQ node's float products keep only 11 bits of a position.
            return _ANGLES
        if not layer.is_head or quantize_head:
            return None
        if float_embeddings or layer.n * layer.k * layer.dtype.itemsize < least_bytes:
            return HEAD
        if op_type := enclosing.get(layer.product):
            return f"the output head, whose outlier columns calibration can't see inside {op_type}"
        return None if has_data else _HEAD_WITHOUT_DATA

    return [
        Skipped(layer.key, layer.op_type, why) if isinstance(layer, Layer) and (why := reason(layer)) else layer
        for layer in found
    ]


def by_layer(skipped: Iterable[Skipped], model: Model) -> list[Skipped]:
    """Return the skipped products of a prepared model, with an entry for each layer that a merged MixQ node holds."""
    keys = {node.key: [part.key for part in parts_of(node)] for node in quantized_nodes(model)}
    return [replace(entry, key=key) for entry in skipped for key in keys.get(entry.key, [entry.key])]


def _matching(patterns: Patterns, flag: str, layers: Sequence[Layer], model_name: str) -> set[str]:
    keys: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns or ():
        try:
            search = re.compile(pattern).search
        except re.error as error:
            raise MixQError(f"{flag} '{pattern}' is not a regular expression: {error}") from error
        matched = {layer.key for layer in layers if any(map(search, (layer.key, *layer.aliases)))}
        if layers and not matched:
            examples = ", ".join(f"'{layer.key}'" for layer in layers[:3])
            raise MixQError(
                f"{flag} '{pattern}' matches no layer of {model_name}. "
                f"Its layers have names such as {examples}; `mixq inspect` lists them all."
            )
        keys |= matched
    # One node stores a mixture of experts, so it is quantized as a whole or not at all.
    mixtures = {layer.expert.mixture for layer in layers if layer.expert and layer.key in keys}
    return keys | {layer.key for layer in layers if layer.expert and layer.expert.mixture in mixtures}

"""Tiny random models of each family, as both of PyTorch's exporters write them."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper
from support.attending import MASK, RIGHT_PADDED, attention_nodes, fused
from support.exports import tiny_export
from support.graphs import op_types

from mixq_onnx.graph.walk import attributes

EXPORTERS = pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
NODES = {
    "bert": {"PackedBias": 2},
    "gpt2": {"PackedBias": 2},
    "smollm2-cache": {"Bias": 2},
    "t5": {"PackedBias": 4, "Bias": 2},
    "vit": {"Packed": 2},
    "whisper": {"Packed": 1, "PackedBias": 1, "": 1},
}


def feed_for(model, mask, seed=0):
    random, feed = np.random.default_rng(seed), {}
    past = 3 * any("past" in value.name for value in model.graph.input)
    sizes = {"batch": len(mask), "past": past}
    for value in model.graph.input:
        kind = value.type.tensor_type
        shape = [dim.dim_value or sizes.get(dim.dim_param, mask.shape[1] - past) for dim in kind.shape.dim]
        if value.name.endswith("_mask"):
            feed[value.name] = mask
        elif value.name.endswith("_ids"):
            feed[value.name] = random.integers(0, 256 if "input" in value.name else 2, shape)
        else:
            feed[value.name] = random.normal(size=shape).astype(helper.tensor_dtype_to_np_dtype(kind.elem_type))
    return feed


def kinds(result):
    """One exporter hides later keys by -inf, and the other by a finite number, which takes a window."""
    return Counter(block.op_type.removeprefix("MixQAttention").removesuffix("Windowed") for block in result.attention)


@EXPORTERS
@pytest.mark.parametrize("name", NODES)
def test_every_block_is_fused_and_right_for_any_mask(name, exporter):
    source = onnx.load(tiny_export(name, exporter))
    mask = MASK[2:4] if name == "whisper" else MASK  # whose 1,500 frames are slow
    result = fused(source, [feed_for(source, mask)])
    assert kinds(result) == NODES[name]
    result = fused(source, [feed_for(source, mask)], 0.03, calib=[feed_for(source, mask[:2], 1)])
    assert kinds(result) == NODES[name]
    packed = {node.input[0] for node in attention_nodes(result.model) if "Packed" in node.op_type}
    assert all(node.op_type.startswith("MixQLinear") for node in result.model.graph.node if node.output[0] in packed)


@EXPORTERS
@pytest.mark.parametrize("name", ["gpt2", "smollm2-cache"])
def test_decoders_are_proved_causal_and_read_each_kv_head_once(name, exporter):
    source = onnx.load(tiny_export(name, exporter))
    result = fused(source, [feed_for(source, RIGHT_PADDED)], right_padded=True)
    for options in map(attributes, attention_nodes(result.model)):
        assert (options["causal"], options["kv_heads"]) == (1, 4 if name == "gpt2" else 2)
    assert op_types(result.model).count("Transpose") <= (1 if name == "gpt2" else 6)


@EXPORTERS
@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_removing_padding(name, exporter):
    source = onnx.load(tiny_export(name, exporter))
    feeds = [feed_for(source, MASK)]
    for options in ({}, {"calib": [feed_for(source, MASK, 1)], "tolerance": 0.03}):
        assert kinds(fused(source, feeds, where=MASK != 0, remove_padding=True, **options)) == {"Varlen": 2}

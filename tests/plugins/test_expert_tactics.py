"""The tactics that mixtures of experts of real sizes get. No GPU is needed."""

from dataclasses import replace

import pytest
from onnx import TensorProto

from mixq_onnx.ops import Experts
from mixq_onnx.ops.experts import EXPERT_SCHEMES
from mixq_onnx.plugins.launch.experts import ByExpert
from mixq_onnx.plugins.launch.experts_node import ExpertsNode
from mixq_onnx.plugins.launch.experts_spec import ExpertsSpec

SIZES = {  # experts, hidden, inner, top_k
    "granite": (32, 1024, 512, 8),
    "qwen3": (128, 2048, 768, 8),
    "gpt-oss": (32, 2880, 2880, 4),
    "mixtral": (8, 4096, 14336, 2),
    "deepseek-v3": (256, 7168, 2048, 8),
    "llama-4": (16, 5120, 8192, 1),
}


def node_of(name, scheme, group_size=32):
    *sizes, top_k = SIZES[name]
    return ExpertsNode(
        ExpertsSpec(Experts(scheme, "SwiGlu").name, TensorProto.FLOAT16, *sizes, 16, 16, top_k, group_size)
    )


@pytest.mark.parametrize("scheme", EXPERT_SCHEMES)
@pytest.mark.parametrize("name", SIZES)
@pytest.mark.parametrize(("architecture", "kibibytes"), [(90, 228), (80, 100)])
def test_every_product_has_two_buffers_and_its_blocks_fit_an_sm(architecture, kibibytes, name, scheme):
    for node in (node_of(name, scheme, size) for size in (32, 128)):
        for tactic in node.default_tactics(architecture, 132, node.row_bounds[-1]).values():
            products = [launch for launch in node.launches(tactic) if "STAGES" in dict(launch.kernel.defines)]
            assert len(products) == 2
            for launch in products:
                defines = dict(launch.kernel.defines)
                assert int(defines["STAGES"]) >= 2
                assert int(defines["RESIDENT"]) * (launch.shared_bytes + 1024) <= 1024 * kibibytes


@pytest.mark.parametrize(
    ("tokens", "entries"),
    [
        (1, ["decode", "decode"]),
        (32, ["sort", "prepare", "mixed", "prepare", "mixed"]),
        (256, ["sort", "prepare", "mixed", "prepare", "mixed", "sum"]),
    ],
)
def test_the_sum_of_a_few_pairs_is_no_launch_of_its_own(tokens, entries):
    node = node_of("qwen3", "w4a16")
    assert [launch.entry for launch in node.launches(node.candidates(tokens, 90, 132)[0])] == entries


def test_a_tile_is_a_little_larger_than_an_experts_share():
    tiles = {tokens: node_of("qwen3", "w8a8").candidates(tokens, 90, 132)[0].tile for tokens in (32, 256, 1024, 4096)}
    assert tiles == {32: 8, 256: 24, 1024: 80, 4096: 128}


def test_only_hoppers_product_of_16_bit_layers_takes_the_sum():
    spec = node_of("qwen3", "w8a8").spec
    assert ByExpert(16, 90, sums=True).fits(spec)
    assert not ByExpert(16, 80, sums=True).fits(spec)
    assert not ByExpert(64, 90, sums=True).fits(replace(spec, dtype=TensorProto.FLOAT))

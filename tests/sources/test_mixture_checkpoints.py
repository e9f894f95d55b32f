"""Checkpoints of mixtures of experts are exported, and their experts quantized."""

import numpy as np
import onnx
import pytest
import torch
from support.checkpoints import DECODER_SIZES, save_checkpoint
from support.feeds import WORDS
from support.graphs import op_types, run

import mixq_onnx
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.models.benchmarks.report import least_cosine
from mixq_onnx.passes.order import take_routing

FAMILIES = {
    "GptOssForCausalLM": ("ClampedSwiGlu", {"num_local_experts": 4, "swiglu_limit": 1.0}),
    # It has a sigmoid router with groups of experts, and a shared expert.
    "Glm4MoeForCausalLM": (
        "SwiGlu",
        {"n_routed_experts": 8, "moe_intermediate_size": 96, "first_k_dense_replace": 0, "n_group": 2, "topk_group": 1},
    ),
    # These two have code of their own for their experts, and Llama 4 for RoPE too.
    "Llama4ForCausalLM": ("SwiGlu", {"num_local_experts": 4, "intermediate_size_mlp": 64}),
    "DbrxForCausalLM": (
        "SwiGlu",
        {
            "d_model": 64,
            "attn_config": {"kv_n_heads": 1, "clip_qkv": 8.0, "rope_theta": 1e4},
            "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2},
        },
    ),
}
ROUTERS = {
    "GptOssForCausalLM": "MixQRouteSoftmaxNormalized",
    "Glm4MoeForCausalLM": "MixQRouteSigmoidCorrectedNormalized",
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_gives_its_own_answers(family, tmp_path, monkeypatch):
    monkeypatch.setenv("MIXQ_CACHE_DIR", str(tmp_path / "cache"))
    activation, sizes = FAMILIES[family]
    model = save_checkpoint(tmp_path / "checkpoint", family, **DECODER_SIZES, num_experts_per_tok=2, **sizes)
    mixq_onnx.quantize(tmp_path / "checkpoint", tmp_path / "out", scheme="w8a16", include="experts")
    quantized = onnx.load(tmp_path / "out" / "model.onnx")
    assert f"MixQExpertsW8A16Rotated_{activation}" in op_types(quantized)
    ids = np.random.default_rng(0).integers(len(WORDS), size=(1, 12))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(12)[None]}
    caches = {x.name: np.zeros((1, 1, 0, 32), np.float32) for x in quantized.graph.input if x.name not in feed}
    ((logits, *_),) = run(quantized, [feed | caches])
    assert least_cosine(logits, model(torch.tensor(ids)).logits.detach().numpy()) > 0.9995
    if family in ROUTERS:
        routed = take_routing(prepare(load_model(quantized))).model.to_proto()
        assert ROUTERS[family] in op_types(routed)
        assert least_cosine(run(routed, [feed | caches])[0][0], logits) > 0.9999


def test_a_recurrent_state_is_refused_with_the_reason(tmp_path, monkeypatch):
    monkeypatch.setenv("MIXQ_CACHE_DIR", str(tmp_path / "cache"))
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"], "mlp_only_layers": [0, 1]}
    save_checkpoint(tmp_path / "checkpoint", "Qwen3NextForCausalLM", **DECODER_SIZES | heads | layers)
    with pytest.raises(mixq_onnx.MixQError, match="its layer 1 caches no keys and values"):
        mixq_onnx.quantize(tmp_path / "checkpoint", tmp_path / "out")

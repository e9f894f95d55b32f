"""The generation suite's folders are made and timed on a CPU, where the MixQ nodes run as their functions."""

import json

import numpy as np
import pytest
import torch
from support.graphs import error, op_types

from mixq_onnx.execution.cpu import open_session
from mixq_onnx.graph.load import load_model
from mixq_onnx.models.architectures import Architecture
from mixq_onnx.models.benchmarks import generation
from mixq_onnx.models.benchmarks.crew import Results
from mixq_onnx.models.benchmarks.generators import BATCH, ONE, GenAi

SIZES = {"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 80, "head_dim": 32}
TINY = Architecture("LlamaForCausalLM", 64, SIZES | {"num_attention_heads": 2, "num_key_value_heads": 1})


def test_a_deepened_folder_is_the_model_whose_later_layers_repeat(tmp_path):
    pytest.importorskip("onnxruntime_genai")
    transformers = pytest.importorskip("transformers")
    peer, ours = (GenAi(TINY, tmp_path, (ONE,), form) for form in ("fp16", "w8a8"))
    for step in (peer.save, peer.export, ours.quantize, peer.deepen):
        step()
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "shallow", dtype=torch.float32)
    first, second = model.model.layers
    mixed = transformers.LlamaForCausalLM(model.config).model.layers[0]  # A copy starts after the first attention.
    mixed.load_state_dict(first.state_dict())
    mixed.input_layernorm, mixed.self_attn = second.input_layernorm, type(first.self_attn)(model.config, 0)
    mixed.self_attn.load_state_dict(second.self_attn.state_dict())
    mixed.self_attn.o_proj = first.self_attn.o_proj
    model.model.layers, model.config.num_hidden_layers = torch.nn.ModuleList([first, mixed, mixed, second]), 4
    ids, deep = np.arange(5, 12)[None], load_model(tmp_path / "fp16/model.onnx")
    feed = {value.name: np.zeros((1, 1, 0, 32), np.float16) for value in deep.inputs}
    logits = open_session(deep).run(["logits"], feed | {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0]
    with torch.no_grad():
        assert (
            error([[model(torch.from_numpy(ids), use_cache=False).logits[:, -1:].half().numpy()]], [[logits]]) < 0.005
        )
    assert op_types(deep.proto).count("GroupQueryAttention") == 4

    ours.build()
    decoder = json.loads((tmp_path / "w8a8/genai_config.json").read_text())["model"]["decoder"]
    assert (decoder["num_hidden_layers"], len(load_model(tmp_path / "w8a8/model.onnx").inputs)) == (4, 10)


def test_each_form_is_held_against_its_peer_or_else_fp16():
    results, contest = Results(), generation.CONTESTS["llama-8b"]
    times = {("m", "fp16"): {ONE: 6.0}, ("m", "w8a8"): {ONE: 3.0, BATCH: 4.0}, ("m", "w4a16"): {ONE: 2.0}}
    logits = {("m", "fp16"): np.ones((1, 4)), ("m", "w8a8"): np.ones((1, 4)), ("m", "w4a16"): np.array([[1, -1] * 2])}
    generation.add_rows(results, "m", contest, times, logits)
    assert [(row.band, row.speed) for row in results.rows] == [("m/w8a8/1+512", 2), ("m/w4a16/1+512", 3)]
    assert list(results.failures) == ["m, w4a16"]
    generation.add_rows(results := Results(), "m", contest, times | {("m", "vllm_fp8"): {ONE: 4.5, BATCH: 5.0}}, {})
    assert [row.speed for row in results.rows] == [1.5, 1.25, 2.25]

"""Tiny checkpoints through ONNX Runtime GenAI's builder for CUDA, and then quantized and run with no GPU."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from support.checkpoints import DECODER_SIZES, SENTENCES, save_checkpoint
from support.graphs import error, op_types

import mixq_onnx
from mixq_onnx.data.caches import cache_sizes
from mixq_onnx.data.filling import CacheSize
from mixq_onnx.data.settings import Settings
from mixq_onnx.execution.cpu import open_session
from mixq_onnx.graph.load import load_model

WINDOW, LENGTHS, STEPS = 5, (12, 3, 8), 4
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
LONG_ROPE = {"type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
FAMILIES = {
    "LlamaForCausalLM": {},
    "Qwen3ForCausalLM": {},
    "MistralForCausalLM": {"sliding_window": WINDOW},
    "Gemma3ForCausalLM": SLIDING | {"query_pre_attn_scalar": 32},
    "Phi3ForCausalLM": {"original_max_position_embeddings": 8, "rope_parameters": LONG_ROPE},
    "GptOssForCausalLM": SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 4},
}


@pytest.fixture(params=FAMILIES)
def built(request, tmp_path, monkeypatch):
    """Return the PyTorch model, and the folder of its export."""
    monkeypatch.syspath_prepend(Path(pytest.importorskip("onnxruntime_genai").__file__).with_name("models"))
    builder, sizes = import_module("builder"), DECODER_SIZES | {"num_hidden_layers": 2, "max_position_embeddings": 128}
    model = save_checkpoint(tmp_path / "checkpoint", request.param, **sizes, **FAMILIES[request.param])
    arguments = None, str(tmp_path / "checkpoint"), str(tmp_path / "genai"), "fp16", "cuda", str(tmp_path / "cache")
    options = builder.parse_extra_options(*arguments, ["hf_token=false"])
    config = options["hf_details"]["hf_config"]
    if local := config.rope_parameters.get("sliding_attention"):  # The builder expects Gemma 3's older configuration.
        config.rope_local_base_freq = local["rope_theta"]
        config.rope_parameters = config.rope_parameters["full_attention"]
    if request.param == "MistralForCausalLM":  # Without this the builder drops the window.
        config.layer_types = ["sliding_attention"] * 2
    builder.create_model(*arguments, **options)
    return model, tmp_path / "genai"


def logits_of(path, sequences):
    """Run prompts of uneven lengths in a batch, and then single tokens. Return each sequence's real logits."""
    session, sizes = open_session(path), cache_sizes(load_model(path), Settings())
    caches = {name: np.zeros((len(LENGTHS), 1, rows, size), np.float16) for name, (size, rows) in sizes.items()}
    names, results = [output.name for output in session.get_outputs()], [[] for _ in LENGTHS]
    for step in range(STEPS + 1):
        mask = np.arange(max(LENGTHS) + step) < np.add(LENGTHS, step)[:, None]
        ids = sequences[range(len(LENGTHS)), np.add(LENGTHS, step - 1), None] if step else sequences[:, : max(LENGTHS)]
        feed = {"input_ids": ids, "attention_mask": mask.astype(np.int64), **caches}
        outputs = dict(zip(names, session.run(None, feed), strict=True))
        caches = {name: outputs[name.replace("past_key_values", "present")] for name in caches}
        for own, logits, length in zip(results, outputs["logits"], LENGTHS, strict=True):
            own.extend(logits[:length])
    return np.concatenate(results).astype(np.float32)


def test_an_export_and_its_quantized_form_follow_pytorch_past_the_window(built, tmp_path):
    model, folder = built
    (text := tmp_path / "text.txt").write_text("\n".join([*SENTENCES, "a b c d e f g h i j"]))
    sequences = np.random.default_rng(0).integers(4, 14, (len(LENGTHS), max(LENGTHS) + STEPS))
    with torch.no_grad():
        whole = model(torch.from_numpy(sequences)).logits.numpy()
    expected = np.concatenate([logits[: length + STEPS] for logits, length in zip(whole, LENGTHS, strict=True)])
    assert error([[expected]], [[logits_of(folder / "model.onnx", sequences)]]) < 0.01

    result = mixq_onnx.quantize(folder, f"{tmp_path}/out/", calib=text)
    assert (result.probes > 0, op_types(result.model).count("GroupQueryAttention")) == (True, 2)
    assert error([[expected]], [[logits_of(tmp_path / "out/model.onnx", sequences)]]) < 0.08
    assert mixq_onnx.compare(folder, tmp_path / "out", text).outputs["logits"].kl < 0.002
    if "sliding_window_cache" in str(load_model(folder / "model.onnx").proto.graph.node):
        assert cache_sizes(load_model(folder / "model.onnx"), Settings())["past_key_values.0.key"] == CacheSize(
            32, WINDOW
        )

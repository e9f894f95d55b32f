"""Tiny language models of several families, on each of the roads that lead to ONNX Runtime GenAI."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from support.checkpoints import DECODER_SIZES, SENTENCES, save_checkpoint
from support.graphs import error

import mixq_onnx
from mixq_onnx.data.settings import Settings
from mixq_onnx.execution.genai import for_genai
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.save import save_model

WINDOW = 5
SIZES = DECODER_SIZES | {"num_hidden_layers": 2, "max_position_embeddings": 128}
SIZES["pad_token_id"] = None  # Its embedding would be zeros, of which a norm on the heads makes noise.
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_LONG_ROPE = {"type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
FAMILIES = {
    "Llama": {},
    "Qwen3": {},
    "Mistral": {"sliding_window": WINDOW},
    "Gemma3": _SLIDING | {"query_pre_attn_scalar": 32},
    "Phi3": {"original_max_position_embeddings": 2, "rope_parameters": _LONG_ROPE},
    "GptOss": _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 4},
}
_BUILDER_OPTIONS = {
    "builder": [],
    "pruned": ["prune_lm_head=true"],
    "paged": ["use_paged_attention=true", "paged_block_size=16", "num_blocks=32"],
}
PROMPTS = [[4, 9, 5, 11, 7, 6, 13, 8, 4, 10, 12, 5], [8, 12, 6], [9, 9, 4, 7, 13, 5, 11, 6]]
TOLERANCE = 0.15  # Phi's sharp attention makes 0.09 of the rounding. A wrong position or cache gives 0.4 or more.


def source_of(folder, family, road, **changes):
    """Return the PyTorch model, and its checkpoint or one of the builder's exports for CUDA."""
    model = save_checkpoint(folder / "checkpoint", f"{family}ForCausalLM", **SIZES | FAMILIES[family] | changes)
    (folder / "text.txt").write_text("\n".join([*SENTENCES, "a b c d e f g h i j", "j c f a i e b h d g"]))
    if road == "checkpoint":
        return model, folder / "checkpoint"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(pytest.importorskip("onnxruntime_genai").__file__).with_name("models"))
        builder = import_module("builder")
        arguments = None, str(folder / "checkpoint"), str(folder / "genai"), "fp16", "cuda", str(folder / "cache")
        options = builder.parse_extra_options(*arguments, ["hf_token=false", *_BUILDER_OPTIONS[road]])
        config = options["hf_details"]["hf_config"]
        if local := config.rope_parameters.get("sliding_attention"):  # The builder expects Gemma 3's older form.
            config.rope_local_base_freq = local["rope_theta"]
            config.rope_parameters = config.rope_parameters["full_attention"]
        if family == "Mistral":  # Without this the builder drops the window.
            config.layer_types = ["sliding_attention"] * 2
        builder.create_model(*arguments, **options)
    return model, folder / "genai"


def quantized(folder, family, road, **options):
    model, source = source_of(folder, family, road)
    mixq_onnx.quantize(source, f"{folder}/out/", calib=folder / "text.txt", **options)
    return model, folder / "out"


def for_cpu(folder, rewrite=lambda model: model):
    """Write the graph and the configuration that a build starts from, with neither the kernels nor CUDA."""
    settings = Settings.within(folder)
    given = settings.read("genai_config.json") or None
    model, config = for_genai(load_model(folder / "model.onnx"), settings, given, insists=True)
    config["model"]["decoder"]["session_options"] = {}
    shutil.copytree(folder, target := folder.with_name("cpu"), ignore=shutil.ignore_patterns("*.onnx*"))
    save_model(rewrite(model), target / "model.onnx")
    (target / "genai_config.json").write_text(json.dumps(config))
    return target


def next_logits(model, text):
    with torch.no_grad():
        return model(torch.tensor([text])).logits[0, -1].numpy()


def worst_error(folder, model, prompts=PROMPTS, steps=6):
    """Let GenAI's Generator continue uneven prompts, and hold each step's logits against PyTorch's."""
    genai, texts, worst = import_module("onnxruntime_genai"), [list(prompt) for prompt in prompts], 0
    search, longest = genai.GeneratorParams(loaded := genai.Model(str(folder))), max(map(len, prompts))
    search.set_search_options(batch_size=len(texts), max_length=longest + 20, min_length=longest + 20)
    generator = genai.Generator(loaded, search)
    padding = json.loads((folder / "genai_config.json").read_text())["model"]["pad_token_id"]
    generator.append_tokens(np.array([text + [padding] * (longest - len(text)) for text in texts]))
    for _ in range(steps):
        expected = np.stack([next_logits(model, text) for text in texts])
        worst = max(worst, error([[expected]], [[generator.get_logits()[:, 0].astype(np.float32)]]))
        generator.generate_next_token()
        for text, token in zip(texts, generator.get_next_tokens(), strict=True):
            text.append(int(token))
    return worst

"""Built folders generate in ONNX Runtime GenAI on the GPU, with CUDA graphs on, as PyTorch does."""

import json

import numpy as np
import pytest
from support.decoders import FAMILIES, PROMPTS, TOLERANCE, next_logits, quantized, worst_error
from support.gpu import needs_gpu

import mixq_onnx
from mixq_onnx.execution.serving import Generating

pytestmark = needs_gpu
PAGED = [family for family in FAMILIES if family != "Phi3"]  # Its tiny limit is no multiple of a page.


def built(folder, family, road, cache, **options):
    pytest.importorskip("onnxruntime_genai")
    model, source = quantized(folder, family, road, cache=cache)
    mixq_onnx.build(source, folder / "built", runtime="onnxruntime", genai=True, tune=False, **options)
    return model, folder / "built"


@pytest.mark.parametrize(
    ("family", "road", "cache"),
    [
        *((family, road, "float") for family in FAMILIES for road in ("checkpoint", "builder")),
        *(("Llama", "checkpoint", "int8"), ("Gemma3", "pruned", "int8")),
    ],
)
def test_uneven_prompts_go_on_past_the_window(family, road, cache, tmp_path):
    model, folder = built(tmp_path, family, road, cache)
    assert max(worst_error(folder, model, prompts) for prompts in (PROMPTS, PROMPTS[1:2])) < TOLERANCE


@pytest.mark.parametrize(("family", "cache"), [("Phi3", "float"), ("Qwen3", "int8")])
def test_a_build_for_an_older_gpu_generates_with_the_portable_kernels(family, cache, tmp_path):
    model, folder = built(tmp_path, family, "checkpoint", cache, architectures=[80])
    assert max(worst_error(folder, model, prompts) for prompts in (PROMPTS, PROMPTS[1:2])) < TOLERANCE


@pytest.mark.parametrize(("family", "cache"), [*((family, "float") for family in PAGED), ("Llama", "int8")])
def test_the_engine_serves_requests_of_mixed_lengths(family, cache, tmp_path):
    model, folder = built(tmp_path, family, "paged", cache)
    loaded = Generating(folder, json.loads((folder / "genai_config.json").read_text())["model"]["decoder"], exact=True)
    texts, counts = [list(prompt) for prompt in PROMPTS], [9, 25, 4]
    for tokens in loaded.tokens([*map(np.array, PROMPTS)], counts):
        for number, token in tokens.items():
            logits = np.delete(every := next_logits(model, texts[number]), model.config.eos_token_id)
            assert every[token] > logits.max() - 3 * TOLERANCE * logits.std()
            texts[number].append(token)
    assert [len(text) - len(prompt) for text, prompt in zip(texts, PROMPTS, strict=True)] == counts

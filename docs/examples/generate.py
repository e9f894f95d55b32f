"""Quantize an ONNX Runtime GenAI model, and generate text on the GPU with it and with its source.

pip install onnxruntime-genai-cuda onnx-ir torch transformers
python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M -p fp16 -e cuda -o smollm2
python generate.py smollm2 smollm2-mixq calibration.txt held-out.txt
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime as ort
from tokenizers import Tokenizer

import mixq_onnx

ort.preload_dlls()  # GenAI doesn't find pip's CUDA libraries by itself.
import onnxruntime_genai as genai  # noqa: E402

PROMPT, TOKENS = "The water cycle has three main steps.", 48
WINDOW, WINDOWS = 256, 8


def feeds(folder: Path, text: Path) -> Iterator[dict[str, np.ndarray]]:
    """Yield windows of the text, each as a first step, whose caches are empty."""
    decoder = json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder"]
    empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float16)
    layers = range(decoder["num_hidden_layers"])
    caches = {f"past_key_values.{layer}.{part}": empty for layer in layers for part in ("key", "value")}
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text.read_text("utf-8")).ids
    for start in np.linspace(0, max(len(ids) - WINDOW, 0), WINDOWS, dtype=int):
        window = np.array([ids[start : start + WINDOW]])
        yield {"input_ids": window, "attention_mask": np.ones_like(window), **caches}


def generate(folder: Path) -> str:
    """Continue the prompt greedily. This is plain GenAI: the folder's configuration names the op library."""
    model = genai.Model(str(folder))
    tokenizer, settings = genai.Tokenizer(model), genai.GeneratorParams(model)
    settings.set_search_options(max_length=TOKENS, do_sample=False)
    generator = genai.Generator(model, settings)
    generator.append_tokens(tokenizer.encode(PROMPT))
    while not generator.is_done():
        generator.generate_next_token()
    return tokenizer.decode(generator.get_sequence(0))


def main(source: Path, output: Path, calibration: Path, held_out: Path) -> int:
    # The quantized model goes beside genai_config.json, where `build` looks for that file and for the tokenizer.
    original, quantized = source / "model.onnx", source / "quantized.onnx"
    mixq_onnx.quantize(original, quantized, calib=feeds(source, calibration))
    mixq_onnx.build(quantized, output, runtime="onnxruntime")

    texts = [generate(source), generate(output)]
    print(f"source:    {texts[0]!r}\nquantized: {texts[1]!r}\nthe same:  {texts[0] == texts[1]}")
    comparison = mixq_onnx.compare(original, quantized, feeds(source, held_out), backend="cuda")
    print(f"KL on held-out text: {comparison.outputs['logits'].kl:.4f}")
    return 0 if comparison.passed else 1


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))

"""Quantize an ONNX Runtime GenAI model, and generate text on the GPU with it and with its source.

pip install onnxruntime-genai-cuda onnx-ir torch transformers
python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p fp16 -e cuda -o smollm2
python generate.py smollm2 smollm2-mixq calibration.txt held-out.txt
"""

import sys
from pathlib import Path

import onnxruntime as ort

import mixq_onnx

ort.preload_dlls()  # GenAI doesn't find pip's CUDA libraries by itself.
import onnxruntime_genai as genai  # noqa: E402

PROMPT, TOKENS = "The water cycle has three main steps.", 48
WINDOW, WINDOWS = 256, 8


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
    quantized, built = output / "quantized", output / "gpu"
    mixq_onnx.quantize(source, quantized, calib=calibration, window=WINDOW, samples=WINDOWS)
    mixq_onnx.build(quantized, built, runtime="onnxruntime")

    texts = [generate(source), generate(built)]
    print(f"source:    {texts[0]!r}\nquantized: {texts[1]!r}\nthe same:  {texts[0] == texts[1]}")
    comparison = mixq_onnx.compare(source, quantized, held_out, window=WINDOW, samples=WINDOWS, backend="cuda")
    print(f"KL on held-out text: {comparison.outputs['logits'].kl:.4f}")
    return 0 if comparison.passed else 1


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))

"""This module writes a Llama in standard ops with random fp16 weights, for measuring time and memory at full size."""

from pathlib import Path

import numpy as np
from onnx import TensorProto

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.save import save_model
from mixq_onnx.models.llama import BRANCH_GAIN, Llama, gated_mlp, rms_norm
from mixq_onnx.models.random_model import RandomModel
from mixq_onnx.passes.normalize.attention import by_head, merged
from mixq_onnx.support.progress import Progress, silent


def generate(folder: Path, shape: Llama, samples: int = 8, tokens: int = 256, progress: Progress = silent) -> Path:
    """Write FOLDER/model.onnx, one weight at a time, and random token ids to FOLDER/calib and FOLDER/eval."""
    path = folder / "model.onnx"
    save_model(_model(shape), path, progress)
    random = np.random.default_rng(0)
    for part in ("calib", "eval"):
        (folder / part).mkdir(exist_ok=True)
        for index in range(samples):
            np.savez(folder / part / f"{index:03}.npz", input_ids=random.integers(shape.vocabulary, size=(1, tokens)))
    return path


def _model(shape: Llama) -> Model:
    b, width, half = RandomModel("llama_shaped"), shape.width, shape.head_size // 2
    x = b("Gather", b.weight("embedding", (shape.vocabulary, width), 1), "input_ids")
    positions = b("Range", 0, b("Gather", b("Shape", "input_ids"), 1), 1)
    column = b("Unsqueeze", positions, [1])
    angles = b("Mul", b.fp32(column), np.tile(1e4 ** (-np.arange(half) / half), 2).astype(np.float32))
    cos, sin = (b("Cast", b(wave, angles), to=b.kind) for wave in ("Cos", "Sin"))
    causal = b("LessOrEqual", positions, column)

    def rotated(heads: str) -> str:
        swapped = b("Gather", heads, np.roll(np.arange(2 * half), half), axis=-1)
        turned = b("Mul", swapped, np.repeat([-1, 1], half).astype(b.dtype))
        return b("Add", b("Mul", heads, cos), b("Mul", turned, sin))

    for prefix in (f"blocks.{index}." for index in range(shape.layers)):
        normed = rms_norm(b, x, shape.gamma)
        q, k, v = (by_head(b, b.linear(f"{prefix}{n}_proj", normed, width, width), shape.heads, width) for n in "qkv")
        scores = b("MatMul", rotated(q), b("Transpose", rotated(k), perm=[0, 1, 3, 2]))
        weights = b("Softmax", b("Where", causal, b("Mul", scores, shape.head_size**-0.5), -np.inf))
        context = merged(b, b("MatMul", weights, v), width)
        x = b("Add", x, b.linear(f"{prefix}o_proj", context, width, width, BRANCH_GAIN))
        x = b("Add", x, gated_mlp(b, prefix, rms_norm(b, x, shape.gamma), width, shape.intermediate, BRANCH_GAIN))
    b.linear("lm_head", rms_norm(b, x, shape.gamma), width, shape.vocabulary)
    b.graph.input.append(b.value("input_ids", ["batch", "tokens"], TensorProto.INT64))
    return b.finished(b.value("logits", ["batch", "tokens", shape.vocabulary]))

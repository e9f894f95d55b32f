"""A decoder of Llama's shape with random fp16 weights, for measuring time and memory at full size."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from mixq_onnx.graph.model import Model, Weights, as_bytes
from mixq_onnx.graph.save import save_model
from mixq_onnx.support.progress import Progress, silent

_OUTLIER_CHANNELS = 6  # as in trained models, a few channels of every norm are far larger than the rest
_OUTLIER_GAIN = 20


@dataclass(frozen=True)
class Shape:
    """The defaults are Llama-2-7B's."""

    blocks: int = 32
    width: int = 4096
    hidden: int = 11008
    heads: int = 32
    vocabulary: int = 32000


def generate(folder: Path, shape: Shape, samples: int = 8, tokens: int = 256, progress: Progress = silent) -> Path:
    """Write FOLDER/model.onnx, one weight at a time, and random token ids to FOLDER/calib and FOLDER/eval."""
    path = folder / "model.onnx"
    save_model(_Builder(shape).model(), path, progress)
    random = np.random.default_rng(0)
    for part in ("calib", "eval"):
        (folder / part).mkdir(exist_ok=True)
        for index in range(samples):
            np.savez(folder / part / f"{index:03}.npz", input_ids=random.integers(shape.vocabulary, size=(1, tokens)))
    return path


def _random(seed: int, dims: tuple[int, int], deviation: float) -> np.ndarray:
    """Picking from a pool of normal values is several times faster than drawing each one."""
    random = np.random.default_rng(seed)
    pool = random.normal(0, deviation, 1 << 16).astype(np.float16)
    return as_bytes(pool[random.integers(len(pool), size=dims, dtype=np.uint16)])


class _Builder:
    def __init__(self, shape: Shape) -> None:
        self.shape, self.weights = shape, Weights()
        self.nodes: list[NodeProto] = []
        self.tensors: list[TensorProto] = []

    def model(self) -> Model:
        x = self.op("Gather", self.weight("embedding", (self.shape.vocabulary, self.shape.width), 1.0), "input_ids")
        length = self.op("Gather", self.op("Shape", "input_ids"), self.constant(1))
        positions = self.op("Range", self.constant(0), length, self.constant(1))
        column = self.op("Unsqueeze", positions, self.constant([1]))
        half = self.shape.width // self.shape.heads // 2
        frequencies = self.constant(np.tile(1e4 ** (-np.arange(half) / half), 2), np.float32)
        angles = self.op("Mul", self.op("Cast", column, to=TensorProto.FLOAT), frequencies)
        cos, sin = (self.op("Cast", self.op(wave, angles), to=TensorProto.FLOAT16) for wave in ("Cos", "Sin"))
        causal = self.op("LessOrEqual", positions, column)
        for index in range(self.shape.blocks):
            x = self.op("Add", x, self.attention(f"blocks.{index}", self.norm(x), cos, sin, causal))
            x = self.op("Add", x, self.feed_forward(f"blocks.{index}", self.norm(x)))
        self.linear("lm_head", self.norm(x), self.shape.width, self.shape.vocabulary)
        self.nodes[-1].output[0] = "logits"
        inputs = [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "tokens"])]
        outputs = [
            helper.make_tensor_value_info("logits", TensorProto.FLOAT16, ["batch", "tokens", self.shape.vocabulary])
        ]
        graph = helper.make_graph(self.nodes, "llama_shaped", inputs, outputs, self.tensors)
        proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
        return Model(proto, self.weights, "the generated model")

    def attention(self, block: str, x: str, cos: str, sin: str, causal: str) -> str:
        width, size = self.shape.width, self.shape.width // self.shape.heads

        def heads(name: str) -> str:
            split = self.op("Reshape", self.linear(f"{block}.{name}", x, width, width), self.constant([0, 0, -1, size]))
            return self.op("Transpose", split, perm=[0, 2, 1, 3])

        def rotated(value: str) -> str:
            swapped = self.op("Gather", value, self.constant(np.roll(np.arange(size), size // 2)), axis=-1)
            turned = self.op("Mul", swapped, self.constant(np.repeat([-1, 1], size // 2), np.float16))
            return self.op("Add", self.op("Mul", value, cos), self.op("Mul", turned, sin))

        q, k, v = rotated(heads("q_proj")), rotated(heads("k_proj")), heads("v_proj")
        scores = self.op("MatMul", q, self.op("Transpose", k, perm=[0, 1, 3, 2]))
        scores = self.op("Mul", scores, self.constant(size**-0.5, np.float16))
        weights = self.op("Softmax", self.op("Where", causal, scores, self.constant(-np.inf, np.float16)))
        mixed = self.op("Transpose", self.op("MatMul", weights, v), perm=[0, 2, 1, 3])
        return self.linear(f"{block}.o_proj", self.op("Reshape", mixed, self.constant([0, 0, -1])), width, width, 0.2)

    def feed_forward(self, block: str, x: str) -> str:
        width, hidden = self.shape.width, self.shape.hidden
        gate = self.linear(f"{block}.gate_proj", x, width, hidden)
        gated = self.op("Mul", gate, self.op("Sigmoid", gate))
        gated = self.op("Mul", gated, self.linear(f"{block}.up_proj", x, width, hidden))
        return self.linear(f"{block}.down_proj", gated, hidden, width, 0.2)

    def norm(self, x: str) -> str:
        wide = self.op("Cast", x, to=TensorProto.FLOAT)
        mean = self.op("ReduceMean", self.op("Mul", wide, wide), self.constant([-1]))
        normal = self.op("Div", wide, self.op("Sqrt", self.op("Add", mean, self.constant(1e-5, np.float32))))
        gain = np.ones(self.shape.width)
        gain[np.random.default_rng(0).choice(len(gain), _OUTLIER_CHANNELS, replace=False)] = _OUTLIER_GAIN
        gain /= np.sqrt(np.mean(gain**2))
        return self.op("Mul", self.op("Cast", normal, to=TensorProto.FLOAT16), self.constant(gain, np.float16))

    def linear(self, name: str, x: str, k: int, n: int, gain: float = 1.0) -> str:
        self.nodes.append(
            helper.make_node("MatMul", [x, self.weight(f"{name}.weight", (k, n), gain / k**0.5)], [name], name)
        )
        return name

    def weight(self, name: str, dims: tuple[int, int], deviation: float) -> str:
        self.tensors.append(TensorProto(name=name, dims=dims, data_type=TensorProto.FLOAT16))
        self.weights.defer(self.tensors[-1], partial(_random, len(self.tensors), dims, deviation))
        return name

    def constant(self, value: Any, dtype: type = np.int64) -> str:
        self.tensors.append(numpy_helper.from_array(np.asarray(value, dtype), f"constant_{len(self.tensors)}"))
        return self.tensors[-1].name

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

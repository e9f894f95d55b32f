"""BERT with random fp16 weights, in two spellings that compute the same."""

from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, TensorProto

from mixq_onnx.data import Feed
from mixq_onnx.models.builder import MICROSOFT, Builder

_VOCABULARY = 1000
_BRANCH_GAIN = 0.3  # As in a trained model, one block changes the residual stream only a little.
_EPSILON = 1e-5

Dense = tuple[np.ndarray, np.ndarray]
"""A layer's weight [K,N] and bias [N]."""


@dataclass(frozen=True)
class Encoder:
    layers: int
    width: int
    heads: int

    def models(self) -> tuple[ModelProto, ModelProto]:
        """Return the model in standard ops, as an exporter writes it, and in ONNX Runtime's own fused ops."""
        source, width = Builder("weights"), self.width

        def dense(k: int, n: int, gain: float = 1) -> Dense:
            return source.normal(k, n, deviation=gain * k**-0.5), source.normal(n, deviation=0.1)

        embedding = source.normal(_VOCABULARY, width)
        spellings = _Exported(self, embedding), _Fused(self, embedding)
        for _ in range(self.layers):
            qkv, out = [dense(width, width) for _ in "qkv"], dense(width, width, _BRANCH_GAIN)
            up, down = dense(width, 4 * width), dense(4 * width, width, _BRANCH_GAIN)
            for spelling in spellings:
                spelling.add_and_norm(spelling.attention(qkv), out)
                spelling.add_and_norm(spelling.activated(up), down)
        return spellings[0].finished(), spellings[1].finished()

    @staticmethod
    def feed(batch: int, length: int, seed: int = 0) -> Feed:
        ids = np.random.default_rng(seed).integers(_VOCABULARY, size=(batch, length))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


class _Spelling(Builder):
    def __init__(self, encoder: Encoder, embedding: np.ndarray) -> None:
        super().__init__("bert", opset=20)
        self.width, self.heads = encoder.width, encoder.heads
        self.stream = self.op("Gather", self.constant(embedding), "input_ids")

    def product(self, x: str, weight: np.ndarray) -> str:
        return self.op("MatMul", x, self.constant(weight))

    def norm_weights(self) -> list[str]:
        return [self.constant(np.full(self.width, value, self.dtype)) for value in (1, 0)]

    def finished(self) -> ModelProto:
        self.graph.node[-1].output[0] = "last_hidden_state"
        names = "input_ids", "attention_mask"
        self.graph.input.extend(self.value(name, ["batch", "length"], TensorProto.INT64) for name in names)
        self.graph.output.append(self.value("last_hidden_state", ["batch", "length", self.width]))
        return self.model


class _Exported(_Spelling):
    def __init__(self, encoder: Encoder, embedding: np.ndarray) -> None:
        super().__init__(encoder, embedding)
        visible = self.op("Cast", self.op("Unsqueeze", "attention_mask", self.constant([1, 2])), to=self.kind)
        hidden = self.op("Sub", self.constant(np.float16(1)), visible)
        self.bias = self.op("Mul", hidden, self.constant(np.finfo(np.float16).min))

    def dense(self, x: str, layer: Dense) -> str:
        return self.op("Add", self.product(x, layer[0]), self.constant(layer[1]))

    def attention(self, qkv: list[Dense]) -> str:
        head_size = self.width // self.heads
        by_head = self.constant([0, 0, self.heads, head_size])
        q, k, v = (
            self.op("Transpose", self.op("Reshape", self.dense(self.stream, layer), by_head), perm=order)
            for layer, order in zip(qkv, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
        )
        scores = self.op("Div", self.op("MatMul", q, k), self.constant(np.float16(head_size**0.5)))
        context = self.op("MatMul", self.op("Softmax", self.op("Add", scores, self.bias), axis=-1), v)
        return self.op("Reshape", self.op("Transpose", context, perm=[0, 2, 1, 3]), self.constant([0, 0, self.width]))

    def activated(self, layer: Dense) -> str:
        return self.op("Gelu", self.dense(self.stream, layer), approximate="tanh")

    def add_and_norm(self, x: str, layer: Dense) -> None:
        total = self.op("Add", self.dense(x, layer), self.stream)
        self.stream = self.op("LayerNormalization", total, *self.norm_weights(), epsilon=_EPSILON)


class _Fused(_Spelling):
    """Its attention takes each sequence's length, which is the fastest mask that ONNX Runtime has."""

    def __init__(self, encoder: Encoder, embedding: np.ndarray) -> None:
        super().__init__(encoder, embedding)
        mask = self.op("Cast", "attention_mask", to=TensorProto.INT32)
        self.lengths = self.op("ReduceSum", mask, self.constant([1]), keepdims=0)

    def attention(self, qkv: list[Dense]) -> str:
        weight, bias = (self.constant(np.concatenate(parts, -1)) for parts in zip(*qkv, strict=True))
        return self.op("Attention", self.stream, weight, bias, self.lengths, domain=MICROSOFT, num_heads=self.heads)

    def activated(self, layer: Dense) -> str:
        return self.op("FastGelu", self.product(self.stream, layer[0]), self.constant(layer[1]), domain=MICROSOFT)

    def add_and_norm(self, x: str, layer: Dense) -> None:
        inputs = self.product(x, layer[0]), self.stream, *self.norm_weights(), self.constant(layer[1])
        self.stream = self.op("SkipLayerNormalization", *inputs, domain=MICROSOFT, epsilon=_EPSILON)

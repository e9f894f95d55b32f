"""BERT with random fp16 weights, in two spellings that compute the same."""

import itertools
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, TensorProto

from mixq_onnx.data import Feed
from mixq_onnx.models.random_model import RandomModel, normal
from mixq_onnx.ops.builder import MICROSOFT
from mixq_onnx.passes.normalize.attention import by_head, merged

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
        seeds, width = itertools.count(), self.width

        def dense(k: int, n: int, gain: float = 1) -> Dense:
            return normal(next(seeds), (k, n), gain * k**-0.5), normal(next(seeds), (n,), 0.1)

        embedding = normal(next(seeds), (_VOCABULARY, width))
        spellings = _Exported(self, embedding), _Fused(self, embedding)
        for _ in range(self.layers):
            qkv, out = [dense(width, width) for _ in "qkv"], dense(width, width, _BRANCH_GAIN)
            up, down = dense(width, 4 * width), dense(4 * width, width, _BRANCH_GAIN)
            for spelling in spellings:
                spelling.add_and_norm(spelling.attention(qkv), out)
                spelling.add_and_norm(spelling.activated(up), down)
        return spellings[0].proto(), spellings[1].proto()

    @staticmethod
    def feed(batch: int, length: int, seed: int = 0, *, padded: bool = False) -> Feed:
        """Return random tokens. If they are `padded`, the sequences' lengths are evenly spread from 1 up."""
        random = np.random.default_rng(seed)
        ids = random.integers(_VOCABULARY, size=(batch, length))
        lengths = random.permutation(np.linspace(1 if padded else length, length, batch).round())
        return {"input_ids": ids, "attention_mask": (np.arange(length) < lengths[:, None]).astype(ids.dtype)}


class _Spelling(RandomModel):
    def __init__(self, encoder: Encoder, embedding: np.ndarray) -> None:
        super().__init__("bert", opset=20)
        self.width, self.heads = encoder.width, encoder.heads
        self.stream = self("Gather", embedding, "input_ids")
        self.norm_weights = [np.full(self.width, value, self.dtype) for value in (1, 0)]

    def proto(self) -> ModelProto:
        names = "input_ids", "attention_mask"
        self.graph.input.extend(self.value(name, ["batch", "length"], TensorProto.INT64) for name in names)
        return self.finished(self.value("last_hidden_state", ["batch", "length", self.width])).proto


class _Exported(_Spelling):
    def __init__(self, encoder: Encoder, embedding: np.ndarray) -> None:
        super().__init__(encoder, embedding)
        visible = self("Cast", self("Unsqueeze", "attention_mask", [1, 2]), to=self.kind)
        self.bias = self("Mul", self("Sub", 1.0, visible), np.finfo(np.float16).min)

    def dense(self, x: str, layer: Dense) -> str:
        return self("Add", self("MatMul", x, layer[0]), layer[1])

    def attention(self, qkv: list[Dense]) -> str:
        q, k, v = (by_head(self, self.dense(self.stream, layer), self.heads, self.width) for layer in qkv)
        product = self("MatMul", q, self("Transpose", k, perm=[0, 1, 3, 2]))
        scores = self("Add", self("Div", product, (self.width // self.heads) ** 0.5), self.bias)
        return merged(self, self("MatMul", self("Softmax", scores, axis=-1), v), self.width)

    def activated(self, layer: Dense) -> str:
        return self("Gelu", self.dense(self.stream, layer), approximate="tanh")

    def add_and_norm(self, x: str, layer: Dense) -> None:
        total = self("Add", self.dense(x, layer), self.stream)
        self.stream = self("LayerNormalization", total, *self.norm_weights, epsilon=_EPSILON)


class _Fused(_Spelling):
    """Its attention takes each sequence's length, which is the fastest mask that ONNX Runtime has."""

    def __init__(self, encoder: Encoder, embedding: np.ndarray) -> None:
        super().__init__(encoder, embedding)
        self.lengths = self("ReduceSum", self("Cast", "attention_mask", to=TensorProto.INT32), [1], keepdims=0)

    def attention(self, qkv: list[Dense]) -> str:
        weight, bias = (np.concatenate(parts, -1) for parts in zip(*qkv, strict=True))
        return self("Attention", self.stream, weight, bias, self.lengths, domain=MICROSOFT, num_heads=self.heads)

    def activated(self, layer: Dense) -> str:
        return self("FastGelu", self("MatMul", self.stream, layer[0]), layer[1], domain=MICROSOFT)

    def add_and_norm(self, x: str, layer: Dense) -> None:
        inputs = self("MatMul", x, layer[0]), self.stream, *self.norm_weights, layer[1]
        self.stream = self("SkipLayerNormalization", *inputs, domain=MICROSOFT, epsilon=_EPSILON)

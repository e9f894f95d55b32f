"""Small models with attention, spelled in the ways that exporters spell it."""

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper
from support.graphs import Builder, error, info, run

import mixq_onnx
from mixq_onnx.graph.walk import all_nodes, attributes
from mixq_onnx.ops import Attention

HEADS, SIZE = 4, 8
WIDTH = HEADS * SIZE
TOKENS = ["batch", "tokens"]
HEADS_FIRST = [0, 2, 1, 3]

# Whole, right padding, left padding, holes, one token, and none.
MASK = np.array(
    [[int(bit) for bit in row] for row in ("1111111", "1111000", "0001111", "1011001", "0000100", "0000000")]
)
RIGHT_PADDED = (np.arange(7) < np.array([[7], [4], [1], [6], [2], [7]])).astype(np.int64)


class Net(Builder):
    """A model of x [batch, tokens, WIDTH] and mask [batch, tokens]."""

    @property
    def lowest(self):
        return float(ml_dtypes.finfo(self.dtype).min)

    def scalar(self, value):
        return self.constant(np.array(value, self.dtype))

    def cast(self, x, dtype=None):
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype)))

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), self.ints(axis))

    def vector(self, *sizes):
        pieces = [self.op("Unsqueeze", s, self.ints([0])) if isinstance(s, str) else self.ints([s]) for s in sizes]
        return self.op("Concat", *pieces, axis=0)

    def count(self, stop, start=None):
        return self.op("Range", start or self.ints(0), stop, self.ints(1))

    def dense(self, x, n=WIDTH, k=WIDTH):
        return self.op("Add", self.linear(x, k, n), self.weight(n))

    def split(self, x, heads=HEADS, perm=HEADS_FIRST):
        return self.op("Transpose", self.op("Reshape", x, self.ints([0, 0, heads, SIZE])), perm=perm)

    def merge(self, x):
        return self.op("Reshape", self.op("Transpose", x, perm=HEADS_FIRST), self.ints([0, 0, WIDTH]))

    def repeat(self, x, heads, axis=2):
        """As Llama repeats its KV heads. With axis 1 they are tiled instead."""
        batch, length, counts = self.size(x, 0), self.size(x, 2), [heads, HEADS // heads][:: 1 if axis == 2 else -1]
        wide = self.op("Expand", self.op("Unsqueeze", x, self.ints([axis])), self.vector(batch, *counts, length, SIZE))
        return self.op("Reshape", wide, self.vector(batch, HEADS, length, SIZE))

    def keys(self, mask="mask"):
        """[batch, 1, 1, tokens], true where real."""
        return self.op("Unsqueeze", self.cast(mask, bool), self.ints([1, 2]))

    def triangle(self, op="LessOrEqual", shift=0, like="x"):
        """op(key, query + shift)"""
        positions = self.count(self.size(like, 1))
        return self.op(op, positions, self.op("Unsqueeze", self.op("Add", positions, self.ints(shift)), self.ints([1])))

    def bias(self, visible, fill=None):
        return self.op("Where", visible, self.scalar(0), self.scalar(self.lowest if fill is None else fill))

    def scores(self, q, k):
        product = self.op("MatMul", q, self.op("Transpose", k, perm=[0, 1, 3, 2]))
        return self.op("Mul", product, self.scalar(SIZE**-0.5))

    def guard(self, weights):
        return self.op("Where", self.op("IsNaN", weights), self.scalar(0), weights)

    def attend(self, q, k, v, before=None, after=None):
        """`before` and `after` change what goes into the Softmax and what comes out."""
        scores = self.scores(q, k)
        weights = self.op("Softmax", before(scores) if before else scores, axis=-1)
        return self.merge(self.op("MatMul", after(weights) if after else weights, v))

    def attention(self, x="x", bias=None, memory=None, **changes):
        q, k, v = (self.split(self.dense(source)) for source in (x, memory or x, memory or x))
        return self.attend(q, k, v, **{"before": bias and (lambda scores: self.op("Add", scores, bias))} | changes)

    def layer(self, x, bias):
        """A block of BERT."""
        for part in (lambda x: self.attention(x, bias), lambda x: self.op("Tanh", self.dense(x))):
            total = self.op("Add", x, self.dense(part(x)))
            x = self.op("LayerNormalization", total, self.weight(WIDTH), self.weight(WIDTH), axis=2)
        return x

    def finish(self, y, inputs=(), outputs=(), shape=(*TOKENS, WIDTH), **options):
        given = {"x": [*TOKENS, WIDTH], "mask": info("mask", TOKENS, np.int64), **dict(inputs)}
        return self.model(given, {y: list(shape), **dict(outputs)}, **{"ir_version": 10} | options)


def feed(mask=MASK, dtype=np.float32, seed=1, **shapes):
    random = np.random.default_rng(seed)
    floats = {"x": (*mask.shape, WIDTH), **shapes}
    return {"mask": mask} | {name: random.normal(size=shape).astype(dtype) for name, shape in floats.items()}


def attention_nodes(model):
    return [node for node in all_nodes(model.graph) if Attention.named(node.op_type)]


def fused(source, feeds=None, tolerance=1e-5, where=..., **options):
    """Fuse attention, and assert that the result is valid and equals the source at the positions `where`."""
    result = mixq_onnx.quantize(source, **{"fuse_attention": True} | options)
    onnx.checker.check_model(result.model, full_check=True)
    feeds = feeds or [feed()]
    expected, actual = ([[y[where] for y in ys] for ys in run(model, feeds)] for model in (source, result.model))
    assert error(expected, actual) < tolerance
    return result


def only_node(result):
    """The op type without its prefix, and the attributes."""
    (node,) = attention_nodes(result.model)
    return node.op_type.removeprefix("MixQAttention"), attributes(node)


def bias_shape(result, inputs):
    """Of what the only attention node reads last."""
    model, (node,) = onnx.ModelProto(), attention_nodes(result.model)
    model.CopyFrom(result.model)
    model.graph.output.append(helper.make_tensor_value_info(node.input[-1], TensorProto.FLOAT, None))
    return run(model, [inputs])[0][-1].shape

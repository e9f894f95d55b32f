"""Small fp32 models that overflow if all of their values become fp16."""

import numpy as np
from onnx import TensorProto
from support.graphs import Builder, info

from mixq_onnx.graph.walk import all_nodes, attributes

WIDTH = 64
LOWEST = np.finfo(np.float32).min


def _mean(b, total, mask):
    return b.op("Div", total, b.op("Max", b.op("ReduceSum", mask, b.ints([1])), b.number(1e-9)))


def _total(b, hidden, mask):
    return b.op("ReduceSum", b.op("Mul", hidden, mask), b.ints([1]))


def _by_integer_count(b, hidden, mask):
    count = b.op("Cast", b.op("ReduceSum", b.op("Unsqueeze", "attention_mask", b.ints([2])), b.ints([1])), to=1)
    return b.op("Mul", _total(b, hidden, mask), b.op("Reciprocal", count))


def _unit_sum(b, hidden, mask):
    total = _total(b, hidden, mask)
    return b.op("Div", total, b.op("ReduceL2", total, axes=[-1]))


def _running(b, hidden, mask):
    last = b.op("Gather", b.op("CumSum", b.op("Mul", hidden, mask), b.ints(1)), b.ints([-1]), axis=1)
    return _mean(b, last, mask)


POOLINGS = {
    "a sum over a count": lambda b, hidden, mask: _mean(b, _total(b, hidden, mask), mask),
    "an integer count": _by_integer_count,
    "a product": lambda b, h, mask: _mean(b, b.op("MatMul", b.op("Transpose", mask, perm=[0, 2, 1]), h), mask),
    "an Einsum": lambda b, hidden, mask: _mean(b, b.op("Einsum", mask, hidden, equation="bso,bsd->bod"), mask),
    "a sum of length 1": _unit_sum,
    "a running sum": _running,
    "a layer before the count": lambda b, h, mask: _mean(b, b.linear(_total(b, h, mask), WIDTH, WIDTH), mask),
}


def pooled(way="a sum over a count", length="tokens"):
    """Return the layer `first`, a pooling of its output, of which one column is near 150, and the layer `last`."""
    b = Builder()
    outlier = b.constant(np.float32([150, *[0] * (WIDTH - 1)]))
    hidden = b.op("Add", b.linear("x", WIDTH, WIDTH, name="first"), outlier)
    mask = b.op("Cast", b.op("Unsqueeze", "attention_mask", b.ints([2])), to=TensorProto.FLOAT)
    b.linear(POOLINGS[way](b, hidden, mask), WIDTH, WIDTH, name="last", out="y")
    inputs = {"x": ["batch", length, WIDTH], "attention_mask": info("attention_mask", ["batch", length], np.int64)}
    return b.model(inputs, {"y": ["batch", 1, WIDTH]})


def texts(real, length=None, count=2, seed=0):
    random, mask = np.random.default_rng(seed), (np.arange(length or real) < real).astype(np.int64)[None]
    return [
        {"x": random.standard_normal((*mask.shape, WIDTH), np.float32), "attention_mask": mask} for _ in range(count)
    ]


def stream(b, x, gain=3e4):
    """Add three blocks as T5 has them. In the second, `wo` reads and writes values of some times `gain`."""
    for block, factor in enumerate((1, gain, 1)):
        normed = b.norm(x, WIDTH, 17, centred=False)
        gate, up = (b.op("Mul", b.linear(normed, WIDTH, WIDTH), b.number(factor**0.5)) for _ in range(2))
        x = b.op("Add", x, b.linear(b.op("Mul", b.op("Relu", gate), up), WIDTH, WIDTH, name=f"wo{block}"))
    return b.linear(b.norm(x, WIDTH, 17, centred=False), WIDTH, WIDTH, name="last")


def t5_like(gain=3e4):
    b = Builder()
    b.op("Identity", stream(b, "x", gain), out="y")
    return b.model({"x": ["rows", WIDTH]}, {"y": ["rows", WIDTH]})


def attending(mask_of, mask_input, gain=1.0, query_gain=1.0):
    """Return attention with two heads, whose scores get the mask that `mask_of` makes from the input `mask`."""
    b = Builder()

    def heads(perm, factor=1.0):
        weight = b.constant(b.values(WIDTH, WIDTH) * np.float32(factor))
        return b.op("Transpose", b.op("Reshape", b.op("MatMul", "x", weight), b.ints([0, 0, 2, 32])), perm=perm)

    product = b.op("MatMul", heads([0, 2, 1, 3], gain * query_gain), heads([0, 2, 3, 1], gain))
    weights = b.op("Softmax", b.op("Add", b.op("Mul", product, b.number(0.1)), mask_of(b)), axis=-1)
    mixed = b.op("Transpose", b.op("MatMul", weights, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    b.linear(b.op("Reshape", mixed, b.ints([0, 0, WIDTH])), WIDTH, WIDTH, name="last", out="y")
    return b.model({"x": ["batch", "tokens", WIDTH], mask_input.name: mask_input}, {"y": ["batch", "tokens", WIDTH]})


def padded_attention(**options):
    def mask_of(b):
        real = b.op("Cast", b.op("Unsqueeze", "attention_mask", b.ints([1, 2])), to=TensorProto.FLOAT)
        return b.op("Mul", b.op("Sub", b.number(1), real), b.number(LOWEST))

    return attending(mask_of, info("attention_mask", ["batch", "tokens"], np.int64), **options)


def casts_to(model, element_type):
    """Whether any value is converted to this type. A model that stayed in fp32 never overflows, so tests must ask."""
    return any(node.op_type == "Cast" and attributes(node)["to"] == element_type for node in all_nodes(model.graph))

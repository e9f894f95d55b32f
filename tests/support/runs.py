"""Models of many MixQ nodes, wired by hand."""

import numpy as np
from onnx import helper
from support.graphs import Builder

import mixq_onnx
from mixq_onnx.graph.functions import define_ops
from mixq_onnx.models.decoder import Decoder
from mixq_onnx.models.encoder import Encoder
from mixq_onnx.ops import DOMAIN, Linear
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.prologues import LAYER_NORM
from mixq_onnx.plugins.launch.cases import random_case

WIDTH = 128
HIDDEN = ["batch", "rows", WIDTH]
SQUARE = random_case(Linear("w8a8"), WIDTH, WIDTH, 8)
UP = random_case(Linear("w8a8", Fusion(LAYER_NORM, True, "sum")), 3 * WIDTH, WIDTH, 8)
DOWN = random_case(Linear("w8a8"), WIDTH, 3 * WIDTH, 8)
DYNAMIC = random_case(next(op for op in Linear.variants() if op.dynamic), WIDTH, WIDTH, 8)


class Stack(Builder):
    def __init__(self):
        super().__init__(np.float16)

    def layer(self, case, *inputs, out=None):
        """Add a node with stored tensors of its own, and return its output or its outputs."""
        op, given = case.op, iter(inputs)
        names = [self.constant(case.packed.arrays[role]) if role in op.stored else next(given) for role in op.inputs]
        outputs = [out or f"v{next(self.counter)}", *(f"v{next(self.counter)}" for _ in op.outputs[1:])]
        attributes = op.attributes(case.packed.options, case.packed.dtype)
        self.op(op.name, *names, out=outputs, name=f"layer_{outputs[0]}", domain=DOMAIN, **attributes)
        return outputs if outputs[1:] else outputs[0]

    def finished(self, *outputs, inputs=None):
        model = self.model(inputs or {"x": HIDDEN}, dict.fromkeys(outputs, HIDDEN), opset=20)
        model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
        define_ops(model)
        return model


def blocks(count, first=SQUARE):
    """Return a model of so many residual blocks of three layers. Its outputs are y, and the stream halfway."""
    b, stream, streams = Stack(), "x", []
    update = b.layer(first, "x")
    for number in range(count):
        wide, stream = b.layer(UP, update, stream)
        update = b.layer(first, b.layer(DOWN, wide), out="y" if number == count - 1 else None)
        streams.append(stream)
    return b.finished("y", streams[count // 2])


def tokens(batch, rows, seed=0):
    return {"x": np.random.default_rng(seed).standard_normal((batch, rows, WIDTH)).astype(np.float16)}


def packed_encoder():
    """Return a small BERT, quantized without its padding."""
    encoder = Encoder(2, WIDTH, 2)
    return mixq_onnx.quantize(encoder.models()[0], calib=[encoder.feed(1, 128)], remove_padding=True).model


def cached_decoder(folder):
    """Return a decoder with caches, and the path of its quantized model."""
    decoder = Decoder(layers=2, width=256, heads=4, intermediate=512, vocabulary=100)
    block = mixq_onnx.quantize(decoder.block(), calib=[decoder.block_sample()]).model
    return decoder, decoder.write(block, folder / "model.onnx")

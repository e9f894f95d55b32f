"""Checking a fused model against the same model quantized with `fuse=False`."""

import numpy as np
import onnx
from support.graphs import BF16, K, N, error, op_types, run

import mixq_onnx
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.passes.fusion.unfuse import unfuse

X, Y = ["batch", "tokens", K], ["batch", "tokens", N]
_SIZES = {"batch": 2, "tokens": 5}
_ROUNDING = {np.dtype(np.float32): 1e-5, np.dtype(np.float16): 3e-3, BF16: 3e-2}


def feed_for(source, **given):
    """Random values off centre, so that LayerNorm and RMSNorm differ. Other dynamic dimensions are 1."""
    random, feed = np.random.default_rng(1), {}
    for value in load_model(source).inputs:
        kind = value.type.tensor_type
        shape = [dim.dim_value or _SIZES.get(dim.dim_param, 1) for dim in kind.shape.dim]
        values = given.get(value.name, random.normal(0.5, 1, shape))
        feed[value.name] = np.asarray(values).astype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
    return feed


def fused_ops(source, *feeds, **options):
    """The fused model's op types, with "Q" for the plain MixQ op.

    Asserts that the model is valid and computes what the unfused one does, also after it is taken apart again.
    """
    feeds = feeds or [feed_for(source)]
    options = {"scheme": "w8a16", "quantize_head": True} | options
    plain, fused = (mixq_onnx.quantize(source, fuse=fuse, **options).model for fuse in (False, True))
    tolerance = max(_ROUNDING.get(array.dtype, 0) for array in feeds[0].values())
    expected = run(plain, feeds)
    for model in (fused, unfuse(prepare(load_model(fused))).to_proto()):
        onnx.checker.check_model(model, full_check=True)
        assert model.graph.output == source.graph.output
        assert error(expected, run(model, feeds)) < (3e-3 if "dtype" in options else tolerance)
    return [
        op.replace("MixQLinearW8A16Rotated", "Q").replace("MixQLinearW8A16", "Q")
        for op in op_types(fused)
        if op != "Constant"
    ]


def number(b, value):
    return b.constant(np.array(value, b.dtype))


def layer_norm(b, x, **options):
    return b.op("LayerNormalization", x, b.weight(K), b.weight(K), **options)


def gelu(b, x, root=2**0.5, half=0.5):
    gate = b.op("Add", b.op("Erf", b.op("Div", x, number(b, root))), number(b, 1))
    return b.op("Mul", b.op("Mul", x, gate), number(b, half))


def silu(b, x):
    return b.op("Mul", x, b.op("Sigmoid", x))

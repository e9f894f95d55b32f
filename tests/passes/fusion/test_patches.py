"""A convolution that turns patches into tokens becomes a linear layer."""

import numpy as np
import onnx
import pytest
from support.graphs import Builder, N, error, info, op_types, run, samples

import mixq_onnx
from mixq_onnx.execution.verification import float_form
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.inspection import inspect_model
from mixq_onnx.passes.linear.find import PATCHES
from mixq_onnx.passes.order import fuse

ANY_PICTURE = ["batch", 4, "height", "width"]


def embedding(shape=ANY_PICTURE, kernel=(4, 5), *, bias=True, opset=17, outputs=(), **options):
    """The tokens go through one more layer. The grid's shape is an output too, as Swin reads it."""
    b, channels = Builder(), shape[1] // options.get("group", 1)
    stored = [b.weight(N, channels, *kernel), *([b.weight(N)] if bias else [])]
    grid = b.op("Conv", "x", *stored, name="conv", out="grid", **{"strides": kernel} | options)
    leading = b.op("Slice", b.op("Shape", grid, out="sizes"), b.ints([0]), b.ints([2]))
    flat = b.op("Reshape", grid, b.op("Concat", leading, b.ints([-1]), axis=0))
    b.linear(b.op("Transpose", flat, perm=[0, 2, 1]), N, N, name="next", out="y")
    ends = {"y": ["batch", None, N], "sizes": info("sizes", [len(shape)], np.int64)}
    return b.model({"x": shape}, ends | {name: [None] * len(shape) for name in outputs}, opset=opset)


def rewritten(source):
    return fuse(prepare(load_model(source)))


@pytest.mark.parametrize(
    ("source", "shapes"),
    [
        (embedding(), [(2, 4, 8, 10), (1, 4, 11, 19), (3, 4, 4, 5)]),
        (embedding(bias=False, opset=11), [(2, 4, 9, 10)]),
        (embedding(["batch", 4, 8, 10]), [(2, 4, 8, 10)]),
        (embedding(["batch", 4, 9, 14]), [(2, 4, 9, 14)]),
        (embedding(["batch", 4, 8, "width"]), [(2, 4, 8, 17)]),
        (embedding(["batch", 4, "time"], (3,)), [(2, 4, 10)]),
        (embedding(["batch", 4, "time", 8, "width"], (2, 4, 3)), [(2, 4, 5, 8, 7)]),
    ],
    ids=["any size", "no bias", "fixed", "fixed with a rest", "fixed height", "sound", "video"],
)
def test_the_answers_are_the_same(source, shapes):
    model = rewritten(source).model.to_proto()
    onnx.checker.check_model(model, full_check=True)
    assert "Conv" not in op_types(model)
    for shape in shapes:
        feeds = samples(*shape, count=1)
        assert error(run(source, feeds), run(model, feeds)) < 1e-5


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"strides": (2, 5)}, "overlap"),
        ({"dilations": (2, 1)}, "overlap"),
        ({"pads": (0, 1, 0, 0)}, "pads"),
        ({"auto_pad": "SAME_UPPER"}, "pads"),
        ({"kernel": (1, 1)}, "single pixels"),
        ({"group": 2}, "groups"),
        ({"outputs": ["grid"]}, "other nodes need"),
    ],
    ids=str,
)
def test_other_convolutions_stay(options, reason):
    model, (match,), _ = rewritten(embedding(**options))
    assert reason in match.reason
    assert "Conv" in op_types(model.to_proto())


def test_a_reshape_that_mixes_pictures_stays():
    b = Builder()
    grid = b.op("Conv", "x", b.weight(N, 4, 2, 2), strides=[2, 2])
    b.op("Transpose", b.op("Reshape", grid, b.ints([1, N, -1])), perm=[0, 2, 1], out="y")
    (match,) = rewritten(b.model({"x": [2, 4, 4, 4]}, {"y": [1, 8, N]})).matches
    assert "doesn't prove" in match.reason


@pytest.mark.parametrize("dtype", [None, "fp16", "bf16"])
def test_the_layer_stays_float_and_passes_the_check_in_a_thinned_model(dtype, monkeypatch):
    monkeypatch.setattr(float_form, "MOST_WEIGHTS", 1)
    result = mixq_onnx.quantize(embedding(), calib=samples(2, 4, 9, 16), dtype=dtype, quantize_head=True)
    assert [layer.key for layer in result.layers] == ["next"]
    assert "Conv" not in op_types(result.model)
    assert result.probes
    assert inspect_model(result.model).rows[0].state == f"skipped: {PATCHES}"

"""What doesn't fit fp16 stays fp32, and nothing else does."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support.graphs import Builder, chain, error, info, run, samples
from support.overflowing import (
    LOWEST,
    POOLINGS,
    WIDTH,
    attending,
    casts_to,
    padded_attention,
    pooled,
    stream,
    t5_like,
    texts,
)

import mixq_onnx
from mixq_onnx.execution.cpu import open_session
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.walk import all_nodes, attributes
from mixq_onnx.quantization.calibration import runner
from mixq_onnx.quantization.converted_source import DTYPES

SHAPE = ["rows", WIDTH]


def converted(source, unseen, tolerance=0.04, *, narrows=True, **options):
    """Quantize to fp16, and assert that the result is close to the source when every value is rounded.

    Unless it `narrows`, the model is so small that all of it is out of range.
    """
    result = mixq_onnx.quantize(source, **{"dtype": "fp16", "scheme": "w8a16"} | options)
    onnx.checker.check_model(result.model, full_check=True)
    assert casts_to(result.model, TensorProto.FLOAT16) == narrows
    session = open_session(result.model)
    assert error(run(source, unseen), [session.run(None, feed) for feed in unseen]) < tolerance
    return result


def fp32_layers(result):
    nodes = (node for node in all_nodes(result.model.graph) if node.op_type.startswith("MixQ"))
    return {node.name for node in nodes if attributes(node)["dtype"] == TensorProto.FLOAT}


@pytest.mark.parametrize("way", POOLINGS)
@pytest.mark.parametrize("fixed", [False, True])
def test_a_pooling_works_on_long_texts_though_calibration_saw_short_ones(way, fixed):
    source = pooled(way, 8192 if fixed else "tokens")
    unseen = [*texts(512, fixed and 8192, count=1, seed=1), *texts(8192, count=1, seed=2)]
    result = converted(source, unseen, calib=texts(6, fixed and 8192, count=1))
    assert not fp32_layers(result) & {"first", "last"}


def test_a_sum_over_a_few_fixed_rows_stays_fp16():
    b = Builder()
    experts = b.op("Reshape", b.linear("x", WIDTH, 2 * WIDTH), b.ints([-1, 2, WIDTH]))
    b.linear(b.op("ReduceSum", experts, b.ints([1]), keepdims=0), WIDTH, WIDTH, out="y")
    assert not fp32_layers(converted(b.model({"x": SHAPE}, {"y": SHAPE}), samples(9, WIDTH)))


@pytest.mark.parametrize(
    "options", [{"scheme": "w8a8"}, {"scheme": "w8a8", "effort": "high"}, {"fuse": False}, {"min_cosine": 0.99}]
)
def test_a_stream_past_the_limit_keeps_only_its_own_layer_in_fp32(options):
    result = converted(t5_like(), samples(9, WIDTH, seed=2), 0.06, calib=samples(40, WIDTH, count=8), **options)
    assert fp32_layers(result) == {"wo1"}
    assert any("layer 'wo1' stay fp32" in note for note in result.notes)
    assert not result.warnings


@pytest.mark.parametrize("stage_bytes", [1 << 28, 1])
def test_the_last_of_many_samples_counts(stage_bytes, monkeypatch):
    monkeypatch.setattr(runner, "STAGE_BYTES", stage_bytes)
    b = Builder()
    b.op("Mul", b.linear(b.linear("x", WIDTH, 512), 512, WIDTH), b.number(100), out="y")
    feeds = samples(9, WIDTH, count=12)
    feeds[-1]["x"] *= 300
    assert not fp32_layers(converted(b.model({"x": SHAPE}, {"y": SHAPE}), feeds[-1:], calib=feeds))


@pytest.mark.parametrize("centred", [False, True])
def test_a_spelled_out_norm_of_a_large_value_loads_in_stock_onnxruntime(centred):
    b = Builder()
    large = b.op("Mul", b.linear("x", WIDTH, WIDTH), b.number(3e4))
    b.linear(b.norm(large, WIDTH, 17, centred=centred), WIDTH, WIDTH, out="y")
    source, feeds = b.model({"x": SHAPE}, {"y": SHAPE}), samples(9, WIDTH)
    assert error(run(source, feeds), run(converted(source, feeds, calib=feeds).model, feeds)) < 0.04


def test_without_data_made_up_inputs_show_the_ranges():
    result = converted(t5_like(), samples(9, WIDTH))
    assert fp32_layers(result) == {"wo1"}
    assert any("made-up inputs" in note for note in result.notes)


def test_made_up_texts_hold_the_special_tokens():
    b = Builder()
    table = b.values(1000, WIDTH)
    table[1] *= 1000
    hidden = b.linear(b.op("Gather", b.constant(table), "input_ids"), WIDTH, WIDTH)
    b.op("Mul", hidden, b.number(200), out="y")
    ids = info("input_ids", ["batch", "tokens"], np.int64)
    source = b.model({"input_ids": ids}, {"y": ["batch", "tokens", WIDTH]})
    converted(source, [{"input_ids": np.array([[500, 20, 1]])}], narrows=False, float_embeddings=True)


def test_a_model_that_runs_no_made_up_input_says_so():
    source = chain()
    source.graph.input[0].type.tensor_type.ClearField("shape")
    notes = mixq_onnx.quantize(source, scheme="w8a16", dtype="fp16").notes
    assert any("would go unseen" in note for note in notes)


def without_ranges(path):
    """Make a file of version 2 out of one of today's."""
    with np.load(path) as file:
        arrays = {name: file[name] for name in file if name != "ranges"}
    header = {key: value for key, value in json.loads(arrays["header"].tobytes()).items() if key != "values"}
    arrays["header"] = np.frombuffer(json.dumps(header | {"version": 2}).encode(), np.uint8)
    np.savez(path, **arrays)


@pytest.mark.parametrize(("old", "with_samples"), [(False, False), (True, False), (True, True)])
def test_saved_statistics_serve_fp16(tmp_path, old, with_samples):
    b = Builder()
    b.op("Div", b.linear(b.linear("x", WIDTH, WIDTH), WIDTH, WIDTH), b.number(100), out="y")
    source, stats = b.model({"x": SHAPE}, {"y": SHAPE}), tmp_path / "stats.npz"
    feeds = samples(9, WIDTH, count=6)
    feeds[-1]["x"] *= 1e5
    mixq_onnx.quantize(source, calib=feeds, save_stats=stats)
    if old:
        without_ranges(stats)
    result = converted(source, feeds[-1:], narrows=False, stats=stats, calib=feeds if with_samples else None)
    assert any("made-up" in note for note in result.notes) == (old and not with_samples)
    if not old:
        assert result.model == converted(source, feeds[-1:], narrows=False, calib=feeds).model


def in_branches(b):
    then, otherwise = (s.graph({}, {stream(s, "x"): SHAPE}) for s in (b.scope(), b.scope()))
    b.op("If", "flag", then_branch=then, else_branch=otherwise, out="y")


def in_a_loop(b):
    s = b.scope()
    again = s.op("Identity", "go")
    ends = {again: info(again, [], bool), stream(s, "x"): SHAPE}
    body = s.graph({"step": info("step", [], np.int64), "go": info("go", [], bool), "last": SHAPE}, ends)
    b.op("Loop", b.ints(2), b.constant(True), "x", body=body, out="y")


def in_a_scan(b):
    s = b.scope()
    body = s.graph({"part": SHAPE}, {stream(s, "part"): SHAPE})
    steps = b.op("Scan", b.op("Unsqueeze", "x", b.ints([0])), body=body, num_scan_inputs=1, scan_output_axes=[0])
    b.op("Squeeze", steps, b.ints([0]), out="y")


@pytest.mark.parametrize(
    ("build", "stage_bytes"), [(in_branches, 1 << 28), (in_branches, 1), (in_a_loop, 1 << 28), (in_a_scan, 1 << 28)]
)
def test_values_inside_bodies_are_watched(build, stage_bytes, monkeypatch):
    monkeypatch.setattr(runner, "STAGE_BYTES", stage_bytes)
    build(b := Builder())
    source = b.model({"x": SHAPE, "flag": info("flag", [], bool)}, {"y": SHAPE})
    feeds = samples(9, WIDTH, flag=True) + samples(9, WIDTH, flag=False)
    assert {name[:3] for name in fp32_layers(converted(source, feeds, calib=feeds))} == {"wo1"}


def test_a_branch_that_no_sample_takes_is_not_trusted_where_the_other_overflows():
    in_branches(b := Builder())
    source = b.model({"x": SHAPE, "flag": info("flag", [], bool)}, {"y": SHAPE})
    converted(source, samples(9, WIDTH, flag=False), calib=samples(9, WIDTH, flag=True))


def test_each_call_of_a_function_is_watched():
    nodes = [helper.make_node("Mul", ["a", "a"], ["square"]), helper.make_node("Sqrt", ["square"], ["size"])]
    function = helper.make_function("own", "Size", ["a"], ["size"], nodes, [helper.make_opsetid("", 17)])
    b = Builder()
    b.op("Size", b.op("Mul", b.linear("x", WIDTH, WIDTH), b.number(300)), domain="own", out="y")
    source = b.model({"x": SHAPE}, {"y": SHAPE}, functions=[function])
    converted(source, samples(9, WIDTH, seed=2), calib=samples(9, WIDTH))


def test_a_sum_that_a_loop_carries_may_grow_with_its_steps():
    b = Builder()
    hidden, s = b.op("Add", b.linear("x", WIDTH, WIDTH), b.number(100)), b.scope()
    again = s.op("Identity", "go")
    ends = {again: info(again, [], bool), s.op("Add", "total", hidden): SHAPE}
    body = s.graph({"step": info("step", [], np.int64), "go": info("go", [], bool), "total": SHAPE}, ends)
    b.op("Mul", b.op("Loop", "steps", b.constant(True), hidden, body=body), b.number(2), out="y")
    source = b.model({"x": SHAPE, "steps": info("steps", [], np.int64)}, {"y": SHAPE})
    converted(source, samples(2, WIDTH, steps=1000), calib=samples(2, WIDTH, steps=2))


def scaled_layer(b, x, factor):
    return b.op("MatMul", x, b.constant(b.values(WIDTH, WIDTH) * np.float32(factor)))


@pytest.mark.parametrize(
    ("build", "narrows"),
    [
        (lambda b: scaled_layer(b, b.op("Mul", "x", b.number(1e-3)), 1e6), True),
        (lambda b: scaled_layer(b, b.op("Mul", "x", b.number(1e3)), 1e-7), True),
        (lambda b: scaled_layer(b, b.op("Mul", "x", b.number(1e-7)), 1e4), True),
        (lambda b: b.op("Div", scaled_layer(b, "x", 1e3), b.number(1e5)), True),
        (lambda b: b.op("Sub", b.op("Add", scaled_layer(b, "x", 1e3), b.number(-1e6)), b.number(-1e6)), False),
    ],
)
def test_weights_and_constants_out_of_range_keep_their_values(build, narrows):
    b = Builder()
    b.op("Identity", build(b), out="y")
    source = b.model({"x": SHAPE}, {"y": SHAPE})
    converted(source, samples(9, WIDTH, seed=2), 0.02, narrows=narrows, calib=samples(9, WIDTH))


def test_the_lowest_float_is_kept_where_it_is_no_mask_of_scores():
    b = Builder()
    fill = b.op("Mul", b.op("Sub", b.number(1), b.op("Cast", "allowed", to=1)), b.number(-1e9))
    b.op("Add", b.linear("x", WIDTH, WIDTH), fill, out="y")
    source = b.model({"x": SHAPE, "allowed": info("allowed", [WIDTH], bool)}, {"y": SHAPE})
    calib = samples(9, WIDTH, allowed=np.ones(WIDTH, bool))
    converted(source, samples(9, WIDTH, allowed=np.arange(WIDTH) > 9), 1e-6, calib=calib)


@pytest.mark.parametrize(("shift", "masks"), [(-100, 1), (0, 2)])
def test_a_hidden_row_stays_finite_beside_low_scores_or_a_second_mask(shift, masks):
    b = Builder()
    scores = b.op("Add", b.linear("x", WIDTH, WIDTH), b.number(shift))
    for _ in range(masks):
        scores = b.op("Add", scores, b.op("Where", "seen", b.number(0), b.number(-1e9)))
    b.op("Softmax", scores, out="y")
    source = b.model({"x": SHAPE, "seen": info("seen", SHAPE, bool)}, {"y": SHAPE})
    seen = np.tri(9, WIDTH, -1, bool)
    model = mixq_onnx.quantize(source, calib=samples(9, WIDTH, seen=seen | True), dtype="fp16").model
    assert casts_to(model, TensorProto.FLOAT16)
    (weights,) = open_session(model).run(None, samples(9, WIDTH, seen=seen)[0])
    np.testing.assert_allclose(weights.sum(1), 1, atol=0.01)
    assert not weights[1:][~seen[1:]].any()


def test_a_mask_of_the_lowest_float_leaves_attention_in_fp16():
    result = converted(padded_attention(), texts(5, 9, seed=1), calib=texts(6, 8))
    types = {
        value.name: value.type.tensor_type.elem_type
        for value in onnx.shape_inference.infer_shapes(result.model).graph.value_info
    }
    assert [types[n.input[0]] for n in result.model.graph.node if n.op_type == "Softmax"] == [TensorProto.FLOAT16]


@pytest.mark.parametrize("fuse_attention", [False, True])
@pytest.mark.parametrize("gains", [{"gain": 300}, {"query_gain": 1e5}])
def test_scores_past_the_limit_are_still_masked(gains, fuse_attention):
    options = {"calib": texts(6, 8), "include": "last", "fuse_attention": fuse_attention}
    converted(padded_attention(**gains), texts(3, 9, seed=2), **options)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("fuse_attention", [False, True])
def test_an_input_of_the_lowest_float_may_hide_a_whole_row(dtype, fuse_attention):
    source = attending(lambda b: "mask", info("mask", ["batch", 1, "tokens", "tokens"]))
    hidden = np.triu(np.full((1, 1, 9, 9), LOWEST))
    calib = samples(1, 9, WIDTH, mask=np.zeros_like(hidden))
    result = mixq_onnx.quantize(source, calib=calib, dtype=dtype, fuse_attention=fuse_attention)
    assert casts_to(result.model, DTYPES[dtype])
    (feed,) = samples(1, 9, WIDTH, count=1, mask=hidden)
    (actual,), ((expected,),) = open_session(load_model(result.model)).run(None, feed), run(source, [feed])
    assert np.isfinite(actual).all()
    assert error([[expected[:, 1:]]], [[actual[:, 1:]]]) < 0.05
    assert [bool(block.op_type) for block in result.attention] == [True] * fuse_attention

"""--remove-padding."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support.attending import MASK, TOKENS, WIDTH, Net, feed, fused, only_node
from support.graphs import error, info, op_types, run

import mixq_onnx
from mixq_onnx.execution.cuda import for_kernels
from mixq_onnx.graph.load import load_model
from mixq_onnx.passes.fusion.unfuse import unfuse

REAL = MASK != 0


def encoder(between=None, causal=False):
    """Its first layer's result is an output too."""
    b = Net()
    bias = b.bias(b.op("And", b.triangle(), b.keys()) if causal else b.keys())
    hidden = b.layer(b.op("Add", "x", b.op("Gather", b.weight(16, WIDTH), b.count(b.size("x", 1)))), bias)
    return b.finish(b.layer(between(b, hidden) if between else hidden, bias), outputs={hidden: [*TOKENS, WIDTH]})


def unpadded(source, mask=MASK, **options):
    """Assert that both blocks lose their padding, and that the real tokens' results stay as they are."""
    result = fused(source, [feed(mask)], where=mask != 0, remove_padding=True, **options)
    assert [block.op_type for block in result.attention] == ["MixQAttentionVarlen"] * 2
    return result


def rows_into_layers(model):
    watched = onnx.ModelProto()
    watched.CopyFrom(model)
    names = {node.input[0] for node in model.graph.node if node.op_type.startswith(("MixQLinear", "MatMul"))}
    watched.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names)
    return {x.shape[:-1] for x in run(watched, [feed()])[0][len(model.graph.output) :]}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("options", [{}, {"calib": [feed(seed=2)], "tolerance": 0.03, "quantize_head": True}])
def test_layers_see_only_the_real_tokens_wherever_those_are(options, causal):
    source = encoder(causal=causal)
    result = unpadded(source, **options)
    assert rows_into_layers(result.model) == {(REAL.sum(),)}
    assert (result.model.graph.input, result.model.graph.output) == (source.graph.input, source.graph.output)
    assert not any(y[~REAL].any() for y in run(result.model, [feed()])[0])
    assert "padded positions" in result.notes[-1]


@pytest.mark.parametrize("mask", [MASK, np.zeros_like(MASK)])
def test_for_the_gpu_layers_get_the_count_and_no_shape_depends_on_the_mask(mask):
    stored = unpadded(encoder(), calib=[feed(seed=2)], tolerance=0.03, quantize_head=True).model
    ready, nodes = for_kernels(load_model(stored))
    counted = ready.to_proto()
    assert {node.op.counted for node in nodes if node.op.name.startswith("MixQLinear")} == {True}
    assert rows_into_layers(counted) == {(MASK.size,)}
    for form, tolerance in ((counted, 1e-5), (unfuse(ready).to_proto(), 0.05)):
        np.testing.assert_allclose(run(form, [feed(mask)])[0], run(stored, [feed(mask)])[0], atol=tolerance)
    assert op_types(for_kernels(load_model(counted))[0].proto) == op_types(counted)


@pytest.mark.parametrize(
    ("options", "op_type"), [({}, "MatMul"), ({"calib": [feed()], "dynamic_outliers": True}, "MixQLinearW8A8Dynamic")]
)
def test_the_cut_stays_for_layers_that_take_no_count(options, op_type, caplog):
    ready, _ = for_kernels(load_model(unpadded(encoder(), tolerance=0.03, **options).model))
    assert rows_into_layers(ready.to_proto()) == {(REAL.sum(),)}
    assert f"counted on the CPU, as a {op_type} would" in caplog.text


def test_tokens_are_packed_once_and_unpacked_for_each_output():
    counts = op_types(unpadded(encoder()).model)
    assert [counts.count(f"MixQToken{name}") for name in ("Order", "sPack", "sUnpack")] == [1, 1, 2]


@pytest.mark.parametrize("mask", [np.ones((1, 1)), np.ones((3, 5)), np.eye(4)])
def test_edge_masks(mask):
    unpadded(encoder(), mask.astype(np.int64))


def test_a_batch_of_padding_alone_gives_zeros():
    for y in run(unpadded(encoder()).model, [feed(np.zeros((2, 3), np.int64))])[0]:
        np.testing.assert_array_equal(y, np.zeros((2, 3, WIDTH)))


def test_a_gemm_between_reshapes_and_a_spelled_out_norm():
    def between(b, x):
        y = b.op("Gemm", b.op("Reshape", x, b.ints([-1, WIDTH])), b.weight(WIDTH, WIDTH), b.weight(WIDTH))
        y = b.op("Reshape", y, b.op("Shape", x))
        return b.op("Sub", y, b.op("ReduceMean", y, axes=[2]))

    assert op_types(unpadded(encoder(between)).model).count("MixQAttentionVarlen") == 2


def test_pooling_after_the_encoder():
    b = Net()
    weights = b.op("Unsqueeze", b.cast("mask"), b.ints([2]))
    y = b.op("ReduceSum", b.op("Mul", b.layer("x", b.bias(b.keys())), weights), b.ints([1]), keepdims=0)
    assert only_node(fused(b.finish(b.dense(y), shape=["batch", WIDTH]), remove_padding=True))[0] == "Varlen"


def classifier(bias=lambda b: b.bias(b.keys())):
    b = Net()
    hidden = b.layer(b.layer("x", (shared := bias(b))), shared)
    return b.finish(b.dense(b.op("Gather", hidden, b.ints(0), axis=1)), shape=["batch", WIDTH])


def window(b):
    return b.bias(b.op("And", b.op("And", b.triangle(shift=1), b.triangle("GreaterOrEqual", -1)), b.keys()))


def position_bias(b):
    positions = b.count(b.size("x", 1))
    return b.op("Add", b.bias(b.keys()), b.op("Gather", b.op("Gather", b.weight(9, 9), positions), positions, axis=1))


@pytest.mark.parametrize(
    ("source", "kind"),
    [(classifier(), "Bias"), (classifier(window), "BiasWindowed"), (classifier(position_bias), "Bias")],
    ids=["padding", "window", "position bias"],
)
def test_the_first_token_and_every_position_are_kept_with_no_promise(source, kind):
    result = fused(source, remove_padding=True)
    assert [block.op_type for block in result.attention] == [f"MixQAttentionVarlen{kind}"] * 2
    assert rows_into_layers(result.model) == {(7 + 4 + 7 + 7 + 7 + 7,), (len(MASK),)}


def test_a_causal_models_first_token_needs_the_promise():
    source = classifier(lambda b: b.bias(b.op("And", b.triangle(), b.keys())))
    assert "takes the first token" in fused(source, remove_padding=True).attention[0].reason


@pytest.mark.parametrize(
    ("source", "options", "removed"),
    [(classifier(), {}, True), (classifier(), {"dynamic_outliers": True}, False), (encoder(), {}, False)],
    ids=["classifier", "layers that take no count", "outputs by token"],
)
def test_the_gpu_drops_padding_unasked_where_no_output_can_tell(source, options, removed, caplog):
    stored = mixq_onnx.quantize(source, calib=[feed(seed=2)], **options).model
    ready, nodes = for_kernels(load_model(stored))
    assert any(node.op.name == "MixQTokenOrderTrimmed" for node in nodes) == removed
    assert "CUDA graph" not in caplog.text
    assert error(run(stored, [feed()]), run(ready.to_proto(), [feed()])) < 0.01


def test_a_score_for_each_token_keeps_its_padding_unasked():
    b = Net()
    scores = b.op("Squeeze", b.dense(b.layer("x", b.bias(b.keys())), 1), b.ints([2]))
    stored = mixq_onnx.quantize(b.finish(scores, shape=TOKENS), calib=[feed()], quantize_head=True).model
    assert "MixQAttentionPackedBias" in op_types(for_kernels(load_model(stored))[0].proto)


def test_values_that_are_no_floats_pass_in_and_out():
    b = Net()
    flags = b.op("Greater", "x", b.scalar(0))
    hidden = b.layer("x", b.bias(b.keys()))
    either = b.op("Or", b.op("Greater", hidden, b.scalar(0)), flags)
    counts = b.cast(b.op("Where", either, b.ints(3), b.ints(5)), np.int64)
    outputs = {counts: info(counts, [*TOKENS, WIDTH], np.int64), flags: info(flags, [*TOKENS, WIDTH], bool)}
    result = fused(b.finish(hidden, outputs=outputs), where=REAL, remove_padding=True)
    assert "Pad" in op_types(result.model)


def test_a_decoder_may_attend_to_the_packed_encoder():
    b, shape = Net(), ["batch", "targets", WIDTH]
    bias = b.bias(b.keys())
    y = b.attention(b.attention("other", bias, memory=b.layer("x", bias)))
    inputs = feed(MASK[:5], other=(5, 3, WIDTH))
    result = fused(b.finish(y, {"other": shape}, shape=shape), [inputs], remove_padding=True)
    assert [block.op_type.removeprefix("MixQAttention") for block in result.attention] == ["Varlen", "Bias", "Packed"]
    assert result.attention[2].reason == "it has no mask of padding alone"


def refusal(source):
    def progress(title, done, total):
        assert not title.startswith("Calibrating")

    with pytest.raises(mixq_onnx.MixQError, match="--remove-padding applies to no block") as caught:
        mixq_onnx.quantize(source, calib=[feed()], remove_padding=True, progress=progress)
    return str(caught.value)


def test_tokens_that_are_mixed_between_the_blocks():
    assert "a CumSum between its blocks" in refusal(encoder(lambda b, x: b.op("CumSum", x, b.ints(1))))


def test_a_later_block_that_sees_the_padding():
    b = Net()
    y = b.layer(b.layer("x", b.bias(b.keys())), b.bias(b.keys("other")))
    result = fused(
        b.finish(y, {"other": info("other", TOKENS, np.int64)}),
        [feed() | {"other": np.ones_like(MASK)}],
        remove_padding=True,
    )
    assert result.attention[0].reason == "a later block doesn't hide the same padding"


def test_a_bias_beside_the_padding():
    b = Net()
    assert "no mask of padding alone" in refusal(b.finish(b.layer("x", b.op("Add", b.bias(b.keys()), b.weight(7, 7)))))

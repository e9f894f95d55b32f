"""The last graph against the user's first, in quantize, session, build and the native export."""

import logging
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper
from support.attending import Net
from support.graphs import Builder, K, N, check, error, info, merged_decoder, op_types, run, samples

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.execution import cuda
from mixq_onnx.execution.verification import float_form, loading
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.models.decoder import Decoder
from mixq_onnx.models.encoder import Encoder
from mixq_onnx.ops.builder import MICROSOFT
from mixq_onnx.passes import embeddings, order
from mixq_onnx.passes.attention import lower
from mixq_onnx.passes.attention.masks import Mask
from mixq_onnx.passes.normalize import expand
from mixq_onnx.passes.normalize.grouped_query import GroupedQuery
from mixq_onnx.passes.qdq import forms
from mixq_onnx.quantization import quantizer

WIDTH, RANDOM = 64, np.random.default_rng(0)
DECODER = Decoder(layers=2, width=64, intermediate=128, heads=2, vocabulary=300)


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("MIXQ_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(params=["whole", "thinned"])
def _any_size(request, monkeypatch):
    if request.param == "thinned":
        monkeypatch.setattr(float_form, "MOST_WEIGHTS", 1)


def with_runtime_ops(b, inputs, outputs):
    model = b.model(inputs, outputs)
    model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    return model


def activated(op_type="QuickGelu", dtype=np.float32):
    b = Builder(dtype)
    hidden = b.op("Gelu", b.linear(b.op(op_type, b.linear("x", K, K), domain=MICROSOFT), K, K), domain=MICROSOFT)
    b.linear(hidden, out="y")
    return with_runtime_ops(b, {"x": ["rows", K]}, {"y": ["rows", N]})


def spoil_quick_gelu(monkeypatch):
    for rules in (expand.FOR_QUANTIZING, expand.FOR_TENSORRT):
        monkeypatch.setitem(rules, (MICROSOFT, "QuickGelu"), lambda b, call: [b("Relu", call.node.input[0])])


def spoil_grouped_queries(monkeypatch):
    parse = GroupedQuery.parse
    monkeypatch.setattr(GroupedQuery, "parse", lambda call: replace(parse(call), scale=2.0))


@pytest.fixture
def decoder(tmp_path):
    source = DECODER.write(DECODER.block(), tmp_path / "source.onnx")
    model = onnx.load(source)
    for value in (
        value for value in (*model.graph.input, *model.graph.output) if value.name.endswith(("key", "value"))
    ):
        value.type.tensor_type.shape.dim[3].dim_param = "head_size"  # as GenAI's builder leaves it
    return mixq_onnx.quantize(model, scheme="w8a16", dtype="fp16").model


def test_causal_attention_over_more_keys_than_queries_comes_out_right(tmp_path):
    b = Builder()
    q, k, v = (b.linear(name, WIDTH, WIDTH) for name in "xzz")
    options = {"num_heads": 4, "unidirectional": 1, "scale": 0.05, "domain": MICROSOFT}
    b.op("MultiHeadAttention", q, k, v, "", "", "", "old_k", "old_v", out=["y", "k", "v"], **options)
    shapes = {"x": [1, 5, WIDTH], "z": [1, 9, WIDTH], "old_k": [1, 4, 3, 16], "old_v": [1, 4, 3, 16]}
    source = with_runtime_ops(b, shapes, {"y": [1, 5, WIDTH], "k": [1, 4, 12, 16], "v": [1, 4, 12, 16]})
    feeds = [{name: RANDOM.standard_normal(shape, np.float32) for name, shape in shapes.items()} for _ in range(4)]
    (native,) = mixq_onnx.export_native(check(source, feeds[:3], feeds[3:], layers=3).model, tmp_path / "n.onnx").files
    assert "MultiHeadAttention" not in op_types(onnx.load(native))
    assert error(run(source, feeds[3:]), run(native, feeds[3:])) < 0.03


@pytest.mark.usefixtures("_any_size")
@pytest.mark.breaks_a_rewrite
def test_a_wrong_expansion_is_left_out_and_the_others_stay(monkeypatch, tmp_path):
    spoil_quick_gelu(monkeypatch)
    result = check(activated(), samples(9, K), layers=3, tolerance=0.04)
    assert [node.op_type for node in result.model.graph.node if node.domain == MICROSOFT] == ["QuickGelu"]
    assert result.notes[0].startswith("QuickGelu is not spelled out in standard ops, since it failed the check")
    export = mixq_onnx.export_native(result.model, tmp_path / "native.onnx")
    assert "QuickGelu" in op_types(onnx.load(export.files[0]))
    assert export.notes[-1].startswith("QuickGelu is not spelled out")
    with pytest.raises(MixQError, match="doesn't match its form for TensorRT, so nothing was built: output 'y'"):
        loading.for_tensorrt(prepare(load_model(result.model)))


def test_the_summary_measures_against_the_users_own_graph(monkeypatch):
    def wrong_on_long_inputs(b, call):
        x = call.node.input[0]
        is_long = b("Greater", b("Gather", b("Shape", x), 0), 20)
        return [b("Where", is_long, x, b("Mul", x, b("Sigmoid", b("Mul", x, 1.702))))]

    monkeypatch.setitem(expand.FOR_QUANTIZING, (MICROSOFT, "QuickGelu"), wrong_on_long_inputs)
    result = mixq_onnx.quantize(activated(), calib=samples(30, K))
    assert result.outputs["y"].cosine < 0.9
    assert result.warnings


def test_notes_say_so_where_only_the_expanded_source_runs():
    b = Builder()  # The CPU provider takes no vector for the skip.
    b.op("SkipLayerNormalization", b.linear("x"), b.weight(N), b.weight(N), out="y", domain=MICROSOFT)
    result = mixq_onnx.quantize(
        with_runtime_ops(b, {"x": [1, "rows", K]}, {"y": [1, "rows", N]}), calib=samples(1, 9, K)
    )
    assert result.probes == 4
    assert result.notes[0].startswith("The probes take the source with ONNX Runtime's ops spelled out")
    assert result.notes[1].startswith("The error is measured against the source with ONNX Runtime's ops spelled out")


@pytest.mark.usefixtures("_any_size")
def test_layers_and_tables_inside_onnx_runtimes_ops_raise_no_alarm():
    b = Builder()
    tables = b.weight(300, WIDTH), b.weight(20, WIDTH), "", b.weight(WIDTH), b.weight(WIDTH)
    x = b.op("EmbedLayerNormalization", "input_ids", "", *tables, out=["embedded", "lengths"], domain=MICROSOFT)[0]
    x = b.op("Attention", x, b.weight(WIDTH, 3 * WIDTH), b.weight(3 * WIDTH), num_heads=4, domain=MICROSOFT)
    x = b.op("FusedMatMul", x, b.weight(K, WIDTH), transB=1, domain=MICROSOFT)
    b.op("FusedMatMul", b.weight(K, N), x, transA=1, transB=1, out="y", domain=MICROSOFT)
    inputs = {"input_ids": info("input_ids", ["batch", "tokens"], np.int32)}
    source = with_runtime_ops(b, inputs, {"y": ["batch", N, "tokens"]})
    result = mixq_onnx.quantize(source, calib=[{"input_ids": np.arange(290, 299, dtype=np.int32)[None]}])
    assert (len(result.layers), len(result.tables), result.probes, result.notes) == (3, 1, 4, ())


def gathered_bias(through):
    """Return a model that adds ALiBi's distances, looked up by position, to scores."""
    b, places = Builder(), np.arange(512)
    table = b.constant(-np.abs(places[:, None] - places).astype(np.float32), "alibi")
    tokens = b.op("Shape", "input_ids", start=1)
    positions = b.op("Range", b.ints(0), b.op("Squeeze", tokens), b.ints(1))
    bias = b.op("Slice", b.op("Gather", table, positions), b.ints([0]), tokens, b.ints([1]))
    x = b.op("Gather", b.weight(2000, WIDTH, name="words"), "input_ids")
    scores = b.op("MatMul", b.linear(x, WIDTH, WIDTH), b.op("Transpose", x, perm=[0, 2, 1]))
    b.linear(b.op("MatMul", b.op(through, b.op("Add", scores, bias)), x), WIDTH, WIDTH, out="y")
    return b.model({"input_ids": info("input_ids", ["batch", "tokens"], np.int64)}, {"y": ["batch", "tokens", WIDTH]})


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize(("through", "reason"), [("Softmax", "before a Softmax"), ("Sigmoid", "failed the check")])
def test_a_table_that_int8_would_ruin_stays_float(through, reason):
    feeds = [{"input_ids": RANDOM.integers(2000, size=(2, 12))}]
    result = check(gathered_bias(through), None, feeds, layers=2, scheme="w8a16")
    assert result.tables == ("words",)
    assert [reason in note for note in result.notes if note.startswith("The table 'alibi' stays float")] == [True]


def test_a_table_that_is_rounded_wrongly_stays_float(monkeypatch):
    rounded = embeddings._rounded
    monkeypatch.setattr(embeddings, "_rounded", lambda table, gain: rounded(-table, gain))
    assert mixq_onnx.quantize(gathered_bias("Softmax"), scheme="w8a16").tables == ()


@pytest.mark.parametrize("calib", [None, samples(9, K)], ids=["probes", "samples"])
def test_a_result_with_nan_is_never_written(monkeypatch, tmp_path, calib):
    pack = quantizer.pack_layer

    def with_infinite_gain(layer, recipe, **_):
        (packed := pack(layer, recipe)).packed.arrays["column_gain"][:] = np.inf
        return packed

    monkeypatch.setattr(quantizer, "pack_layer", with_infinite_gain)
    with pytest.raises(MixQError, match="gives NaN or infinity where its source doesn't, so nothing was written"):
        mixq_onnx.quantize(activated(), tmp_path / "out.onnx", scheme="w8a16", calib=calib)
    assert not list(tmp_path.iterdir())


@pytest.mark.breaks_a_rewrite
def test_a_session_leaves_out_wrong_attention(monkeypatch, caplog):
    quantized = load_model(mixq_onnx.quantize(Encoder(2, 64, 2).models()[0], scheme="w8a16", dtype="fp16").model)
    assert "Softmax" not in op_types(cuda.for_kernels(quantized)[0].proto)
    assert not caplog.text
    with monkeypatch.context() as patch:
        patch.delattr(loading, "Verifier")  # The second time needs no probe.
        assert "Softmax" not in op_types(cuda.for_kernels(quantized)[0].proto)
    monkeypatch.setattr(lower, "mask_of", lambda *_, **__: Mask())
    assert "Softmax" in op_types(cuda.for_kernels(quantized)[0].proto)
    assert "Attention fusion is left out, since it failed the check" in caplog.text


def test_a_session_keeps_a_scale_that_a_feed_may_set():
    b = Builder(np.float16)
    q, k, v = (b.op("Reshape", b.linear("x", K, WIDTH), b.ints([0, 0, 4, 16])) for _ in range(3))
    q, k, v = (b.op("Transpose", x, perm=[0, 2, 3, 1] if x is k else [0, 2, 1, 3]) for x in (q, k, v))
    scores = b.op("Mul", b.op("MatMul", q, k), b.constant(np.float16(0.25), "scale"))
    b.op("MatMul", b.op("Softmax", scores), v, out="y")
    source = b.model({"x": ["batch", "tokens", K], "scale": []}, {"y": ["batch", 4, "tokens", 16]})
    ready = cuda.for_kernels(load_model(mixq_onnx.quantize(source, scheme="w8a16").model))[0].to_proto()
    feeds = [*samples(2, 9, K, dtype=np.float16), *samples(2, 9, K, dtype=np.float16, scale=np.float16(-0.1))]
    assert error(run(source, feeds), run(ready, feeds)) < 0.03


@pytest.mark.breaks_a_rewrite
def test_a_session_leaves_out_a_wrong_count_of_tokens(monkeypatch, caplog):
    def miscount(model):
        counted = count(model)
        graph = counted.model.proto.graph
        graph.initializer.append(onnx.numpy_helper.from_array(np.array([1], np.int32), "one"))
        next(node for node in graph.node if node.op_type.endswith("Counted")).input[-1] = "one"
        return counted

    b, count = Net(), order.keep_count_on_gpu
    source = b.finish(b.layer("x", b.bias(b.keys())))
    quantized = load_model(mixq_onnx.quantize(source, remove_padding=True, scheme="w8a16", quantize_head=True).model)
    assert any(op.endswith("Counted") for op in op_types(cuda.for_kernels(quantized)[0].proto))
    monkeypatch.setattr(order, "keep_count_on_gpu", miscount)
    assert not any(op.endswith("Counted") for op in op_types(cuda.for_kernels(quantized)[0].proto))
    assert "Counting tokens on the GPU is left out" in caplog.text


@pytest.mark.usefixtures("_any_size")
@pytest.mark.breaks_a_rewrite
def test_a_wrong_reading_of_grouped_queries_reaches_no_runtime(monkeypatch, caplog, decoder):
    stored = prepare(load_model(decoder))
    with caplog.at_level(logging.WARNING, "mixq_onnx"):
        built = cuda.for_kernels(stored, [90])[0]
        for model in (stored, built):
            assert "GroupQueryAttention" not in op_types(built.proto) + op_types(loading.for_tensorrt(model).proto)
    assert not caplog.text
    spoil_grouped_queries(monkeypatch)
    assert "GroupQueryAttention" in op_types(cuda.for_kernels(stored, [90])[0].proto)
    assert "Our attention over a cache is left out" in caplog.text
    with pytest.raises(MixQError, match="doesn't match its form for TensorRT"):
        loading.for_tensorrt(stored)


@pytest.mark.parametrize("value", [False, True])
@pytest.mark.breaks_a_rewrite
def test_the_wrong_branch_is_refused(monkeypatch, caplog, value):
    stored, take = (
        prepare(load_model(mixq_onnx.quantize(merged_decoder(), scheme="w8a16").model)),
        loading.take_branches,
    )
    assert loading.for_tensorrt(stored, {"use_cache_branch": value}) is stored
    assert not caplog.text
    monkeypatch.setattr(loading, "take_branches", lambda model, _: take(model, {"use_cache_branch": not value}))
    with pytest.raises(MixQError, match="doesn't match its form for TensorRT"):
        loading.for_tensorrt(stored, {"use_cache_branch": value})


@pytest.mark.breaks_a_rewrite
def test_a_wrong_native_layer_is_refused(monkeypatch, tmp_path):
    quantized = mixq_onnx.quantize(activated(), scheme="w4a16").model
    monkeypatch.setattr(forms, "_split", lambda scale: (np.ones_like(scale), 2 * scale))
    with pytest.raises(MixQError, match=r"doesn't match its native form, so nothing was written: layer .* is off by"):
        mixq_onnx.export_native(quantized, tmp_path / "native.onnx")
    assert not list(tmp_path.iterdir())

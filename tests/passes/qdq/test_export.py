"""A native export is made of standard ops, and computes what the MixQ model does."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper
from support.command import run_mixq
from support.graphs import BF16, Builder, K, N, chain, error, info, op_types, run, samples, small_decoder
from support.layers import DYNAMIC_OPS, node_model, relative_error

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.execution.cpu import open_session
from mixq_onnx.graph import save
from mixq_onnx.ops import DOMAIN, SCHEMES, Linear
from mixq_onnx.ops.attention import Attention
from mixq_onnx.plugins.launch.cases import random_case

FEEDS = samples(9, 64)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "native.onnx"


def exported(model, path):
    mixq_onnx.export_native(model, path)
    onnx.checker.check_model(path, full_check=True)
    proto = onnx.load(path)
    assert not proto.functions
    assert [entry.domain for entry in proto.opset_import] == [""]
    return proto


def exactly(model, feeds):
    """Without the runtime's own Q/DQ fusions, which round again."""
    session = open_session(model)
    return [session.run(None, {n: a.astype(np.float32) if a.dtype == BF16 else a for n, a in f.items()}) for f in feeds]


@pytest.mark.parametrize(("dtype", "limit"), [(np.float32, 1e-5), (np.float16, 1e-3), (BF16, 4e-3)])
@pytest.mark.parametrize(("n", "k", "outliers", "group"), [(1, 1, 0, 128), (24, 256, 0, 64), (7, 333, 5, 32)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_computes_its_reference(out, scheme, n, k, outliers, group, dtype, limit):
    case = random_case(Linear(scheme), n, k, outliers, dtype, group)
    x = case.inputs(2, 9, unseen=3)
    x[0, 0] = 0
    feeds = [{"x": x}, {"x": x[:, :0]}]
    (y,), (empty,) = exactly(exported(node_model(case.op, case.packed), out), feeds)
    assert relative_error(y, case.op.reference(x, case.packed)) < limit
    assert empty.shape == (2, 0, n)


@pytest.mark.parametrize(
    ("dtype", "gain", "weight_gain"),
    [(np.float16, 15000, 0.05), (np.float16, 1000, 1e-5), (np.float16, 0.01, 5000), (np.float32, 1e25, 1e-25)],
)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_values_at_the_edges_of_a_type(out, scheme, dtype, gain, weight_gain):
    op, b = Linear(scheme), Builder()
    weight = (b.values(N, 256) * weight_gain).astype(dtype).astype(np.float32)
    packed = op.pack(weight, None, np.array([3, 70]), dtype)
    x = (np.abs(samples(1, 6, 256)[0]["x"]) * gain).astype(dtype)  # one sign, so that sums of groups are large
    ((y,),) = exactly(exported(node_model(op, packed), out), [{"x": x}])
    assert relative_error(y, op.reference(x, packed)) < 2e-3


def test_an_op_that_finds_outliers_is_refused(out):
    for op in DYNAMIC_OPS:
        with pytest.raises(MixQError, match=r"layer 'fc' finds outliers at run time.*without --dynamic-outliers"):
            mixq_onnx.export_native(node_model(op, random_case(op, 8, 64, 2).packed), out)
    assert not out.exists()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_stock_runtime_gives_the_same_answers_on_any_cpu(tmp_path, out, scheme):
    native = exported(mixq_onnx.quantize(chain(), calib=FEEDS, scheme=scheme).model, out)
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    session = ort.InferenceSession(out, options, providers=["CPUExecutionProvider"])
    limit = 1e-5 if Linear(scheme).rows else 0.02  # it quantizes a weight-only layer's activations
    assert error(exactly(native, FEEDS), [session.run(None, feed) for feed in FEEDS]) < limit
    # Unsigned codes by signed weights are wrong only without VNNI, so look for the cause too.
    graph = onnx.load(options.optimized_model_filepath).graph
    unsigned = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.UINT8}
    assert not [node.name for node in graph.node if node.op_type == "QuantizeLinear" and unsigned & set(node.input)]


def test_branches_functions_shared_weights_and_an_old_opset(out):
    b = Builder()
    opsets = [helper.make_opsetid("", 11)]
    function = helper.make_function("local", "Squash", ["a"], ["b"], [helper.make_node("Tanh", ["a"], ["b"])], opsets)
    weight, then, otherwise = b.weight(K, K), b.scope(), b.scope()
    x = b.op("Squash", b.op("MatMul", "x", weight), domain="local")
    then = then.graph({}, {then.op("MatMul", x, weight): ["rows", K]})
    otherwise = otherwise.graph({}, {otherwise.linear(x, K, K): ["rows", K]})
    b.op("If", "flag", then_branch=then, else_branch=otherwise, out="y")
    source = b.model({"x": ["rows", K], "flag": info("flag", [], bool)}, {"y": ["rows", K]}, 11, functions=[function])
    source.metadata_props.add(key="licence", value="MIT")
    quantized = mixq_onnx.quantize(source, calib=samples(9, K, flag=True), outliers=4).model
    assert {"MixQLinearW8A8", "MixQLinearW8A16"} < set(op_types(quantized))

    native, feeds = exported(quantized, out), samples(5, K, flag=True) + samples(5, K, flag=False)
    assert error(exactly(quantized, feeds), exactly(native, feeds)) < 1e-5
    assert error(run(source, feeds), run(native, feeds)) < 0.03
    # TensorRT refuses a quantized weight that two scopes read, so the shared one is there twice.
    assert sum(t.data_type == TensorProto.INT8 and t.dims == [K, K] for t in native.graph.initializer) == 3
    for field in ("input", "output"):
        assert getattr(native.graph, field) == getattr(source.graph, field)
    assert [entry for entry in native.metadata_props if entry.key != "mixq.version"] == list(source.metadata_props)


@pytest.mark.parametrize("fuse_attention", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_fused_decoder_agrees_with_its_mixq_model(tmp_path, out, scheme, fuse_attention):
    source, feeds = small_decoder(tmp_path), [{"input_ids": np.arange(18).reshape(2, 9)}]
    result = mixq_onnx.quantize(source, calib=tmp_path / "calib", scheme=scheme, fuse_attention=fuse_attention)
    assert result.fusions.nodes < result.fusions.layers
    assert any(Attention.named(op) for op in op_types(result.model)) == fuse_attention
    quantized, native = exactly(result.model, feeds), exactly(exported(result.model, out), feeds)
    # A last bit can tip the rounding of an activation, so the two agree only to within that rounding.
    limit = error(run(source, feeds), quantized) if Linear(scheme).rows else 2e-3
    assert error(quantized, native) < limit


def test_removed_padding_is_refused(out):
    model = node_model(Linear("w8a8"), random_case(Linear("w8a8"), 24, 8, 2).packed)
    varlen = Attention("varlen")
    model.graph.node[-1].output[0] = "qkv"
    model.graph.input.append(info("offsets", ["sequences"], np.int32))
    options = {"heads": 1, "kv_heads": 1, "head_size": 8, "scale": 1.0, "causal": 0, "plugin_version": varlen.version}
    model.graph.node.append(helper.make_node(varlen.name, varlen.inputs, ["y"], domain=DOMAIN, **options))
    with pytest.raises(MixQError, match="without --remove-padding"):
        mixq_onnx.export_native(model, out)


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_external_data_is_read_and_written(tmp_path, out, monkeypatch, scheme):
    case = random_case(Linear(scheme), 65, 256, 8, np.float32)
    onnx.save(node_model(case.op, case.packed), tmp_path / "q.onnx", save_as_external_data=True)
    monkeypatch.setattr(save, "ONE_FILE_LIMIT", 0)
    files = mixq_onnx.export_native(tmp_path / "q.onnx", out).files
    first = [file.read_bytes() for file in files]
    x = case.inputs(2, 9)
    assert len(files) == 2
    assert relative_error(exactly(out, [{"x": x}])[0][0], case.op.reference(x, case.packed)) < 1e-5
    assert [file.read_bytes() for file in mixq_onnx.export_native(tmp_path / "q.onnx", out).files] == first


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_export_is_not_quantized_again(out, scheme):
    case = random_case(Linear(scheme), 8, 64, 2)
    with pytest.raises(MixQError, match="is already quantized"):
        mixq_onnx.quantize(exported(node_model(case.op, case.packed), out), calib=[{"x": case.inputs(1, 2)}])


@pytest.fixture
def mixq(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(), "m.onnx")
    mixq_onnx.quantize("m.onnx", "q.onnx", calib=FEEDS, outliers=4)
    return lambda line: run_mixq(capsys, "export", *line.split())


def test_the_command_writes_a_model_for_the_stock_runtime(mixq):
    done = mixq("--native q.onnx -o n.onnx")
    assert (done.code, "Exported 3 layers (3 w8a8)" in done.out) == (0, True)
    assert error(run("m.onnx", FEEDS), run("n.onnx", FEEDS)) < 0.03


def test_the_command_says_what_a_form_costs(mixq):
    case = random_case(Linear("w4a8"), 8, 64, 2)
    onnx.save(node_model(case.op, case.packed), "q.onnx")
    assert "w4a8 weights take 8 bits" in mixq("--native q.onnx -o n.onnx").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("q.onnx -o n.onnx", "--native"),
        ("--native m.onnx -o n.onnx", "m.onnx has no MixQ layers"),
        ("--native q.onnx -o ./q.onnx", "would overwrite the input"),
        ("--native absent.onnx -o n.onnx", "absent.onnx"),
    ],
)
def test_bad_input_exits_with_2(mixq, tmp_path, line, message):
    done = mixq(line)
    assert (done.code, message in done.err) == (2, True)
    assert not (tmp_path / "n.onnx").exists()


@pytest.mark.parametrize(
    ("scheme", "name", "change", "cause"),
    [
        ("w8a8", "weight", lambda array: array[:, :-1], r"its weight should be int8 \[40, 64\]"),
        ("w4a16", "weight", lambda array: np.tile(array, 2), r"its weight should be int8 \[40, 32\]"),
        ("fp8", "weight", lambda array: array.view(np.int8), "its weight should be float8_e4m3fn"),
        ("w4a8", "groups", lambda array: np.tile(array, (1, 2, 1)), "its groups should be int8"),
        ("w8a16", "outlier_index", lambda array: array + 64, "not among its 64 columns"),
    ],
)
def test_a_damaged_layer_is_refused_as_the_builder_refuses_it(scheme, name, change, cause, tmp_path):
    case = random_case(Linear(scheme), 40, 64, 2)
    model = node_model(case.op, case.packed)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), name))
    with pytest.raises(MixQError, match=cause):
        mixq_onnx.export_native(model, tmp_path / "native.onnx")
    assert not list(tmp_path.iterdir())

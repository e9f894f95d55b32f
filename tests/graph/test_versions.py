"""Opsets, IR versions, names and metadata."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support.graphs import Builder, K, N, chain, check, error, info, run, samples

import mixq_onnx
from mixq_onnx.execution.cpu import open_session
from mixq_onnx.graph.walk import assign, opset_of
from mixq_onnx.ops import Linear

NEEDED = Linear("w8a8").min_opset


def newest_opset():
    """That ONNX Runtime runs, which may trail onnx."""
    for opset in range(onnx.defs.onnx_opset_version(), 20, -1):
        try:
            run(versioned(opset), samples(2, 3, K))
        except Exception:
            continue
        return opset


def versioned(opset):
    """With operators whose form or meaning changed between opsets."""
    b = Builder()
    x = b.op("Softmax", b.op("Add", b.linear("x", K, K), b.weight(K)), axis=1)  # before 13, over all later axes too
    if opset < 11:
        x = b.op("Clip", b.op("Pad", x, pads=[0, 1, 0, 0, 0, 0]), min=0.0, max=0.01)
    x = b.op("Unsqueeze", x, axes=[0]) if opset < 13 else b.op("Unsqueeze", x, b.ints([0]))
    x = b.op("ReduceMean", x, axes=[0], keepdims=0) if opset < 18 else b.op("ReduceMean", x, b.ints([0]), keepdims=0)
    b.linear(x, out="y")
    ir_version = max(4, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    return b.model({"x": ["batch", "tokens", K]}, {"y": ["batch", "padded", N]}, opset, ir_version)


@pytest.mark.parametrize("opset", range(9, newest_opset() + 1))
def test_an_opset_is_raised_only_as_far_as_needed(opset):
    source = versioned(opset)
    result = check(source, samples(2, 3, K), layers=2)
    assert opset_of(result.model) == max(opset, NEEDED)
    assert result.model.ir_version <= max(source.ir_version, 9)
    assert any("opset" in note for note in result.notes) == (opset < NEEDED)


def test_the_newest_opset_is_kept_even_if_the_runtime_trails_it():
    newest, feeds = onnx.defs.onnx_opset_version(), samples(2, 3, K)
    result = mixq_onnx.quantize(versioned(newest), calib=feeds)
    onnx.checker.check_model(result.model, full_check=True)
    assert (opset_of(result.model), len(result.layers), result.warnings) == (newest, 2, ())
    session = open_session(result.model)
    assert error(run(versioned(21), feeds), [session.run(None, feed) for feed in feeds]) < 0.03


@pytest.mark.parametrize(
    "flaw",
    [
        lambda graph: graph.ClearField("name"),
        lambda graph: graph.value_info.append(info("y0", [7, 13])),
        lambda graph: graph.output[0].type.tensor_type.ClearField("shape"),
    ],
)
def test_a_source_that_runs_but_fails_the_checker_gives_an_output_that_passes(flaw):
    flaw((source := chain()).graph)
    with pytest.raises((onnx.checker.ValidationError, onnx.shape_inference.InferenceError)):
        onnx.checker.check_model(source, full_check=True)
    check(source, samples(9, 64), layers=3)


@pytest.mark.parametrize("ir_version", [3, 4, 8])
def test_initializers_that_are_also_inputs(ir_version):
    b = Builder()
    b.op("Mul", b.op("Add", b.linear("x"), b.weight(N)), b.constant(np.float32(2), "gain"), out="y")
    listed = {tensor.name: list(tensor.dims) for tensor in b.tensors}
    source = b.model({"x": ["rows", K]} | listed, {"y": ["rows", N]}, 9, ir_version)
    result = check(source, samples(5, K))
    # From IR 4 on such an input can be fed, and one that isn't folded into a layer still can.
    assert [value.name for value in result.model.graph.input] == (["x"] if ir_version < 4 else ["x", "gain"])


@pytest.mark.parametrize("dtype", [None, "fp16"])
@pytest.mark.parametrize("opset", [11, 18])
def test_metadata_names_and_dynamic_dimensions_are_kept(opset, dtype):
    source = versioned(opset)
    source.ir_version = 10
    source.producer_name, source.producer_version, source.domain = "exporter", "1.2", "org.example"
    source.model_version, source.doc_string, source.graph.doc_string = 7, "about the model", "about the graph"
    source.graph.input[0].doc_string = "about x"
    source.graph.output[0].type.tensor_type.shape.dim[1].ClearField("dim_param")
    softmax = source.graph.node[2]
    softmax.name, softmax.doc_string, source.graph.node[0].name = "soft", "about the node", "first"
    for holder in (source, source.graph, softmax):
        holder.metadata_props.add(key="licence", value="MIT")
    model = check(source, samples(2, 3, K), layers=2, dtype=dtype).model
    for field in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
        assert getattr(model, field) == getattr(source, field)
    assert [entry for entry in model.metadata_props if entry.key != "mixq.version"] == list(source.metadata_props)
    for field in ("name", "doc_string", "metadata_props", "input", "output"):
        assert getattr(model.graph, field) == getattr(source.graph, field)
    nodes = {node.name: node for node in model.graph.node}
    assert (nodes["soft"].doc_string, nodes["soft"].metadata_props) == (softmax.doc_string, softmax.metadata_props)
    assert nodes["first"].op_type.startswith("MixQ")


@pytest.mark.parametrize("name", ["", "same", "w1"])
@pytest.mark.parametrize("dtype", [None, "fp16"])
def test_nodes_without_a_name_or_with_one_name(name, dtype):
    source = chain()
    for node in source.graph.node:
        node.name = name
    result = check(source, samples(9, 64), layers=3, reference=chain(), dtype=dtype)
    assert len({layer.key for layer in result.layers}) == 3


@pytest.mark.parametrize("scheme", ["w8a8", "fp8"])
def test_operators_that_conversion_replaces_in_every_scope(scheme):
    def changed(b, x):
        x = b.op("Clip", b.op("Sub", x, b.op("ReduceMean", x, axes=[-1])), min=-2.0, max=2.0)
        return b.op("Scatter", x, b.ints([[1]]), b.weight(1, 1), axis=1)

    b = Builder()
    x = b.linear("x", K, K)
    for _ in range(4):  # enough new values for the names in two scopes to meet
        x, then, otherwise = changed(b, x), b.scope(), b.scope()
        inner = x
        for _ in range(8):
            inner = changed(then, inner)
        then = then.graph({}, {inner: ["rows", K]})
        x = b.op("If", "flag", then_branch=then, else_branch=otherwise.graph({}, {otherwise.op("Neg", x): ["rows", K]}))
    x = changed(b, x)
    source = b.model({"x": ["rows", K], "flag": info("flag", [], bool)}, {x: ["rows", K]}, 9)
    check(source, samples(9, K, flag=True) + samples(9, K, flag=False), scheme=scheme, tolerance=0.06)


def test_conversion_needs_no_declared_shapes():
    b = Builder()
    b.linear(b.op("Softmax", "x", axis=1), out="y")
    source, feeds = b.model({"x": None}, {"y": None}, 9), samples(2, 3, K)
    assert error(run(source, feeds), run(mixq_onnx.quantize(source, calib=feeds, scheme="fp8").model, feeds)) < 0.1


@pytest.mark.parametrize("residual", [False, True])
def test_the_stock_runtime_loads_a_layer_before_a_spelled_out_layer_norm(tmp_path, residual):
    """From opset 17 on, it turns the norm into one op, whose inputs must all have one type."""
    b = Builder(np.float16)
    x = b.linear("x", K, K)
    y = b.norm(b.op("Add", x, "x") if residual else x, K, 17, centred=True)
    source, feeds = b.model({"x": ["rows", K]}, {y: ["rows", K]}), samples(9, K, dtype=np.float16)
    mixq_onnx.export_native(check(source, feeds, outliers=0).model, tmp_path / "native.onnx")
    assert error(run(source, feeds), run(tmp_path / "native.onnx", feeds)) < 0.03


def test_nodes_out_of_order_and_dead_layers():
    source = chain()
    dead = helper.make_node("MatMul", ["x", "w0"], ["unused"])
    assign(source.graph.node, [dead, *reversed(source.graph.node)])
    check(source, samples(9, 64), layers=3)


def test_an_input_that_is_also_an_output_and_outputs_that_are_not_float():
    b = Builder()
    b.op("Shape", b.linear("x", out="y"), out="shape")
    b.op("Identity", "text", out="echo")
    strings = {name: helper.make_tensor_value_info(name, TensorProto.STRING, [1]) for name in ("text", "echo")}
    outputs = {"y": ["rows", N], "x": ["rows", K], "shape": info("shape", [2], np.int64), "echo": strings["echo"]}
    source = b.model({"x": ["rows", K], "text": strings["text"]}, outputs)
    feeds = samples(5, K, text=np.array(["hello"], object))
    result = mixq_onnx.quantize(source, calib=feeds)
    (expected,), (actual,) = run(source, feeds[:1]), run(result.model, feeds[:1])
    assert error([expected[:3]], [actual[:3]]) < 0.03
    assert actual[3] == "hello"
    assert (result.outputs["shape"].exact, result.outputs["x"].max_error) == (1, 0)

"""Layers inside If, Loop and Scan bodies and local functions."""

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from support.graphs import Builder, K, check, info, op_types, samples

from mixq_onnx.graph.walk import all_nodes
from mixq_onnx.quantization.calibration import runner

ROWS = ["rows", K]
FLAG = {"flag": info("flag", [], bool)}
LOOP_INPUTS = {"step": info("step", [], np.int64), "go": info("go", [], bool)}


@pytest.fixture(autouse=True, params=["one stage", "a stage per weight"])
def _stage_size(request, monkeypatch):
    if request.param != "one stage":
        monkeypatch.setattr(runner, "STAGE_BYTES", 1)


def spike(b, x, column):
    return b.op("Mul", x, b.constant(np.where(np.arange(K) == column, 100, 1).astype(np.float32)))


def outlier_columns(result):
    """Read from the file: each MixQ node's one integer list."""
    lists = {t.name: t for t in result.model.graph.initializer if t.data_type == TensorProto.INT32}
    nodes = [node for node in all_nodes(result.model.graph) if node.op_type.startswith("MixQ")]
    return {n.name: numpy_helper.to_array(lists[i]).tolist() for n in nodes for i in n.input if i in lists}


def choice(b, then, otherwise, condition="flag", out=None):
    graphs = []
    for build in (then, otherwise):
        scope = b.scope()
        graphs.append(scope.graph({}, {build(scope): ROWS}))
    return b.op("If", condition, then_branch=graphs[0], else_branch=graphs[1], out=out)


def two_branches():
    """Both name a value "inner", and one takes its weight from outside."""
    b = Builder()
    outer = b.weight(K, K)
    chosen = choice(
        b,
        lambda s: s.op("MatMul", spike(s, "x", 3), outer, name="then", out="inner"),
        lambda s: s.linear(spike(s, "x", 9), K, K, name="else", out="inner"),
    )
    b.op("Add", chosen, "x", out="y")
    return b.model({"x": ROWS} | FLAG, {"y": ROWS})


def test_each_branch_is_calibrated_on_the_samples_that_take_it():
    result = check(two_branches(), samples(5, K, flag=True) + samples(7, K, flag=False), layers=2, outliers=1)
    assert outlier_columns(result) == {"then": [3], "else": [9]}
    assert result.outputs["y"].snr_db > 40
    assert not result.notes


def test_a_branch_that_is_never_reached_is_weight_only_with_a_note():
    result = check(two_branches(), samples(5, K, flag=True), samples(5, K, flag=False), layers=2)
    assert {layer.key: layer.scheme for layer in result.layers} == {"then": "w8a8", "else": "w8a16"}
    assert "never reached layer 'else'" in result.notes[0]


def test_a_merged_decoder_stores_its_weights_once_and_runs_with_any_cache():
    b = Builder()
    weights = [b.weight(K, K) for _ in range(2)]

    def decoder(cached):
        s = b.scope()
        keys = s.op("MatMul", spike(s, "x", 5), weights[0], out="keys")
        s.op("Concat", *(["past", keys] if cached else [keys]), axis=0, out="all")
        s.op("MatMul", s.op("Add", keys, s.op("ReduceMean", "all", axes=[0])), weights[1], out="hidden")
        return s.graph({}, {"hidden": ROWS, "all": ["total", K]})

    b.op("If", "flag", then_branch=decoder(True), else_branch=decoder(False), out=["y", "present"])
    model = b.model({"x": ROWS, "past": ["cached", K]} | FLAG, {"y": ROWS, "present": ["total", K]})
    empty, full = np.zeros((0, K), np.float32), np.ones((4, K), np.float32)
    unseen = samples(1, K, flag=True, past=full) + samples(2, K, flag=True, past=empty)
    result = check(model, samples(6, K, count=10, flag=False, past=empty), unseen, layers=4, outliers=2)
    assert sum(tensor.data_type == TensorProto.INT8 for tensor in result.model.graph.initializer) == 2
    assert sorted(result.outputs) == ["present", "y"]
    assert not result.warnings


def test_a_branch_may_return_a_stored_tensor():
    b = Builder()
    choice(b, lambda s: s.linear("x", K, K), lambda s: s.weight(8, K), out="y")
    result = check(b.model({"x": ROWS} | FLAG, {"y": ROWS}), samples(8, K, flag=False) + samples(8, K, flag=True))
    assert result.outputs["y"].snr_db > 30


def test_a_loop_gives_the_rows_of_every_iteration_though_their_number_grows():
    b = Builder()
    outer, body = b.weight(K, K), b.scope()
    late = body.op("Cast", body.op("Equal", "step", body.ints(1)), to=TensorProto.FLOAT)  # neither first nor last
    x = body.op("Add", "state", body.op("Mul", spike(body, "state", 11), late))
    product = body.op("MatMul", x, outer, name="fc")
    grown = body.op("Concat", "state", "x", axis=0)
    going, mean = body.op("Identity", "go"), body.op("ReduceMean", product, axes=[0])
    graph = body.graph(
        LOOP_INPUTS | {"state": [None, K]}, {going: info(going, [], bool), grown: [None, K], mean: [1, K]}
    )
    b.op("Loop", "steps", "", "x", body=graph, out=["y", "means"])
    model = b.model({"x": ROWS, "steps": info("steps", [], np.int64)}, {"y": [None, K], "means": [None, 1, K]})
    result = check(model, samples(4, K, steps=3) + samples(4, K, steps=0), outliers=1)
    assert outlier_columns(result) == {"fc": [11]}


@pytest.mark.parametrize(("axis", "direction"), [(0, 0), (1, 1), (-2, 0)])
def test_scan_with_a_branch_inside(axis, direction):
    b = Builder()
    body = b.scope()
    state = body.op("Tanh", body.op("Add", body.linear(spike(body, "state", 2), K, K, name="recur"), "item"))
    positive = body.op("Greater", body.op("ReduceSum", "item", keepdims=0), body.constant(np.float32(0)))
    inner = choice(
        body, lambda s: s.linear(spike(s, "item", 4), K, K, name="inner"), lambda s: s.op("Neg", "item"), positive
    )
    graph = body.graph(
        {"state": [6, K], "item": [6, K]},
        {body.op("Mul", state, body.constant(np.float32(0.05))): [6, K], inner: [6, K]},
    )
    options = {"scan_input_axes": [axis], "scan_input_directions": [direction]}
    b.op("Scan", b.weight(6, K), "x", body=graph, num_scan_inputs=1, out=["last", "y"], **options)
    model = b.model({"x": [6, 6, K]}, {"last": [6, K], "y": [6, 6, K]})
    result = check(model, samples(6, 6, K), layers=2, outliers=1)
    assert outlier_columns(result) == {"recur": [2], "inner": [4]}


def test_a_branch_in_a_branch_in_a_loop():
    b = Builder()
    outer, body = b.op("Transpose", b.weight(K, K)), b.scope()
    first = body.op("Equal", "step", body.ints(0))

    def deep(s):
        return choice(s, lambda t: t.op("MatMul", spike(t, "x", 6), outer, name="deep"), lambda t: t.op("Neg", "x"))

    total = body.op("Add", "state", choice(body, deep, lambda s: s.op("Identity", "state"), first))
    going = body.op("Identity", "go")
    graph = body.graph(LOOP_INPUTS | {"state": ROWS}, {going: info(going, [], bool), total: ROWS})
    b.op("Loop", b.ints(3), "", "x", body=graph, out="y")
    result = check(b.model({"x": ROWS} | FLAG, {"y": ROWS}), samples(5, K, flag=True), outliers=1)
    assert outlier_columns(result) == {"deep": [6]}


def test_a_sequence_is_never_cut_across():
    b = Builder()
    sequence = b.op("SequenceConstruct", b.linear("x", K, K))
    sequence = b.op("SequenceInsert", sequence, b.linear("x", K, K))
    b.linear(b.op("ConcatFromSequence", sequence, axis=0), K, K, out="y")
    b.op("Identity", sequence, out="list")
    listed = helper.make_tensor_sequence_value_info("list", TensorProto.FLOAT, ROWS)
    result = check(b.model({"x": ROWS}, {"y": [None, K], "list": listed}), samples(5, K), layers=3)
    assert result.outputs["list"].snr_db > 30


def function(name, inputs, nodes, opset=17, **options):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, ["out"], nodes, opsets, **options)


@pytest.mark.parametrize(("model_opset", "function_opset"), [(17, 17), (17, 15), (11, 11)])
def test_each_call_of_a_function_has_its_own_weights_and_attributes(model_opset, function_opset):
    b = Builder()
    gemm = helper.make_node("Gemm", ["in", "w"], ["out"], name="fc")
    gemm.attribute.append(helper.make_attribute_ref("alpha", AttributeProto.FLOAT, ref_attr_name="gain"))
    own = helper.make_node("Constant", [], ["own"], value=numpy_helper.from_array(b.values(K, K)))
    functions = [
        function("Linear", ["in", "w"], [gemm], function_opset, attribute_protos=[helper.make_attribute("gain", 3.0)]),
        function(
            "Own", ["in"], [own, helper.make_node("Linear", ["in", "own"], ["out"], domain="local")], function_opset
        ),
        function("Act", ["in"], [helper.make_node("Softmax", ["in"], ["out"])], function_opset),
    ]
    x = b.op("Linear", "x", b.weight(K, K), domain="local", gain=0.5)
    x = b.op("Linear", b.op("Act", x, domain="local"), b.weight(K, K), domain="local")
    b.op("Own", x, domain="local", out="y")
    model = b.model({"x": ROWS}, {"y": ROWS}, opset=model_opset, ir_version=9, functions=functions)
    result = check(model, samples(9, K), layers=3, tolerance=0.05)
    assert len({layer.key for layer in result.layers}) == 3
    assert "Gemm" not in op_types(result.model)


@pytest.mark.parametrize("flag", [True, False])
def test_a_branch_in_a_branch_at_opset_9(flag):
    def branch(b, then, otherwise, out=None):
        graphs = [s.graph({}, {build(s): [None, K]}) for build, s in ((then, b.scope()), (otherwise, b.scope()))]
        return b.op("If", "flag", then_branch=graphs[0], else_branch=graphs[1], out=out)

    def layer(s):
        return s.linear("x", K, K)

    def plain(s):
        return s.op("Neg", "x")

    b = Builder()
    branch(b, lambda s: branch(s, layer, plain), lambda s: branch(s, plain, layer), out="y")
    check(b.model({"x": [None, K]} | FLAG, {"y": [None, K]}, 9), samples(5, K, flag=flag), layers=2)

"""Experts are quantized like any other layers."""

import json
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support.command import run_mixq
from support.graphs import Builder, error, info, op_types, reasons, run, samples, save_samples
from support.mixtures import EXPERTS, HIDDEN, INNER, gathered_model, moe_model, moe_op, with_runtime_ops

import mixq_onnx
from mixq_onnx.graph.experts import quantized_mixtures
from mixq_onnx.graph.load import load_model
from mixq_onnx.inspection import inspect_model
from mixq_onnx.passes.linear.experts import ROUTER
from mixq_onnx.quantization.calibration import runner

CALIB, UNSEEN = samples(2, 40, HIDDEN), samples(1, 30, HIDDEN, seed=2)
ONLY_EXPERTS = {"include": "expert"}  # The router then has the source's input, so no token changes experts.


def mixtures(result):
    return quantized_mixtures(load_model(result.model))


def unseen_error(source, result):
    onnx.checker.check_model(result.model, full_check=True)
    return error(run(source, UNSEEN), run(result.model, UNSEEN))


@pytest.mark.parametrize(("scheme", "limit"), [("w8a8", 0.02), ("w8a16", 0.015), ("w4a16", 0.15), ("w4a8", 0.15)])
def test_each_scheme_gives_one_node_that_stock_onnx_runtime_runs(scheme, limit):
    result = mixq_onnx.quantize(source := moe_model(), calib=CALIB, scheme=scheme, **ONLY_EXPERTS)
    assert [mixture.op.scheme for mixture in mixtures(result)] == [scheme]
    assert len(result.layers) == 2 * EXPERTS
    assert result.probes
    assert unseen_error(source, result) < limit


def test_the_router_stays_float():
    feeds = samples(50, HIDDEN)
    result = mixq_onnx.quantize(source := gathered_model(), calib=feeds)
    assert reasons(result) == {"router": ROUTER}
    assert error(run(source, feeds), run(result.model, feeds)) < 0.03


def test_each_expert_has_outlier_columns_of_its_own():
    source = moe_model(biased=False)
    (stack,) = (tensor for tensor in source.graph.initializer if tensor.name == "moe0.fc1")
    weight = numpy_helper.to_array(stack).copy()
    for expert in range(EXPERTS):
        weight[expert, 2 * (10 + expert) + 1] *= 200
    stack.CopyFrom(numpy_helper.from_array(weight, stack.name))
    (mixture,) = mixtures(mixq_onnx.quantize(source, calib=CALIB, outliers=1))
    assert numpy_helper.to_array(mixture.tensors["down_outlier_index"]).tolist() == [[10], [11], [12], [13]]


@pytest.mark.parametrize("effort", ["normal", "high"])
def test_an_expert_that_calibration_misses_borrows_and_still_works(effort):
    source = moe_model(router_bias=[0, 0, 0, -100])
    result = mixq_onnx.quantize(source, calib=CALIB, effort=effort, **ONLY_EXPERTS)
    assert any("to 1 of 4 experts, and none to 1 of them" in note for note in result.notes)
    quantized = onnx.ModelProto.FromString(result.model.SerializeToString())
    for model in (source, quantized):
        (bias,) = (tensor for tensor in model.graph.initializer if list(tensor.dims) == [EXPERTS])
        bias.CopyFrom(numpy_helper.from_array(np.array([0, 0, 0, 100], np.float32), bias.name))
    assert error(run(source, UNSEEN), run(quantized, UNSEEN)) < 0.025


def test_high_effort_rounds_experts_better():
    random = np.random.default_rng(0)
    mix = random.standard_normal((6, HIDDEN)) / 20
    *calib, unseen = ({"x": (random.standard_normal((1, 300, 6)) @ mix).astype(np.float32)} for _ in range(4))
    source, options = moe_model(), {"calib": calib, "scheme": "w4a16", "outliers": 0, **ONLY_EXPERTS}
    results = (mixq_onnx.quantize(source, effort=effort, **options).model for effort in ("normal", "high"))
    normal, high = (error(run(source, [unseen]), run(model, [unseen])) for model in results)
    assert high < 0.7 * normal


def test_a_budget_gives_each_mixture_one_scheme():
    source = moe_model(blocks=2)
    loose, tight = (mixq_onnx.quantize(source, calib=CALIB, min_cosine=x, include="moe1") for x in (0.9, 0.9999))
    assert [mixture.op.layer.grid.bits for result in (loose, tight) for mixture in mixtures(result)] == [4, 8]


def test_a_filter_leaves_a_whole_mixture_in_the_form_that_it_had():
    result = mixq_onnx.quantize(moe_model(blocks=2), calib=CALIB, exclude=r"moe0\.fc2")
    assert [mixture.key for mixture in mixtures(result)] == ["moe1"]
    assert op_types(result.model).count("MoE") == 1
    assert reasons(result)["moe0/expert_0/up"] == "matches --exclude"


def test_a_plan_is_replayed_and_may_give_experts_different_columns(tmp_path):
    source, plan = moe_model(), tmp_path / "plan.json"
    first = mixq_onnx.quantize(source, calib=CALIB, save_plan=plan, save_stats=tmp_path / "stats", **ONLY_EXPERTS)
    assert mixq_onnx.quantize(source, stats=tmp_path / "stats", plan=plan).model == first.model
    document = json.loads(plan.read_text())
    document["layers"]["moe0/expert_1/down"]["outliers"] = list(range(40))
    plan.write_text(json.dumps(document))
    edited = mixq_onnx.quantize(source, calib=CALIB, plan=plan)
    assert mixtures(edited)[0].outliers("down") == 40
    assert unseen_error(source, edited) < 0.02
    document["layers"]["moe0/expert_1/down"]["scheme"] = "w4a16"
    plan.write_text(json.dumps(document))
    with pytest.raises(mixq_onnx.MixQError, match="are in one mixture of experts, so they need the same scheme"):
        mixq_onnx.quantize(source, calib=CALIB, plan=plan)


def test_what_experts_cannot_have_is_noted():
    result = mixq_onnx.quantize(moe_model(), calib=CALIB, scheme="fp8", dynamic_outliers=True)
    assert mixtures(result)[0].op.scheme == "w8a8"
    assert sum(note.startswith("Experts") for note in result.notes) == 2
    declined = mixq_onnx.quantize(gathered_model(activation=lambda b, x: b.op("Tanh", x)), scheme="w8a16")
    assert any("at down stays float, since its activation" in note for note in declined.notes)


@pytest.mark.parametrize(("factor", "element_type"), [(1, onnx.TensorProto.FLOAT16), (300, onnx.TensorProto.FLOAT)])
def test_a_mixture_becomes_fp16_unless_a_value_inside_it_would_overflow(factor, element_type):
    source = moe_model(biased=False)
    for tensor in source.graph.initializer:
        scale = {"moe0.fc1": factor, "moe0.fc2": factor**-1.0}.get(tensor.name)
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * (scale or 1), tensor.name))
    result = mixq_onnx.quantize(source, calib=CALIB, dtype="fp16", **ONLY_EXPERTS)
    assert mixtures(result)[0].element_type == element_type
    assert unseen_error(source, result) < 0.05


def test_a_mixture_becomes_bf16():
    result = mixq_onnx.quantize(moe_model(), calib=CALIB, dtype="bf16")
    assert mixtures(result)[0].element_type == onnx.TensorProto.BFLOAT16
    assert min(output.cosine for output in result.outputs.values()) > 0.99


def test_a_mixture_in_a_branch_that_no_sample_takes_gets_weight_only_quantization():
    top, shape = Builder(), ["batch", "tokens", HIDDEN]
    branches = {name: top.scope() for name in ("then_branch", "else_branch")}
    top.op("If", "go", out="y", **{name: b.graph({}, {moe_op(b, "x", name): shape}) for name, b in branches.items()})
    source = with_runtime_ops(top.model({"x": shape, "go": info("go", [1], bool)}, {"y": shape}))
    result = mixq_onnx.quantize(source, calib=samples(2, 40, HIDDEN, go=[True]))
    assert {x.key: x.op.scheme for x in mixtures(result)} == {"then_branch": "w8a8", "else_branch": "w8a16"}
    feeds = [*samples(1, 9, HIDDEN, go=[True]), *samples(1, 9, HIDDEN, go=[False])]
    assert error(run(source, feeds), run(result.model, feeds)) < 0.03


def test_an_fp16_source_keeps_its_type():
    result = mixq_onnx.quantize(moe_model(dtype=np.float16), calib=samples(2, 40, HIDDEN, dtype=np.float16))
    assert mixtures(result)[0].element_type == onnx.TensorProto.FLOAT16
    assert min(output.cosine for output in result.outputs.values()) > 0.99


def test_no_stack_is_ever_whole_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "STAGE_BYTES", 1 << 18)
    onnx.save(moe_model(experts=128), tmp_path / "in.onnx")
    mixq_onnx.quantize(moe_model(), scheme="w8a16")  # What it imports doesn't count.
    tracemalloc.start()
    mixq_onnx.quantize(tmp_path / "in.onnx", tmp_path / "out.onnx", scheme="w8a16", dtype="bf16")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 128 * 2 * INNER * HIDDEN * 4


def test_inspect_lists_each_expert_before_and_after():
    source = moe_model()
    for model, state in ((source, "to be quantized"), (mixq_onnx.quantize(source, scheme="w4a16").model, "w4a16")):
        report = inspect_model(model)
        rows = {row.key: (row.state, row.n, row.k) for row in report.rows}
        assert rows["moe0/expert_3/down"] == (state, HIDDEN, INNER)
        assert not [group for group in report.outside() if "FloatExperts" in group.ops]


def test_compare_counts_the_tokens_that_change_experts_and_measures_each_expert(tmp_path, capsys):
    source = moe_model()
    still, moved = (mixq_onnx.quantize(source, scheme="w4a16", **options).model for options in (ONLY_EXPERTS, {}))
    (rerouting,) = mixq_onnx.compare(source, still, UNSEEN).rerouting
    assert (rerouting.mixture, rerouting.tokens, rerouting.changed) == ("moe0", 90, 0)
    report = mixq_onnx.compare(source, moved, UNSEEN, layers=True)
    assert 0 < report.rerouting[0].changed < 30
    experts = [layer for layer in report.layers if "expert" in layer.name]
    assert len(experts) == 2 * EXPERTS
    assert all(0.02 < layer.own_error < layer.accumulated_error < 0.4 for layer in experts)
    assert "Tokens that changed experts" in report.to_html()
    onnx.save(source, tmp_path / "a.onnx"), onnx.save(moved, tmp_path / "b.onnx")
    data = save_samples(tmp_path / "data", UNSEEN)
    shown = run_mixq(capsys, "compare", tmp_path / "a.onnx", tmp_path / "b.onnx", "--data", data).out
    assert f"Tokens that changed experts: {report.rerouting[0].changed} of 90" in shown


def test_the_native_export_refuses_experts(tmp_path):
    with pytest.raises(mixq_onnx.MixQError, match="is a mixture of experts"):
        mixq_onnx.export_native(mixq_onnx.quantize(moe_model(), scheme="w8a16").model, tmp_path / "native.onnx")

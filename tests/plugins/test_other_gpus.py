"""A GPU that a build didn't name, or that NVRTC doesn't know, runs on PTX."""

import numpy as np
import pytest
from onnx import TensorProto
from support.attention_cases import attention_case, model_of
from support.gpu import assert_matches, needs_gpu, skip_unless
from support.layers import node_model
from support.native import fake_driver, hollow_bundle

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.ops import Linear
from mixq_onnx.ops.attention import Attention
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.prologues import LAYER_NORM
from mixq_onnx.plugins.launch import core, program, targets
from mixq_onnx.plugins.launch.attention_node import AttentionNode
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec
from mixq_onnx.plugins.launch.cache_spec import CachedSpec
from mixq_onnx.plugins.launch.cached_attention import CachedAttentionNode
from mixq_onnx.plugins.launch.cases import random_case
from mixq_onnx.plugins.launch.compiler import PTX, PTX_WITH_FP8
from mixq_onnx.plugins.launch.driver import Gpu
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.linear_node import LinearNode

FP16 = TensorProto.FLOAT16
INT8, FP8 = (LinearNode(LayerSpec(f"MixQLinear{scheme}", FP16, 512, 1024, 32)) for scheme in ("W8A8", "FP8"))


@pytest.fixture
def load(monkeypatch):
    """Return a function that builds a node for some GPUs, and loads it on a stand-in for another."""
    driver, native = fake_driver(), core.native
    monkeypatch.setattr(core, "native", lambda: native(driver.flag))
    monkeypatch.setattr(targets, "compile_all", lambda *_: {})

    def load(node, named, gpu):
        driver.variable("capability").value = gpu
        table = core.Table(hollow_bundle(targets.Targets(named, tune=False).choices([node])))
        table.load()
        return table

    return load


@pytest.mark.parametrize(
    ("node", "named", "gpu", "chosen"),
    [
        *((INT8, (80,), gpu, PTX) for gpu in (87, 89, 90, 103, 107, 110, 121, 130)),
        *((INT8, (80, 90, 100, 120), gpu, code) for gpu, code in ((86, 80), (90, 90), (120, 120), (103, PTX))),
        (INT8, (90,), 80, PTX),
        (INT8, (107,), 107, PTX_WITH_FP8),
        (INT8, (107,), 86, PTX),
        (INT8, (107, 121), 121, 121),
        *((FP8, (90,), gpu, PTX_WITH_FP8) for gpu in (89, 107, 121)),
        (FP8, (90,), 90, 90),
    ],
    ids=lambda value: value.op.name if isinstance(value, LinearNode) else str(value),
)
def test_a_gpu_gets_its_machine_code_or_else_ptx(load, node, named, gpu, chosen):
    load(node, named, gpu)
    assert fake_driver().architecture() == chosen


@pytest.mark.parametrize(
    ("node", "gpu", "fault"),
    [(FP8, 86, "need sm_89 or later, but this GPU is sm_86, .* w8a8"), (INT8, 75, "need sm_80 or later.* is sm_75$")],
    ids=["fp8", "turing"],
)
def test_a_gpu_that_is_too_old_for_the_ptx_is_refused(load, node, gpu, fault):
    with pytest.raises(MixQError, match=fault):
        load(node, (90,), gpu)


@pytest.mark.parametrize(("named", "overlaps"), [(90, True), (80, False)])
def test_on_hopper_only_its_own_kernels_overlap(load, named, overlaps):
    """PTX has no instruction that waits for the launch before it."""
    table, count = load(INT8, (named,), 90), fake_driver().variable("overlaps")
    count.value, addresses = 0, [256] * (len(INT8.op.inputs) + 1)
    for rows in (2, 2000):
        core.check(table.call([*INT8.input_shapes(rows).values()], addresses, 256, 0)())
    assert len(fake_driver().launches()) >= 2
    assert (count.value > 0) == overlaps


@pytest.mark.parametrize(
    ("node", "gpu", "portable", "chosen"),
    [(INT8, 90, False, 90), (INT8, 90, True, PTX), (FP8, 90, True, PTX_WITH_FP8), (INT8, 89, True, 89)],
    ids=["hopper", "portable", "fp8", "ada"],
)
def test_a_program_may_run_the_portable_kernels_on_hopper(load, monkeypatch, node, gpu, portable, chosen):
    driver = fake_driver()
    driver.variable("capability").value, driver.variable("overlaps").value = gpu, 0
    monkeypatch.setattr(program, "current_gpu", lambda: Gpu("a stand-in", gpu, 132))
    monkeypatch.setattr(program, "bundle", lambda choices, compiled: hollow_bundle(choices))
    made = program.Program.for_rows(node, 2000, portable=portable)
    made.run({"x": (2000, 1024)}, [256] * (len(node.op.inputs) + 1), 256, 0)
    assert driver.architecture() == chosen
    assert (driver.variable("overlaps").value > 0) == (chosen == 90)


@pytest.mark.parametrize(
    "node",
    [
        LinearNode(LayerSpec("MixQLinearW4A16Rotated_SwiGlu", FP16, 4096, 14336, 128)),
        LinearNode(LayerSpec("MixQLinearW8A8_RmsNorm", TensorProto.FLOAT, 28672, 4096, 128)),
        AttentionNode(AttentionSpec("MixQAttentionBias", FP16, 32, 8, 128, 0.1, 1)),
        CachedAttentionNode(CachedSpec("MixQAttentionCachedRotary", FP16, 32, 8, 128, 0.1, 128, 0)),
    ],
    ids=lambda node: node.op.name,
)
def test_ptx_is_launched_with_only_what_every_gpu_has(node):
    for tactic in node.default_tactics(PTX, 128, node.row_bounds[-1]).values():
        for launch in node.launches(tactic):
            assert launch.shared_bytes <= 99 * 1024
            assert launch.cluster == 1


def test_a_summary_names_a_gpu_that_nvrtc_does_not_know():
    assert targets.Targets((86, 107, 120)).architectures(needs_fp8=False) == [80, 107, 120]


@needs_gpu
@pytest.mark.parametrize(
    "op",
    [Linear("w8a8"), Linear("fp8"), Linear("w4a8", dynamic=True), Linear("w4a16", Fusion(LAYER_NORM, True, "sum"))],
    ids=lambda op: op.name,
)
def test_a_folder_for_the_oldest_gpu_alone_runs_on_this_one(op, tmp_path):
    case = random_case(op, 200, 320, 16)
    node = LinearNode.packed(op, case.packed)
    skip_unless(oldest := 89 if node.needs_fp8 else 80)
    mixq_onnx.build(node_model(op, case.packed), tmp_path, runtime="onnxruntime", architectures=[oldest], tune=False)
    session = mixq_onnx.session(tmp_path)
    for rows in (1, 9, 270, 3000):
        feed = case.feed(1, rows)
        outputs = dict(zip(op.outputs, session.run(None, feed), strict=True))
        assert_matches(case, feed, outputs, weight_only=rows <= node.spec.weight_only_rows)


@needs_gpu
def test_attention_from_a_folder_for_the_oldest_gpu_runs_on_this_one(tmp_path):
    node, feed = attention_case(Attention("packed", "lengths"), 3, 150, 150)
    mixq_onnx.build(model_of(node, feed), tmp_path, runtime="onnxruntime", architectures=[80], tune=False)
    (actual,) = mixq_onnx.session(tmp_path).run(None, feed)
    np.testing.assert_allclose(actual, node.op.reference(feed, vars(node.spec)), atol=1e-2)

"""Every kernel compiles for every architecture, with no GPU."""

import re
import subprocess
import sys
from dataclasses import replace
from importlib.resources import files

import pytest
from onnx import TensorProto

from mixq_onnx import MixQError
from mixq_onnx.plugins.launch import compiler, disk_cache
from mixq_onnx.plugins.launch.arguments import Argument, Kind
from mixq_onnx.plugins.launch.attention_node import AttentionNode
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec, JoinSpec
from mixq_onnx.plugins.launch.cache_spec import CachedSpec
from mixq_onnx.plugins.launch.cached_attention import CachedAttentionNode
from mixq_onnx.plugins.launch.distance_scores import DistanceScoresNode, DistanceScoresSpec
from mixq_onnx.plugins.launch.ends import EndSpec, LookupNode, NormNode, PoolNode, PositionsNode, RopeTableNode
from mixq_onnx.plugins.launch.experts_node import ExpertsNode
from mixq_onnx.plugins.launch.experts_spec import ExpertsSpec
from mixq_onnx.plugins.launch.join import JoinNode
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.packing import MoveRowsNode, TokenOrderNode
from mixq_onnx.plugins.launch.route import RouteNode, RouteSpec
from mixq_onnx.plugins.launch.spec import Spec
from mixq_onnx.plugins.launch.steps import StepNode, StepSpec

FP16, BF16, FP32 = TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT
NODES = [
    LinearNode(LayerSpec("MixQLinearW8A8Dynamic", FP16, 512, 1024, 32, spare_slots=16)),
    LinearNode(LayerSpec("MixQLinearW4A16_AddLayerNorm", FP32, 77, 333, 5)),
    LinearNode(LayerSpec("MixQLinearW4A8Rotated_NormedAddRmsNormEmitsSum", BF16, 256, 1056, 16)),
    LinearNode(LayerSpec("MixQLinearW8A8_AdaLayerNorm", FP16, 256, 512, 0, modulation_width=1024, shift_start=512)),
    LinearNode(LayerSpec("MixQLinearW8A16_LeadGeluGatedResidual", FP16, 256, 512, 0, lead_width=64, gate_width=256)),
    LinearNode(LayerSpec("MixQLinearFP8_SwiGluResidual", BF16, 256, 512, 0)),
    AttentionNode(AttentionSpec("MixQAttentionBiasInt8", FP16, 4, 2, 32, 0.2, 1)),
    AttentionNode(AttentionSpec("MixQAttentionVarlen", FP32, 2, 2, 20, 0.2, 0)),
    AttentionNode(AttentionSpec("MixQAttentionPackedNormedRope", FP16, 2, 1, 48, 0.2, 0, 1e-6, 32)),
    AttentionNode(AttentionSpec("MixQAttentionPackedBiasWindowed", BF16, 2, 1, 32, 0.2, 0, left=9, outside=-1e4)),
    AttentionNode(AttentionSpec("MixQAttentionCappedSinks", FP16, 2, 1, 32, 0.2, 1, softcap=30.0)),
    JoinNode(JoinSpec("MixQJoinStreamsNormedRope", FP16, 2, 1, 32, 1e-6, 32, 1)),
    DistanceScoresNode(DistanceScoresSpec("MixQDistanceScores", BF16, 2, 32, 8, -1e4)),
    ExpertsNode(ExpertsSpec("MixQExpertsW8A8Rotated_ClampedSwiGlu", FP16, 16, 128, 64, 16, 0, 2, limit=7.0)),
    ExpertsNode(ExpertsSpec("MixQExpertsW4A16_ReluSquared", BF16, 16, 128, 64, 0, 3, 2)),
    RouteNode(RouteSpec("MixQRouteSoftmax", FP16, 60, 4)),
    LookupNode(EndSpec("MixQLookupInt8", FP16)),
    PositionsNode(EndSpec("MixQPositions", FP16)),
    RopeTableNode(EndSpec("MixQRopeTableSin", BF16)),
    NormNode(EndSpec("MixQNormRms", FP32)),
    PoolNode(EndSpec("MixQPoolMean", FP16)),
    TokenOrderNode(Spec("MixQTokenOrderTrimmed", FP16)),
    MoveRowsNode(Spec("MixQTokensPack", FP32)),
    CachedAttentionNode(CachedSpec("MixQAttentionCachedRotary", BF16, 4, 2, 32, 0.2, 16, 1)),
    StepNode(StepSpec("MixQLastToken", FP32)),
]


def sources(architecture):
    nodes = [node for node in NODES if architecture >= 89 or not node.needs_fp8]
    rows = {node: (1 if isinstance(node, CachedAttentionNode) else 2, 512) for node in nodes}
    tactics = {node: [node.candidates(count, architecture, 100)[0] for count in rows[node]] for node in nodes}
    return {source for node in nodes for source in node.sources(tactics[node])}


@pytest.mark.parametrize("architecture", [80, 87, 89, 90, 121])
def test_kernels_compile(architecture):
    cubins = compiler.compile_all(sources(architecture), architecture)
    assert [cubin[:4] for cubin in cubins.values()] == [b"\x7fELF"] * len(sources(architecture))


def test_those_are_all_the_kernels():
    shipped = {file.name for file in files("mixq_onnx.plugins.kernels").iterdir() if file.name.endswith(".cu")}
    assert {source.file for source in sources(90)} | {source.file for source in sources(80)} == shipped


@pytest.mark.parametrize(
    "node",
    [
        LinearNode(LayerSpec("MixQLinearW8A8", FP16, 4096, 4096, 128)),
        LinearNode(LayerSpec("MixQLinearW4A16", FP16, 4096, 4096, 128)),
        LinearNode(LayerSpec("MixQLinearW8A16Rotated_SwiGluResidual", FP16, 4096, 11008, 128)),
        AttentionNode(AttentionSpec("MixQAttentionPackedBias", FP16, 12, 12, 64, 0.1, 0)),
        AttentionNode(AttentionSpec("MixQAttention", FP16, 32, 32, 128, 0.1, 1)),
    ],
    ids=["linear", "mixed", "gated", "bias", "attention"],
)
def test_hoppers_products_stay_in_registers_and_asynchronous(node):
    launch = node.launches(node.candidates(2048, 90, 132)[0])[-1]
    _, log = compiler.compile_with_log(launch.source, 90)
    assert re.findall(r"(\d+) bytes spill", log) == ["0", "0"]
    assert "Performance Loss" not in log


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("n", [1, 4096, 150_000])
@pytest.mark.parametrize(("k", "outliers"), [(1, 0), (4096, 128), (4096, 4000), (70_000, 500)])
@pytest.mark.parametrize(("op_type", "dtype"), [("MixQLinearW4A8", FP32), ("MixQLinearW8A16_RmsNorm", FP16)])
def test_every_candidate_fits_in_shared_memory(op_type, dtype, architecture, n, k, outliers):
    node = LinearNode(LayerSpec(op_type, dtype, n, k, outliers, group_size=32))
    for rows in node.row_bounds:
        tactics = node.candidates(rows, architecture, 100)
        launches = [launch for tactic in tactics for launch in node.launches(tactic)]
        assert 0 < max(launch.shared_bytes for launch in launches) <= 1024 * (227 if architecture == 90 else 99)


def test_decode_takes_one_launch_and_prefill_two():
    node = LinearNode(LayerSpec("MixQLinearW8A8", FP16, 77, 333, 5))
    for architecture in (80, 90):
        at = dict.fromkeys([*node.op.tensors, *node.workspace_parts(1), "settled"], 0)
        calls = [node.candidates(m, architecture, 100)[0].launches(node.spec, m, at, 100) for m in (2, 256, 512, 16384)]
        counts = [sum(0 not in launch.grid for launch in launches) for launches in calls]
        assert counts == [1, 1, 2, 2]
        fused = LinearNode(LayerSpec("MixQLinearW8A8Rotated_SwiGlu", FP16, 4096, 11008, 64))
        assert len(fused.launches(fused.candidates(2, architecture, 132)[0])) == 1


@pytest.mark.parametrize(
    ("op_type", "n", "m", "late"),
    [
        ("MixQLinearW4A16", 4096, 2048, True),
        ("MixQLinearW8A16Rotated_SwiGlu", 4096, 16384, True),
        ("MixQLinearW4A16", 4096, 1024, False),
        ("MixQLinearW4A16", 1024, 8192, False),
        ("MixQLinearW4A16_RmsNorm", 4096, 2048, False),
        ("MixQLinearW4A8", 4096, 2048, False),
    ],
)
def test_only_a_wide_product_whose_tokens_need_no_peak_or_norm_prepares_them(op_type, n, m, late):
    node = LinearNode(LayerSpec(op_type, FP16, n, 4096, 128))
    assert node.candidates(m, 90, 132)[0].late_tokens == late


@pytest.mark.parametrize(("architecture", "oldest"), [(compiler.PTX, 80), (compiler.PTX_WITH_FP8, 89)])
def test_ptx_is_for_the_oldest_gpu_that_it_serves(architecture, oldest):
    assert compiler.capabilities_of(architecture)[0] == oldest
    for ptx in compiler.compile_all(sources(oldest), architecture).values():
        assert f".target sm_{oldest}".encode() in ptx


def test_a_gpu_gets_ptx_only_if_nvrtc_does_not_know_it():
    known = {capability for capability in compiler._nvrtc().nvrtcGetSupportedArchs()[1] if capability >= 80}
    assert {each for each in range(80, 140) if compiler.architecture_for(each) in compiler.MACHINE_CODE} == known
    assert compiler.architecture_for(107) == compiler.architecture_for(130) == compiler.PTX_WITH_FP8


@pytest.mark.parametrize(("capability", "architecture"), [(80, 80), (86, 80), (87, 87), (110, 110), (121, 121)])
def test_each_gpu_gets_code_that_it_can_load(capability, architecture):
    assert compiler.architecture_for(capability) == architecture
    served = [
        a
        for a in (80, 87, 89, 110, 120, 121)
        if compiler.capabilities_of(a)[0] <= capability <= compiler.capabilities_of(a)[1]
    ]
    assert served == [architecture]


@pytest.mark.parametrize("change", [{"name": "missing"}, {"kind": Kind.LONG}], ids=["name", "type"])
def test_an_argument_that_differs_from_its_struct_does_not_compile(change):
    (launch,) = NODES[0].launches(NODES[0].candidates(8, 80, 100)[0])
    fields = [field for _, field in launch.argument.placed]
    at = next(index for index, field in enumerate(fields) if field.kind == Kind.POINTER)
    fields[at] = replace(fields[at], **change)
    with pytest.raises(MixQError, match="can't compile"):
        compiler.compile_with_log(replace(launch, argument=Argument(launch.argument.struct, fields)).source, 80)


def test_an_old_gpu_is_refused():
    with pytest.raises(MixQError, match=r"need sm_80 .* not sm_75"):
        compiler.check_support(75, needs_fp8=False)


@pytest.mark.parametrize("damage", [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"?"])
def test_a_damaged_cache_entry_is_made_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("MIXQ_CACHE_DIR", str(tmp_path))
    assert disk_cache.cached("a/b", lambda: b"first") == disk_cache.cached("a/b", lambda: b"second") == b"first"
    (tmp_path / "a/b").write_bytes(damage((tmp_path / "a/b").read_bytes()))
    assert disk_cache.cached("a/b", lambda: b"third") == disk_cache.cached("a/b", lambda: b"fourth") == b"third"


def test_a_cache_that_cannot_be_written_is_only_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MIXQ_CACHE_DIR", str(tmp_path / "file"))
    assert disk_cache.cached("a/b", lambda: b"made") == b"made"
    assert "MIXQ_CACHE_DIR" in caplog.text


def test_kernels_compile_after_onnx_runtime_has_loaded_nvrtc():
    program = """
import onnxruntime
from onnx import TensorProto
from mixq_onnx.plugins.launch.attention_node import AttentionNode
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec
from mixq_onnx.plugins.launch.compiler import compile_with_log

onnxruntime.preload_dlls()
node = AttentionNode(AttentionSpec("MixQAttentionPacked", TensorProto.FLOAT16, 1, 1, 16, 1.0, 0))
assert compile_with_log(node.sources(node.default_tactics(80, 100, 1).values())[0], 80)[0]
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("op_type", ["MixQLinearW4A16", "MixQLinearW4A8", "MixQLinearW8A16"])
def test_weights_are_converted_in_registers_and_get_no_copy(op_type):
    node = LinearNode(LayerSpec(op_type, FP16, 28672, 8192, 128))
    assert node.workspace_bytes(256) - node.workspace_parts(256)["parts"] < 256 * 8192 * 3

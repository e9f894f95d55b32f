"""Every kernel compiles for every architecture, with no GPU."""

import re
from importlib.resources import files

import pytest
from onnx import TensorProto

from mixq_onnx import MixQError
from mixq_onnx.plugins.launch import compiler, disk_cache
from mixq_onnx.plugins.launch.attention_node import AttentionNode
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.linear_node import LinearNode

FP16, BF16, FP32 = TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT
NODES = [
    LinearNode(LayerSpec("MixQLinearW8A8Dynamic", FP16, 512, 1024, 32, spare_slots=16)),
    LinearNode(LayerSpec("MixQLinearW4A16_AddLayerNorm", FP32, 77, 333, 5)),
    LinearNode(LayerSpec("MixQLinearFP8_SwiGluResidual", BF16, 256, 512, 0)),
    AttentionNode(AttentionSpec("MixQAttentionBiasInt8", FP16, 4, 2, 32, 0.2, 1)),
    AttentionNode(AttentionSpec("MixQAttentionVarlen", FP32, 2, 2, 20, 0.2, 0)),
]


def sources(architecture):
    nodes = [node for node in NODES if architecture >= 89 or not node.needs_fp8]
    tables = [(node, {rows: node.candidates(rows, architecture, 100)[0] for rows in (8, 128)}) for node in nodes]
    return {launch.source for node, tactics in tables for launch in node.every_launch(tactics)}


@pytest.mark.parametrize("architecture", [80, 86, 89, 90, 120])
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
        AttentionNode(AttentionSpec("MixQAttention", FP16, 32, 32, 128, 0.1, 1)),
    ],
    ids=["linear", "attention"],
)
def test_hoppers_products_stay_in_registers_and_asynchronous(node):
    *_, launch = node.every_launch({2048: node.candidates(2048, 90, 132)[0]})
    _, log = compiler.compile_with_log(launch.source, 90)
    assert re.findall(r"(\d+) bytes spill", log) == ["0", "0"]
    assert "Performance Loss" not in log


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("n", [1, 4096, 150_000])
@pytest.mark.parametrize(("k", "outliers"), [(1, 0), (4096, 128), (4096, 4000), (70_000, 500)])
def test_every_candidate_fits_in_shared_memory(architecture, n, k, outliers):
    node = LinearNode(LayerSpec("MixQLinearW4A8", FP32, n, k, outliers, group_size=32))
    for rows in node.row_bounds:
        tactics = node.candidates(rows, architecture, 100)
        launches = [launch for tactic in tactics for launch in node.every_launch({rows: tactic})]
        assert 0 < max(launch.shared_bytes for launch in launches) <= 1024 * (227 if architecture == 90 else 99)


def test_decode_takes_one_launch_and_prefill_two():
    node = LinearNode(LayerSpec("MixQLinearW8A8", FP16, 77, 333, 5))
    for architecture in (80, 90):
        counts = [len(node.every_launch({m: node.candidates(m, architecture, 100)[0]})) for m in (2, 16, 32, 16384)]
        assert counts == [1, 1, 2, 2]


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

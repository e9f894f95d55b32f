"""The native core makes the launches that Python describes. A stand-in for the driver records them."""

import shutil
import struct
import subprocess

import numpy as np
import pytest
from onnx import TensorProto
from support.native import HERE, compiled, default_choices, fake_driver, hollow_bundle

from mixq_onnx import MixQError
from mixq_onnx.plugins.launch import core
from mixq_onnx.plugins.launch.arguments import Kind, TensorMap
from mixq_onnx.plugins.launch.attention_node import AttentionNode
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec, Size
from mixq_onnx.plugins.launch.compiler import PTX
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.toolchain import CORE, PLUGINS

FP16, FP32 = TensorProto.FLOAT16, TensorProto.FLOAT
PLAIN = LinearNode(LayerSpec("MixQLinearW8A8", FP16, 512, 1024, 32))
NODES = [
    PLAIN,
    LinearNode(LayerSpec("MixQLinearW8A8Dynamic", FP16, 512, 1024, 0, spare_slots=16)),
    LinearNode(LayerSpec("MixQLinearW4A16_AddLayerNormEmitsSum", FP32, 77, 333, 5)),
    AttentionNode(AttentionSpec("MixQAttentionBiasInt8", FP16, 4, 2, 32, 0.2, 1)),
    AttentionNode(AttentionSpec("MixQAttentionPackedBias", FP16, 4, 4, 64, 0.2, 0)),
    AttentionNode(AttentionSpec("MixQAttentionVarlen", FP16, 2, 2, 64, 0.2, 0)),
    AttentionNode(AttentionSpec("MixQAttention", FP16, 4, 2, 80, 0.2, 1)),
]
WORKSPACE = 2**40 + 8


@pytest.fixture
def driver(monkeypatch):
    driver, load = fake_driver(), core.native
    monkeypatch.setattr(core, "native", lambda: load(driver.flag))
    driver.variable("capability").value, driver.variable("argument_bytes").value = 90, 0
    driver.launches()
    return driver


def random_size(node, random):
    batch, queries, keys = (int(2 ** random.uniform(0, top)) for top in (5, 11, 12))
    if isinstance(node, LinearNode):
        return int(2 ** random.uniform(0, 16))
    bias = tuple(int(random.choice([1, whole])) for whole in (batch, node.spec.heads, queries))
    keys = keys if node.op.layout == "separate" else queries
    return Size(batch, queries, keys, (*bias, keys)) if "bias" in node.op.inputs else Size(batch, queries, keys)


def addresses_of(node):
    return {name: 2**32 * (1 + number) for number, name in enumerate((*node.op.inputs, *node.op.outputs))}


def loaded(node, architecture=90):
    table = core.Table(hollow_bundle(default_choices([node], architecture)))
    table.load()
    return table


def run(table, node, size, addresses=None, settled=False):
    addresses = [*(addresses_of(node) | (addresses or {})).values()]
    core.check(table.call([*node.input_shapes(size).values()], addresses, WORKSPACE, 0, settled)())


def packed(argument):
    """Lay out an argument whose values are all numbers, with tensor maps as the stand-in encodes them."""
    content = bytearray(argument.size)
    for offset, field in argument.placed:
        if isinstance(value := field.value, TensorMap) and (matrix := value.matrix).row_bytes:
            sizes, strides = zip((matrix.row_bytes, 1), (matrix.rows, matrix.pitch), *value.outer, strict=True)
            axes = zip(sizes, (value.box_bytes, value.box_rows, value.box_layers, 1), strict=False)
            words = [matrix.address, *(number for axis in axes for number in axis), *strides[1:]]
            struct.pack_into(f"{len(words)}q", content, offset, *words)
        elif field.kind != Kind.MAP:
            struct.pack_into({Kind.FLOAT: "f", Kind.INT: "i"}.get(field.kind, "q"), content, offset, value)
    return bytes(content)


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("node", NODES, ids=lambda node: node.op.name)
def test_a_table_gives_the_launches_that_plain_numbers_give(node, architecture, driver):
    driver.variable("capability").value, driver.variable("argument_bytes").value = architecture, 1024
    table, random = loaded(node, architecture), np.random.default_rng(0)
    tactics = default_choices([node], architecture)[node][architecture]
    for size in (random_size(node, random) for _ in range(40)):
        tactic, at = tactics[node.bounds(node.rows(size))[-1]], addresses_of(node) | node.laid_out(size, WORKSPACE)
        at["settled"] = int(random.integers(2))
        expected = [launch for launch in tactic.launches(node.spec, size, at, 132) if 0 not in launch.grid]
        run(table, node, size, settled=at["settled"])
        actual = driver.launches()
        assert [made[:3] for made in actual] == [(launch.entry, launch.grid, launch.threads) for launch in expected]
        assert all(made[3].startswith(packed(launch.argument)) for made, launch in zip(actual, expected, strict=True))
        assert table.workspace_bytes([*node.input_shapes(size).values()]) == node.workspace_bytes(size)


def test_no_tokens_make_no_launch(driver):
    run(loaded(PLAIN), PLAIN, 0)
    assert driver.launches() == []


def test_only_a_tensor_with_contents_has_to_be_aligned(driver):
    node = NODES[1]
    run(loaded(node), node, 4, {"outlier_index": 3, "outlier_weight": 5})
    assert len(driver.launches()) == 1
    with pytest.raises(MixQError, match=r"the x of a .* multiple of 16 bytes"):
        run(loaded(node), node, 4, {"x": 2**32 + 2})


@pytest.mark.parametrize(("built", "gpu"), [(80, 87), (80, 89), (90, 100)])
def test_machine_code_for_another_gpu_is_refused_with_the_cure(built, gpu, driver):
    driver.variable("capability").value = gpu
    with pytest.raises(MixQError, match=f"this GPU is sm_{gpu}: run `mixq build` again with --arch {gpu}"):
        loaded(PLAIN, built)


@pytest.mark.parametrize(("built", "gpu"), [(80, 86), (PTX, 130)])
def test_freeing_a_table_unloads_its_kernels(built, gpu, driver):
    driver.variable("capability").value = gpu
    before = driver.variable("modules").value, driver.variable("contexts").value
    table = loaded(PLAIN, built)
    assert driver.variable("modules").value > before[0]
    del table
    assert (driver.variable("modules").value, driver.variable("contexts").value) == before


def test_a_cuda_12_driver_is_refused(driver, tmp_path, monkeypatch):
    fresh = shutil.copy(core.native()._name, tmp_path)  # A core asks for the version only once.
    monkeypatch.undo()
    monkeypatch.setattr(core, "shared_library", lambda *_, **__: fresh)
    monkeypatch.setattr(core, "native", core.native.__wrapped__)
    monkeypatch.setattr(driver.variable("version"), "value", 12080)
    with pytest.raises(MixQError, match=r"is for CUDA 12\.8, .* install driver 580"):
        loaded(PLAIN)


def test_the_sanitizers_find_nothing_in_good_calls_bad_calls_or_damaged_tables(driver, tmp_path):
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Wall", "-Werror", driver.flag]
    program = tmp_path / "check"
    program.write_bytes(compiled(*flags, *CORE, PLUGINS / "runtime/interface.cc", HERE / "core_check.cc", "-ldl"))
    program.chmod(0o700)
    for node in (NODES[2], NODES[3]):
        random, rest = np.random.default_rng(0), (WORKSPACE, 0, True, *addresses_of(node).values())
        good = [[*node.input_shapes(random_size(node, random)).values()] for _ in range(4)]
        first, *others = good[0]
        bad = [[shape, *others] for shape in ((), (1,) * 9, (2**62, *first), (2**62, *first[1:]), (*first[:-1], 1))]
        tactics = {rows: node.candidates(rows, 90, 132)[0] for rows in (16, 1024)}
        (tmp_path / "bundle").write_bytes(hollow_bundle({node: {90: tactics}}))
        (tmp_path / "calls").write_bytes(b"".join(core._packed(shapes, rest) for shapes in (*good, *bad)))
        done = subprocess.run([program, "bundle", "calls"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        succeeded, cut_short, _ = map(int, done.stdout.split())
        assert (succeeded, cut_short) == (len(good), 0)

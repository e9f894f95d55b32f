"""The linear kernels of GPUs other than Hopper, at the edges of their buffers and of how they share out the work."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support.gpu import assert_matches, check_counted, needs_gpu, resident, skip_unless

from mixq_onnx.ops import SCHEMES, Linear
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.prologues import ADA_LAYER_NORM, GATED, GELU_TANH, LAYER_NORM, SILU
from mixq_onnx.plugins.launch import workspace
from mixq_onnx.plugins.launch.cases import random_case
from mixq_onnx.plugins.launch.decode import Decode
from mixq_onnx.plugins.launch.driver import Stream, current_gpu
from mixq_onnx.plugins.launch.portable import Portable
from mixq_onnx.plugins.launch.program import Program

pytestmark = needs_gpu

WIDE, SLICED = Portable(128, 128, 64, 64, split=2), Portable(64, 128, 64, 32, along=2, split=4, line=128)
TACTICS = [
    WIDE,
    SLICED,
    Portable(128, 256, 64, 64, line=128),
    Portable(64, 256, 64, 64, along=2, split=3, line=128),
    Portable(64, 64, 32, 32, resident=2),
    Portable(32, 32, 32, 32, along=4, split=16, line=256),
    Portable(16, 128, 16, 32, along=2, split=8, line=128),
    Portable(96, 128, 48, 32, split=2),
    Portable(128, 256, 128, 32, split=2),
    Portable(128, 96, 32, 96, resident=2),
]


@pytest.fixture(autouse=True)
def _split_even_a_short_k(monkeypatch):
    monkeypatch.setattr(workspace, "_LEAST_SPLIT_COLUMNS", 0)


def check(case, rows, tactic, unseen=0):
    skip_unless(89 if case.op.grid.name == "e4m3" else 80)
    layer, feed = resident(case), case.feed(*rows, unseen=unseen)
    assert_matches(case, feed, layer.run(feed, tactic), weight_only=isinstance(tactic, Decode))


def fitting(case):
    return [tactic for tactic in TACTICS if tactic.fits(resident(case).node.spec)]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("shape", [(256, 512, 128), (77, 333, 5), (1, 1, 0), (200, 1184, 296)], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_on_edge_shapes(scheme, shape, dtype):
    case = random_case(Linear(scheme), *shape, dtype, group_size=64)
    for tactic in (WIDE, SLICED):
        check(case, (259,), tactic)


@pytest.mark.parametrize(("k", "outliers"), [(32, 0), (128, 8), (384, 72), (2080, 24)])
@pytest.mark.parametrize(("scheme", "group"), [("w8a8", 128), ("w4a16", 128), ("w4a8", 32), ("w8a16", 128)])
def test_fewer_and_more_stages_than_buffers(scheme, group, k, outliers):
    case = random_case(Linear(scheme), 520, k, outliers, group_size=group)
    for tactic in fitting(case):
        check(case, (270,), tactic)


@pytest.mark.parametrize("waves", [0.3, 0.9, 1, 1.4, 3.2, 31, 31.5, 33.3])
@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_tiles_that_leave_some_sms_idle_are_shared_out(scheme, waves):
    tactic = Portable(64, 64, 32, 32, split=4)
    case = random_case(Linear(scheme, Fusion(LAYER_NORM)), 64, 640, 80)
    check(case, (64 * max(round(waves * current_gpu().multiprocessors), 1),), tactic)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("shape", [(77, 333, 5), (1, 1, 0), (250, 2592, 40)], ids=str)
@pytest.mark.parametrize("op", [Linear("w8a8", rotated=True), Linear("w4a16"), Linear("fp8")], ids=lambda op: op.name)
def test_a_few_tokens_with_their_weights_in_registers(op, shape, dtype):
    case = random_case(op, *shape, dtype, group_size=64)
    check(case, (13,), Decode(16, 2, 1, 2, depth=2))
    check(case, (3,), Decode(2, 7, 2, 4))


@pytest.mark.parametrize("k", [96, 1056, 3072])
@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_a_block_that_holds_its_tokens_needs_no_buffers(scheme, k):
    case = random_case(Linear(scheme, Fusion(GATED[SILU], residual=True), rotated=True), 100, k, 24)
    check(case, (3,), Decode(2, 2, 1, 8, holds_tokens=True))


def test_split_sums_have_the_same_bits_in_every_call():
    case, stream = random_case(Linear("w4a16", Fusion(LAYER_NORM)), 256, 2048, 16), Stream()
    layer, feed = resident(case), case.feed(60)
    placed, program = layer.place(feed), Program.for_rows(layer.node, 60, SLICED)
    other = layer.place({"x": -feed["x"]}).buffers["x"]
    for replacing in ({"x": other}, {}):  # The workspace holds the first call's sums during the second.
        placed.launch(program, stream, replacing)
    stream.synchronize()
    np.testing.assert_array_equal(placed.outputs()["y"], layer.run(feed, SLICED)["y"])


@pytest.mark.parametrize("n", [264, 262, 263])
@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
@pytest.mark.parametrize(
    "fusion",
    [Fusion(ADA_LAYER_NORM), Fusion(residual=True), Fusion(GELU_TANH, residual=True, lead=True, gate=True)],
    ids=lambda fusion: fusion.name,
)
def test_fused_neighbours_in_tiles_that_hold_several_sequences(fusion, scheme, n):
    case = random_case(Linear(scheme, fusion, rotated=scheme == "w8a8"), n, 384, 16)
    for tactic in (WIDE, SLICED):
        check(case, (3, 101), tactic)


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
def test_outliers_found_at_run_time(scheme):
    check(random_case(Linear(scheme, dynamic=True), 136, 1024, 16), (270,), SLICED, unseen=3)


@pytest.mark.parametrize("count", [0, 1, 300, 700, -1])
@pytest.mark.parametrize(
    ("scheme", "tactic"), [("w8a8", replace(WIDE, split=1)), ("w8a8", WIDE), ("w4a8", SLICED)], ids=str
)
def test_a_counted_layer_computes_its_tokens_and_skips_the_tiles_after_them(scheme, tactic, count):
    case, tokens = random_case(Linear(scheme, counted=True), 264, 384, 16), count if count >= 0 else 700
    y = check_counted(case, tactic, 700, count, tokens)
    assert not y[-(-tokens // tactic.bm) * tactic.bm :].any()

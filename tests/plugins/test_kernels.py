"""The kernels against the NumPy reference. Outputs and the workspace start out as NaN."""

import ml_dtypes
import numpy as np
import pytest
from support.gpu import assert_matches, check_counted, needs_gpu, resident, skip_unless
from support.layers import DYNAMIC_OPS

from mixq_onnx.ops import SCHEMES, Linear
from mixq_onnx.ops.fusion import Fusion, fusions
from mixq_onnx.ops.prologues import ADA_LAYER_NORM, GATED, GELU, GELU_TANH, LAYER_NORM, RMS_NORM
from mixq_onnx.plugins.launch.cases import random_case
from mixq_onnx.plugins.launch.decode import Decode
from mixq_onnx.plugins.launch.driver import Buffer, Graph, Stream, call, cu, current_gpu
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.mixed import Mixed
from mixq_onnx.plugins.launch.portable import Portable
from mixq_onnx.plugins.launch.product import Hopper
from mixq_onnx.plugins.launch.program import Program, default_tactic
from mixq_onnx.plugins.launch.resident import Resident

pytestmark = needs_gpu

DTYPES = [np.float16, ml_dtypes.bfloat16, np.float32]
# N, K, outliers: whole tiles; nothing aligned; the smallest; K ends inside a block and a group, with many outliers.
SHAPES = [(256, 512, 128), (77, 333, 5), (1, 1, 0), (200, 1184, 296)]


def check(case, rows, tactic=None, unseen=0):
    if case.op.grid.name == "e4m3":
        skip_unless(89)
    layer, feed = resident(case), case.feed(*rows, unseen=unseen)
    assert_matches(case, feed, layer.run(feed, tactic), np.prod(rows) <= layer.node.spec.weight_only_rows)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    "op", [*map(Linear, SCHEMES), *(Linear(name, rotated=True) for name in SCHEMES)], ids=lambda op: op.name
)
def test_every_scheme_on_edge_shapes(op, shape, dtype):
    case = random_case(op, *shape, dtype, group_size=64)
    for rows in [(), (0,), (2,), (5,), (3, 5), (17,), (2, 129)]:
        check(case, rows)
    check(case, (258,), Portable(64, 64))


@pytest.mark.parametrize("group_size", [32, 128])
@pytest.mark.parametrize("scheme", ["w4a16", "w4a8"])
def test_group_sizes(scheme, group_size):
    case = random_case(Linear(scheme), 96, 576, 16, group_size=group_size)
    for m in (2, 64, 257):
        check(case, (m,))


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16", "w4a8", "w8a16"])
@pytest.mark.parametrize(("n", "k"), [(1096, 2336), (7004, 1280)])
@pytest.mark.parametrize("m", LinearNode.row_bounds[:8])
def test_every_candidate_tactic(scheme, m, n, k):
    case, gpu = random_case(Linear(scheme), n, k, 72), current_gpu()
    node = resident(case).node
    for tactic in {tactic for arch in (80, gpu.capability) for tactic in node.candidates(m, arch, gpu.multiprocessors)}:
        check(case, (max(m - 3, 2),), tactic)


@pytest.mark.parametrize("k", [16, 128, 640, 2048])
@pytest.mark.parametrize(
    "tactic", [Hopper(128, 256, 2), Hopper(128, 224, 2), Hopper(64, 32), Hopper(192, 128)], ids=str
)
def test_many_tiles_a_block_with_fewer_and_more_blocks_of_k_than_stages(tactic, k):
    skip_unless(90, exactly=True)
    check(random_case(Linear("w8a8"), 4104, k, 8), (2700,), tactic)


@pytest.mark.parametrize(("k", "outliers"), [(256, 0), (1024, 24), (1024, 136), (6144, 72)])
@pytest.mark.parametrize(
    "tactic", [Hopper(64, 32, parts=2), Hopper(64, 96, parts=2), Hopper(64, 128, parts=1)], ids=str
)
def test_tiles_with_blocks_of_their_own_and_rings_that_hold_all_of_k_or_less(tactic, k, outliers):
    skip_unless(90, exactly=True)
    check(random_case(Linear("w8a8", Fusion(GELU, residual=True)), 200, k, outliers), (17,), tactic)
    check(random_case(Linear("fp8", Fusion(GELU)), 203, k, outliers, ml_dtypes.bfloat16), (150,), tactic)


@pytest.mark.parametrize("k", [128, 768])
@pytest.mark.parametrize(
    "tactic", [Hopper(128, 256, 2), Hopper(128, 224), Hopper(128, 96, 2), Hopper(64, 32), Hopper(192, 128)], ids=str
)
def test_a_residual_comes_through_the_ring_for_every_tile_of_a_block(tactic, k):
    skip_unless(90, exactly=True)
    rows = 100 * current_gpu().multiprocessors + 3
    check(random_case(Linear("w8a8", Fusion(residual=True)), 776, k, 72), (max(rows, 300),), tactic)


def test_either_of_two_tiles_gives_the_same_bits():
    skip_unless(90, exactly=True)
    case, multiprocessors = random_case(Linear("w8a8", Fusion(GELU)), 256, 256, 8), current_gpu().multiprocessors
    layer, tactic = resident(case), Hopper(128, 256, second_bm=192, second_bn=128, second_percent=85)
    for rows in (96 * multiprocessors, 128 * multiprocessors):  # The second tile takes one wave, and then two.
        feed = case.feed(rows)
        assert layer.run(feed, tactic)["y"].tobytes() == layer.run(feed, tactic.tiles[0])["y"].tobytes()


@pytest.mark.parametrize("k", [32, 384, 2080])
@pytest.mark.parametrize(
    ("scheme", "tactic"),
    [
        ("w4a16", Mixed(256, 1, 2, sharers=2)),
        ("w4a16", Mixed(32, 1, 3, split=4)),
        ("w4a8", Mixed(128, 2, 2)),
        ("w4a8", Mixed(64, 1, 1, split=2)),
        ("w8a16", Mixed(128, 2, 2, sharers=2)),
        ("w8a16", Mixed(256, 1, 2, sharers=2)),  # These two have fewer buffers for weights than for tokens.
        ("w4a16", Mixed(128, 1, 3, split=2)),
    ],
    ids=str,
)
def test_weights_converted_in_registers_over_many_tiles(scheme, tactic, k):
    skip_unless(90, exactly=True)
    check(random_case(Linear(scheme), 4102 if k == 384 else 4104, k, 24, group_size=32), (1300,), tactic)


@pytest.mark.parametrize("count", [0, 1, 300, 700, -1, 2**30])
@pytest.mark.parametrize(
    ("scheme", "tactic"),
    [
        ("w8a8", Portable(64, 64)),
        ("w8a8", Hopper(128, 128, 2)),
        ("w8a8", Hopper(64, 64, parts=1)),
        ("w8a8", Hopper(128, 128, chunks=1, teams=2)),
        ("w4a16", Mixed(128, 2, 2, sharers=2)),
        ("w4a8", Mixed(64, 1, 1, split=2)),
    ],
    ids=str,
)
def test_a_counted_layer_computes_its_tokens_and_skips_the_tiles_after_them(scheme, tactic, count):
    skip_unless(*((80,) if isinstance(tactic, Portable) else (90, True)))
    case, tokens = random_case(Linear(scheme, counted=True), 520, 384, 16), count if 0 <= count <= 700 else 700
    y = check_counted(case, tactic, 700, count, tokens)
    assert not y[-(-tokens // 256) * 256 :].any()


def test_groups_and_outliers_too_many_for_shared_memory():
    check(random_case(Linear("w4a16"), 100, 9000, 700, group_size=32), (13,), Decode(16, 2, 2, 2))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_the_smallest_buffers_through_the_copy_engine(scheme, dtype):
    skip_unless(90, exactly=True)
    check(random_case(Linear(scheme), 40, 1280, 21, dtype), (3,), Decode(2, 1, 1, 2, copy_engine=True))


def test_a_row_too_long_for_registers():
    case = random_case(Linear("w8a8"), 24, 70000, 16)
    check(case, (3,))
    check(case, (130,))


@pytest.mark.parametrize("k", [333, 1024])
@pytest.mark.parametrize(
    "op",
    [
        Linear("w8a8", dynamic=True),
        Linear("w8a8", Fusion(LAYER_NORM, True, "sum"), rotated=True),
        Linear("w8a8", Fusion(GATED[GELU_TANH], residual=True), rotated=True),
        Linear("w8a8", Fusion(RMS_NORM, True, "sum", normed_addend=True), rotated=True),
    ],
    ids=lambda op: op.name,
)
@pytest.mark.parametrize("outliers", [0, 70])
def test_teams_that_go_through_several_tokens(op, k, outliers):
    skip_unless(90, exactly=True)
    case = random_case(op, 300, k, outliers)
    for chunks, teams in [(1, 2), (4, 1)]:
        check(case, (700,), Hopper(64, 64, chunks=chunks, teams=teams))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(256, 2048, 16), (77, 333, 5), (8, 3, 0)], ids=str)
@pytest.mark.parametrize("op", DYNAMIC_OPS, ids=lambda op: op.name)
def test_outliers_found_at_run_time(op, shape, dtype):
    case = random_case(op, *shape, dtype)
    for unseen in (0, 3, 40):
        check(case, (270,), unseen=unseen)


@pytest.mark.parametrize(
    ("scheme", "rotated", "shape", "dtype"),
    [
        ("w8a8", False, (256, 1024, 32), np.float16),
        ("w8a8", True, (256, 1040, 32), np.float16),
        ("w8a8", False, (77, 333, 5), np.float32),
        ("w4a16", False, (200, 576, 16), ml_dtypes.bfloat16),
    ],
)
@pytest.mark.parametrize("fusion", fusions(), ids=lambda fusion: fusion.name)
def test_fused_neighbours(fusion, scheme, rotated, shape, dtype):
    case = random_case(Linear(scheme, fusion, rotated=rotated), *shape, dtype)
    check(case, (2, 1))
    check(case, (3, 3))
    check(case, (2, 129))
    check(case, (258,), Portable(64, 64))


@pytest.mark.parametrize("n", [520, 518, 519])
@pytest.mark.parametrize(
    ("scheme", "tactic"),
    [
        ("w8a8", Portable(128, 128)),
        ("w8a8", Hopper(128, 256, 2, chunks=1, teams=2)),
        ("w8a8", Hopper(64, 96, chunks=4, teams=1)),
        ("w4a16", Portable(64, 64)),
        ("w4a16", Mixed(128, 2, 2, sharers=2)),
        ("w4a8", Mixed(64, 1, 1, split=2)),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "fusion",
    [Fusion(ADA_LAYER_NORM), Fusion(GELU_TANH, residual=True, lead=True, gate=True)],
    ids=lambda fusion: fusion.name,
)
def test_tiles_that_hold_several_sequences(fusion, scheme, tactic, n):
    skip_unless(*((80,) if isinstance(tactic, Portable) else (90, True)))
    case = random_case(Linear(scheme, fusion), n, 384, 16)
    for rows in [(7, 101), (300, 1), (700,)]:
        check(case, rows, tactic)


@pytest.mark.parametrize("m", [2, 4, 260])
@pytest.mark.parametrize(("dtype", "gain"), [(np.float16, 500), (np.float16, 1e-4), (np.float32, 1e28)])
@pytest.mark.parametrize("op", [Linear("w8a8"), Linear("w8a8", rotated=True)], ids=lambda op: op.name)
def test_extreme_and_vanishing_tokens(op, dtype, gain, m):
    case = random_case(op, 64, 256, 8, dtype)
    feed = {"x": (case.inputs(m).astype(np.float64) * gain).astype(dtype)}
    feed["x"][1] = 0
    assert_matches(case, feed, resident(case).run(feed), m <= 256)


@pytest.mark.parametrize("m", [2, 4, 260])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_token_spoils_its_own_row_and_no_other(value, m):
    case = random_case(Linear("w8a8"), 64, 256, 0)
    x = case.inputs(m)
    x[1, 100] = value
    finite = np.isfinite(resident(case).run({"x": x})["y"])
    assert not finite[1].any()
    assert np.delete(finite, 1, axis=0).all()


@pytest.mark.parametrize("op", [Linear("w8a8"), Linear("w8a8", dynamic=True)], ids=lambda op: op.name)
@pytest.mark.parametrize("m", [5, 300])
def test_a_captured_graph_follows_its_input_and_never_writes_to_it(op, m):
    case, stream = random_case(op, 256, 512, 16), Stream()
    layer = resident(case)
    placed, program = layer.place(case.feed(m)), Program.for_rows(layer.node, m)
    buffers, graph = placed.buffers, Graph(stream, lambda: placed.launch(program, stream))
    for seed in (5, 6):
        x = case.inputs(m, unseen=2, seed=seed)
        buffers["x"].write(x)
        graph.replay()
        stream.synchronize()
        assert_matches(case, {"x": x}, placed.outputs(), m <= 16)
        for name, array in {"x": x, **case.packed.arrays}.items():
            assert buffers[name].read(array.shape, array.dtype).tobytes() == array.tobytes()


@pytest.mark.parametrize("m", [5, 300])
def test_overlapping_launches_wait_for_their_input_and_their_workspace(m):
    case, stream = random_case(Linear("w8a8"), 2048, 2048, 16), Stream()
    layer, feed = resident(case), case.feed(m)
    placed, program = layer.place(feed), Program.for_rows(layer.node, m)
    chain = [{}, {"x": placed.buffers["y"], "y": placed.buffers["x"]}] * 4 + [{}]
    graph = Graph(stream, lambda: [placed.launch(program, stream, step) for step in chain])
    graph.replay()
    stream.synchronize()
    for _ in chain:
        feed = {"x": layer.run(feed)["y"]}
    np.testing.assert_array_equal(placed.outputs()["y"], feed["x"])


@pytest.mark.parametrize("m", [2, 16, 300])
def test_stored_tensors_that_are_not_settled_may_come_from_the_launch_before(m):
    writer, reader = random_case(Linear("w8a8"), 1024, 8192, 0), random_case(Linear("w8a8"), 256, 1024, 16)
    first, second, stream = resident(writer), resident(reader), Stream()
    before, placed = first.place(writer.feed(1)), second.place(feed := reader.feed(m))
    programs = (
        Program.for_rows(first.node, 1),
        Program(second.node, {m: default_tactic(second.node, m, current_gpu())}, settled=False),
    )
    gains = {"column_gain": before.buffers["y"]}  # They are NaN until the first layer has finished.
    Graph(stream, lambda: (before.launch(programs[0], stream), placed.launch(programs[1], stream, gains))).replay()
    stream.synchronize()
    settled = Resident(second.node, {**reader.packed.arrays, "column_gain": before.outputs()["y"][0]}).run(feed)
    assert np.isfinite(settled["y"]).all()
    np.testing.assert_array_equal(placed.outputs()["y"], settled["y"])


@pytest.mark.parametrize("op", [Linear("w8a8"), Linear("w4a16"), Linear("w8a8", dynamic=True)], ids=lambda op: op.name)
@pytest.mark.parametrize("m", [5, 300])
def test_made_up_outlier_columns_are_never_read_outside_a_row(op, m):
    case = random_case(op, 64, 256, 8)
    wild = np.array([-1, 256, 2**31 - 1, -(2**31), 10**6, -(10**6), 257, 2**30], np.int32)
    layer = Resident(LinearNode.packed(op, case.packed), {**case.packed.arrays, "outlier_index": wild})
    assert np.isfinite(layer.run(case.feed(m))["y"]).all()


@pytest.mark.parametrize("portable", [False, True])
def test_offsets_past_32_bits(portable):
    case, m, tail, stream = random_case(Linear("w8a8"), 4096, 4096, 8), 2**20 + 200, 200, Stream()
    if call(cu.cuMemGetInfo)[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    layer, feed = resident(case), case.feed(tail)
    x, y, workspace = (Buffer(m * size) for size in (8192, 8192, 4200))
    x.fill(0)
    y.fill(0xFF)
    start = (m - tail) * 8192
    call(cu.cuMemcpyHtoD, x.address + start, feed["x"].ctypes.data, feed["x"].nbytes)
    call(cu.cuCtxSynchronize)
    addresses = (x.address, *(buffer.address for buffer in layer.stored.values()), y.address)
    program = Program.for_rows(layer.node, m, Portable(128, 128) if portable else None)
    program.run({"x": (m, 4096)}, addresses, workspace.address, stream.handle)
    stream.synchronize()
    actual = np.empty((tail, 4096), np.float16)
    call(cu.cuMemcpyDtoH, actual.ctypes.data, y.address + start, actual.nbytes)
    assert_matches(case, feed, {"y": actual}, weight_only=False)

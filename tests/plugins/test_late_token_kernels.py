"""A product that prepares its own later tokens gives exactly what it gives when the launch before prepares them all."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support.gpu import assert_matches, needs_gpu, resident, skip_unless

from mixq_onnx.ops import Linear
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.prologues import GATED, GELU, SILU
from mixq_onnx.plugins.launch.cases import random_case
from mixq_onnx.plugins.launch.driver import Graph, Stream
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.mixed import EARLY_TOKENS, Mixed
from mixq_onnx.plugins.launch.program import Program
from mixq_onnx.plugins.launch.resident import Resident

pytestmark = needs_gpu

EARLY = Mixed(256, 1, 2, sharers=2)
LATE = replace(EARLY, late_tokens=True)


@pytest.fixture(autouse=True)
def _on_hopper():
    skip_unless(90, exactly=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
# The first layer is so narrow that its tiles have to wait. The second has several waves of them.
@pytest.mark.parametrize("shape", [(264, 2080, 200), (4102, 96, 21), (136, 768, 0)], ids=str)
@pytest.mark.parametrize(
    "op",
    [
        Linear("w4a16"),
        Linear("w8a16", rotated=True),
        Linear("w4a16", Fusion(GELU), rotated=True),
        Linear("w8a16", Fusion(GATED[SILU], residual=True)),
    ],
    ids=lambda op: op.name,
)
def test_every_token_is_the_same(op, shape, dtype):
    case = random_case(op, *shape, dtype, group_size=32)
    layer = resident(case)
    for m in (300, EARLY_TOKENS + 1, 2700):
        feed = case.feed(m)
        outputs = layer.run(feed, LATE)
        assert outputs["y"].tobytes() == layer.run(feed, EARLY)["y"].tobytes()
        assert_matches(case, feed, outputs, weight_only=False)


@pytest.mark.parametrize("count", [0, 700, 1300, -1])
def test_a_counted_layer_waits_for_its_tokens_and_no_others(count):
    case, tokens = random_case(Linear("w8a16", counted=True), 520, 384, 16), count if count >= 0 else 2000
    x = case.inputs(2000)
    x[tokens:] = np.nan
    y = resident(case).run({"x": x, "count": np.array([count], np.int32)}, LATE)["y"]
    assert_matches(case, {"x": x[:tokens]}, {"y": y[:tokens]}, weight_only=False)


def test_chains_of_layers_on_two_streams_share_the_gpu_and_each_reuse_their_workspace():
    case, m = random_case(Linear("w8a16"), 1024, 1024, 16), 5000
    layer, feed, streams = resident(case), case.feed(m), (Stream(), Stream())
    program, both = Program.for_rows(layer.node, m, LATE), (layer.place(feed), layer.place(feed))

    def chain(placed, stream):
        swapped = {"x": placed.buffers["y"], "y": placed.buffers["x"]}
        return Graph(stream, lambda: [placed.launch(program, stream, step) for step in [{}, swapped] * 2 + [{}]])

    graphs = list(map(chain, both, streams))
    for graph in graphs:
        graph.replay()
    for stream in streams:
        stream.synchronize()
    for _ in range(5):
        feed = {"x": layer.run(feed, EARLY)["y"]}
    assert np.isfinite(feed["x"]).all()
    for placed in both:
        np.testing.assert_array_equal(placed.outputs()["y"], feed["x"])


def test_made_up_outlier_columns_are_never_read_outside_a_row():
    case = random_case(Linear("w4a16"), 64, 256, 8)
    wild = np.array([-1, 256, 2**31 - 1, -(2**31), 10**6, -(10**6), 257, 2**30], np.int32)
    layer = Resident(LinearNode.packed(case.op, case.packed), {**case.packed.arrays, "outlier_index": wild})
    feed = case.feed(1300)
    np.testing.assert_array_equal(layer.run(feed, LATE)["y"], layer.run(feed, EARLY)["y"])

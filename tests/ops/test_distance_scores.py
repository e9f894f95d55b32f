"""The bias of disentangled attention: its function and its kernel against its reference."""

import numpy as np
import pytest
from support.gpu import needs_gpu, spilled_bytes
from support.graphs import BF16, run
from support.layers import op_model

from mixq_onnx import MixQError
from mixq_onnx.ops.distance_scores import HEAD_SIZES, DistanceScores
from mixq_onnx.plugins.launch.compiler import compile_with_log
from mixq_onnx.plugins.launch.core import Table
from mixq_onnx.plugins.launch.distance_scores import DistanceScoresNode
from mixq_onnx.plugins.launch.resident import Resident
from mixq_onnx.plugins.launch.table import bundle

OP = DistanceScores()
OPTIONS = {"heads": 3, "head_size": 32, "reach": 4, "fill": -1024.0}


def feed_of(options, batch, length, dtype):
    random, sizes = np.random.default_rng(0), {"B": batch, "S": length, **OP.fixed_sizes(options)}
    feed = {each.name: random.uniform(-1, 1, each.shape_for(sizes)).astype(dtype) for each in OP.schema.inputs}
    return feed | {"hidden": (feed["hidden"] > 0.8).astype(np.int8)}


def node_of(options, dtype):
    given = {name: value for name, value in OP.attributes(options, dtype).items() if not name.startswith("plugin")}
    return DistanceScoresNode.of(OP.name, given, {})


def test_each_side_reads_its_table_by_its_own_distance():
    feed = feed_of(OPTIONS, 1, 9, np.float64) | {"hidden": np.eye(9, dtype=np.int8)[None, None]}
    (y,), (q, k, _) = OP.reference(feed | OPTIONS)["y"], feed["qkv"].reshape(9, 3, 3, 32).swapaxes(0, 1)
    assert y[2, 3, 1] == pytest.approx(q[3, 2] @ feed["by_query"][2, 6] + k[1, 2] @ feed["by_key"][2, 2])
    assert y[1, 0, 8] == pytest.approx(q[0, 1] @ feed["by_query"][1, 0] + k[8, 1] @ feed["by_key"][1, 8])
    assert y[0, 5, 5] == OPTIONS["fill"]


@pytest.mark.parametrize("opset", [13, 21])
def test_the_function_computes_the_reference(opset):
    feeds = [feed_of(OPTIONS, batch, length, np.float32) for batch, length in ((2, 11), (1, 1))]
    for feed, (y,) in zip(feeds, run(op_model(OP, feeds[0], np.float32, opset, **OPTIONS), feeds), strict=True):
        np.testing.assert_allclose(y, OP.reference(feed | OPTIONS)["y"], atol=1e-5)


@pytest.mark.parametrize(("size", "dtype", "architecture"), [(64, np.float16, 90), (128, BF16, 80)])
def test_the_kernel_compiles_with_hardly_a_spill(size, dtype, architecture):
    node = node_of(OPTIONS | {"head_size": size}, dtype)
    (source,) = node.sources(node.candidates(1, architecture, 1))
    assert spilled_bytes(compile_with_log(source, architecture)[1]) <= 32


@pytest.mark.parametrize(("name", "shape"), [("hidden", (1, 1, 7, 7)), ("by_key", (3, 8, 32)), ("qkv", (2, 7, 96))])
def test_shapes_that_would_lead_the_kernel_astray_are_refused(name, shape):
    shapes = {role: array.shape for role, array in feed_of(OPTIONS, 2, 7, np.float16).items()}
    table = Table(bundle({node_of(OPTIONS, np.float16): {}}))
    assert table.workspace_bytes(list(shapes.values())) == 0
    with pytest.raises(MixQError, match=f"the {name} of .* must have the shape"):
        table.workspace_bytes(list((shapes | {name: shape}).values()))


@needs_gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 0.02), (BF16, 0.15)])
@pytest.mark.parametrize(("size", "reach"), list(zip(HEAD_SIZES, (4, 512, 70, 0), strict=True)))
def test_the_kernel_computes_the_reference(size, reach, dtype, tolerance):
    options = OPTIONS | {"head_size": size, "reach": reach}
    node = Resident(node_of(options, dtype), {})
    for batch, length in ((1, 1), (19, 64), (3, 131), (2, 200), (0, 4)):
        feed = feed_of(options, batch, length, dtype)
        np.testing.assert_allclose(node.run(feed)["y"].astype(float), OP.reference(feed | options)["y"], atol=tolerance)

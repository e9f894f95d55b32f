"""The op that joins two streams of tokens: its function and its kernel against its reference."""

import numpy as np
import pytest
from support.gpu import needs_gpu
from support.graphs import BF16, run
from support.layers import op_model

from mixq_onnx.ops.heads import transform_heads
from mixq_onnx.ops.join import JoinStreams
from mixq_onnx.plugins.launch.attention_spec import JoinSpec
from mixq_onnx.plugins.launch.join import JoinNode
from mixq_onnx.plugins.launch.resident import Resident

OPS = list(JoinStreams.variants())
FLUX = {"heads": 3, "kv_heads": 3, "head_size": 128, "epsilon": 0.25, "rotary_size": 128, "interleaved": 1}
ODD = {"heads": 4, "kv_heads": 2, "head_size": 40, "epsilon": 0.25, "rotary_size": 32, "interleaved": 0}
# The batch, the tokens of each stream, and the sequences in the tables.
SIZES = [(3, 5, 70, 1), (2, 9, 1, 2), (2, 0, 4, 1), (1, 3, 0, 1)]


def feed_of(op, options, sizes, dtype):
    (batch, first, second, tables), fixed = sizes, op.fixed_sizes(options)
    named = {"B": batch, "S1": first, "S2": second, "S1+S2": first + second, "B or 1": tables}
    named |= fixed | {"R": options["rotary_size"]}
    random = np.random.default_rng(0)
    return {each.name: random.uniform(-1, 1, each.shape_for(named)).astype(dtype) for each in op.schema.inputs}


def test_each_stream_is_transformed_as_it_would_be_alone():
    op = JoinStreams(normed=True, rope=True)
    feed = feed_of(op, ODD, SIZES[0], np.float32)
    y = op.reference(feed, ODD)
    for stream, gamma, tokens in (("first", "gamma", slice(5)), ("second", "second_gamma", slice(5, None))):
        alone = {
            "qkv": feed[stream],
            "gamma": feed[gamma],
            "cos": feed["cos"][:, tokens],
            "sin": feed["sin"][:, tokens],
        }
        np.testing.assert_array_equal(y[:, tokens], transform_heads(alone, ODD))


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_the_function_computes_the_reference(op, opset):
    feeds = [feed_of(op, ODD, sizes, np.float32) for sizes in SIZES]
    for feed, (y,) in zip(feeds, run(op_model(op, feeds[0], np.float32, opset, **ODD), feeds), strict=True):
        np.testing.assert_allclose(y, op.reference(feed, ODD), atol=1e-5)


@needs_gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 3e-3), (BF16, 2e-2), (np.float32, 1e-5)])
@pytest.mark.parametrize("options", [FLUX, ODD], ids=["flux", "odd"])
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_the_kernel_computes_the_reference(op, options, dtype, tolerance):
    given = {name: value for name, value in op.attributes(options, dtype).items() if not name.startswith("plugin")}
    node = Resident(JoinNode(JoinSpec(op.name, **given)), {})
    for feed in (feed_of(op, options, sizes, dtype) for sizes in SIZES):
        actual, expected = node.run(feed)["y"], op.reference(feed, options)
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), atol=tolerance)

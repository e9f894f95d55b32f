"""The stored mixture of experts: its function in stock ONNX Runtime against its reference."""

import numpy as np
import onnx
import pytest
from support.graphs import run
from support.layers import op_model, relative_error
from support.mixtures import EXPERTS, experts_model, packed_experts, routed_tokens, routing_case

import mixq_onnx
from mixq_onnx.graph.experts import quantized_mixtures
from mixq_onnx.graph.load import load_model
from mixq_onnx.ops import Experts
from mixq_onnx.ops.experts import EXPERT_SCHEMES
from mixq_onnx.ops.prologues import EXPERT_ACTIVATIONS
from mixq_onnx.ops.route import Route

OPS = [
    *(Experts(scheme, "SwiGlu", rotated=rotated) for scheme in EXPERT_SCHEMES for rotated in (False, True)),
    *(Experts("w8a16", activation) for activation in EXPERT_ACTIVATIONS),
]


@pytest.mark.parametrize(("opset", "dtype"), [(13, np.float32), (21, np.float16)])
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_the_function_gives_the_reference(op, opset, dtype):
    packed = packed_experts(op, dtype)
    model, feed = experts_model(op, packed, opset, ("batch", "tokens")), routed_tokens(packed, 2, 5)
    onnx.checker.check_model(model, full_check=True)
    ((y,),) = run(model, [feed])
    assert relative_error(y, op.reference(**feed, packed=packed)) < (3e-3 if op.layer.rows else 1e-3)


def test_one_expert_may_get_every_token_and_ids_wrap_around():
    packed = packed_experts(op := Experts("w8a8", "SwiGlu", rotated=True), np.float32, outliers=(0, 0))
    feed = routed_tokens(packed, 6)
    feeds = [feed | {"ids": np.full_like(feed["ids"], number)} for number in (EXPERTS - 1, -1, 2 * EXPERTS - 1)]
    for (y,) in run(experts_model(op, packed), feeds):
        assert relative_error(y, op.reference(**feeds[0], packed=packed)) < 3e-3


def test_no_tokens_give_no_rows():
    packed = packed_experts(op := Experts("w8a8", "SwiGlu"), np.float32)
    ((y,),) = run(experts_model(op, packed), [feed := routed_tokens(packed, 0)])
    assert y.shape == feed["x"].shape


@pytest.mark.parametrize(
    ("role", "damage"),
    [("down_scale", lambda x: x[:-1]), ("up_bias", lambda x: x[0]), ("down_outlier_index", lambda x: x + 1000)],
)
def test_a_damaged_node_is_refused(role, damage):
    packed = packed_experts(op := Experts("w8a8", "SwiGlu"), np.float32)
    packed.arrays[role] = damage(packed.arrays[role])
    with pytest.raises(mixq_onnx.MixQError, match="is damaged: the mixture of experts 'experts'"):
        quantized_mixtures(load_model(experts_model(op, packed)))


@pytest.mark.parametrize("op", [*Route.variants()], ids=lambda op: op.name)
def test_the_function_of_routing_gives_its_reference_also_for_equal_logits(op):
    feed = {"logits": np.random.default_rng(0).integers(-3, 3, (2, 5, 12)).astype(np.float16)}
    stored, options = routing_case(op, 12, 3, 4)
    ((shares, ids),) = run(op_model(op, feed | stored, np.float16, 13, **options), [feed | stored])
    expected = op.reference(feed | stored | options)
    assert np.array_equal(ids, expected["ids"])
    assert relative_error(shares, expected["shares"]) < 1e-3

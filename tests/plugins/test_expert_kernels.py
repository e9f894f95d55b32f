"""The kernels of a mixture of experts against the NumPy reference. Outputs and the workspace start out as NaN."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import helper
from support.gpu import needs_gpu
from support.graphs import BF16, run, samples
from support.mixtures import (
    HIDDEN,
    corrected,
    experts_node,
    gathered_model,
    moe_model,
    packed_experts,
    routed_tokens,
    routing_case,
)

import mixq_onnx
from mixq_onnx.graph.load import load_model
from mixq_onnx.models.benchmarks.sessions import TimedModel
from mixq_onnx.ops import Experts
from mixq_onnx.ops.experts import EXPERT_SCHEMES
from mixq_onnx.ops.prologues import EXPERT_ACTIVATIONS
from mixq_onnx.ops.route import Route
from mixq_onnx.plugins.launch.cases import row_errors
from mixq_onnx.plugins.launch.compiler import HOPPER, architecture_for
from mixq_onnx.plugins.launch.driver import Graph, Stream, current_gpu
from mixq_onnx.plugins.launch.experts import TILES, ByExpert, ByPair
from mixq_onnx.plugins.launch.program import Program
from mixq_onnx.plugins.launch.resident import Resident
from mixq_onnx.plugins.launch.route import RouteNode, RouteSpec

pytestmark = needs_gpu

W8A8 = Experts("w8a8", "SwiGlu", rotated=True)


class Mixture:
    def __init__(self, op, dtype=np.float16, **sizes):
        self.op, self.packed = op, packed_experts(op, dtype, **sizes)
        self.resident = Resident(experts_node(op, self.packed), self.packed.arrays)
        # The last bit of a rotated token, or of the first layer's result, can move a code to its neighbour.
        self.tolerance = (0.03 if np.dtype(dtype) == BF16 else 0.004) + 0.03 * bool(op.layer.rows)

    def tactics(self, tiles=TILES):
        """Return those that fit, for this GPU and for an older one."""
        gpu = current_gpu()
        architectures = sorted({80, architecture_for(gpu.capability)})
        by_pair = [ByPair(tokens, each, gpu.multiprocessors) for tokens in (64, 1) for each in architectures]
        by_expert = [ByExpert(tile, architecture) for architecture in architectures for tile in tiles]
        if HOPPER in architectures:
            by_expert += [ByExpert(tile, HOPPER, sums=True) for tile in tiles if tile <= 48]
            by_expert += [ByExpert(8, HOPPER, sums, halved=True) for sums in (False, True) if 8 in tiles]
        return [tactic for tactic in (*by_pair, *by_expert) if tactic.fits(self.resident.node.spec)]

    def check(self, feed, tactic):
        y = self.resident.run(feed, tactic)["y"]
        expected = self.op.reference(**feed, packed=self.packed, weight_only=isinstance(tactic, ByPair))
        errors = row_errors(y, expected)
        assert errors.max(initial=0) <= self.tolerance, tactic
        assert errors.sum() <= 0.6 * self.tolerance * errors.size, tactic
        return y


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float32], ids=["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("scheme", EXPERT_SCHEMES)
def test_every_tactic_of_every_scheme(scheme, dtype):
    """No tile of channels is whole, and the experts have a few tiles of tokens each."""
    op = Experts(scheme, "SwiGlu", rotated="w8" in scheme)
    mixture = Mixture(op, dtype, experts=5, hidden=768, inner=352, outliers=(16, 40))
    assert {type(tactic) for tactic in mixture.tactics()} == {ByPair, ByExpert}
    for tactic in mixture.tactics():
        mixture.check(routed_tokens(mixture.packed, 3 if isinstance(tactic, ByPair) else 400), tactic)


@pytest.mark.parametrize(
    ("hidden", "inner", "outliers"), [(77, 45, (5, 3)), (72, 40, (0, 3)), (64, 45, (8, 0)), (128, 64, (0, 0))]
)
@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_sizes_that_are_not_aligned(scheme, hidden, inner, outliers):
    mixture = Mixture(Experts(scheme, "SwiGlu"), hidden=hidden, inner=inner, outliers=outliers)
    for tactic in mixture.tactics([16, 64]):
        mixture.check(routed_tokens(mixture.packed, 2, 9), tactic)


@pytest.mark.parametrize(("hidden", "group"), [(448, 64), (1088, 128), (6400, 32)])
@pytest.mark.parametrize("scheme", ["w4a16", "w4a8"])
def test_groups_of_every_size_and_too_many_for_shared_memory(scheme, hidden, group):
    """The last buffer of each row reaches past its groups."""
    mixture = Mixture(Experts(scheme, "SwiGlu"), experts=2, hidden=hidden, inner=64, group=group)
    for tactic in mixture.tactics([8, 24]):
        mixture.check(routed_tokens(mixture.packed, 9), tactic)


@pytest.mark.parametrize("activation", EXPERT_ACTIVATIONS)
def test_every_activation(activation):
    mixture = Mixture(Experts("w8a16", activation))
    for tactic in mixture.tactics([64]):
        mixture.check(routed_tokens(mixture.packed, 6), tactic)


@pytest.mark.parametrize("op", [W8A8, Experts("w4a16", "SwiGlu")], ids=lambda op: op.scheme)
def test_experts_with_no_tokens_and_with_all_and_ids_out_of_range(op):
    mixture = Mixture(op)
    feed = routed_tokens(mixture.packed, 128)
    wild = np.random.default_rng(0).integers(-(2**62), 2**62, feed["ids"].shape)
    for tactic in mixture.tactics([8, 128]):
        for ids in (np.full_like(wild, 3), np.zeros_like(wild) + np.array([2, 0]), wild):
            mixture.check(feed | {"ids": ids}, tactic)
        mixture.check(routed_tokens(mixture.packed, 0), tactic)


@pytest.mark.parametrize("tokens", [1, 16, 17, 700, 3000])
def test_256_experts_with_the_default_tactic_give_the_same_bits_every_time(tokens):
    mixture, gpu = Mixture(W8A8, experts=256, hidden=128, inner=64, top_k=8), current_gpu()
    node, feed = mixture.resident.node, routed_tokens(mixture.packed, tokens)
    (tactic,) = node.candidates(node.bounds(tokens)[-1], architecture_for(gpu.capability), gpu.multiprocessors)
    first = mixture.check(feed, tactic)
    assert all(np.array_equal(mixture.resident.run(feed, tactic)["y"], first) for _ in range(3))


@pytest.mark.parametrize("tokens", [2, 37, 900])
def test_the_sum_has_the_same_bits_within_the_product_as_after_it(tokens):
    """With the most tokens, a block has more pieces of the results than threads."""
    mixture = Mixture(W8A8, experts=16, hidden=800, inner=64, top_k=10)
    feed, summing = routed_tokens(mixture.packed, tokens), [x for x in mixture.tactics([8, 48]) if vars(x).get("sums")]
    if not summing:
        pytest.skip("only Hopper's product takes the sum of sorted pairs")
    for tactic in summing:
        assert np.array_equal(mixture.check(feed, tactic), mixture.check(feed, replace(tactic, sums=False)))


@pytest.mark.parametrize("tokens", [1, 200])
def test_a_cuda_graph_follows_ids_that_change(tokens):
    mixture, stream = Mixture(Experts("w8a16", "SwiGlu")), Stream()
    placed = mixture.resident.place(feed := routed_tokens(mixture.packed, tokens))
    program = Program.for_rows(mixture.resident.node, tokens)
    graph = Graph(stream, lambda: placed.launch(program, stream))
    for seed in (2, 3):
        ids = routed_tokens(mixture.packed, tokens, seed=seed)["ids"]
        placed.buffers["ids"].write(ids)
        graph.microseconds()
        expected = mixture.op.reference(**feed | {"ids": ids}, packed=mixture.packed)
        assert row_errors(placed.outputs()["y"], expected).max() <= mixture.tolerance


@pytest.mark.parametrize(
    ("experts", "top_k", "groups", "dtype"), [(4, 4, 1, np.float32), (60, 6, 5, BF16), (256, 8, 8, np.float16)]
)
@pytest.mark.parametrize("op", [x for x in Route.variants() if x.scaled == x.normalized], ids=lambda op: op.name)
def test_routing_takes_the_first_of_equal_logits(op, experts, top_k, groups, dtype):
    logits = np.random.default_rng(0).integers(-4, 4, (2, 35, experts)).astype(np.float32) / 2
    logits[0, 0], logits[0, 1, ::2], logits[0, 2, 1:3] = 0, -0.0, -np.inf
    stored, options = routing_case(op, experts, top_k, groups)
    node = RouteNode(RouteSpec(op.name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), **options))
    actual = Resident(node, stored).run({"logits": logits.astype(dtype)})
    expected = op.reference({"logits": logits} | stored | options)
    assert np.array_equal(actual["ids"], expected["ids"])
    assert row_errors(actual["shares"], expected["shares"]).max() < 5e-3


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_a_model_runs_in_onnx_runtime_and_replays_as_a_cuda_graph(scheme):
    source, calib = moe_model(dtype=np.float16), samples(2, 40, HIDDEN, dtype=np.float16)
    quantized = mixq_onnx.quantize(source, calib=calib, scheme=scheme).model
    timed = TimedModel(load_model(quantized))
    assert timed.why_no_graph is None
    for tokens in (1, 150):
        (feed,) = samples(1, tokens, HIDDEN, count=1, dtype=np.float16)
        ((expected,),) = run(quantized, [feed])
        errors = row_errors(timed.time(feed).first_output, expected.astype(np.float32))
        assert np.quantile(errors, 0.9) < 0.05  # Rounding sends a few tokens to other experts.


def test_a_corrected_router_runs_in_onnx_runtime():
    quantized = mixq_onnx.quantize(gathered_model(choose=corrected()), scheme="w8a16").model
    (feed,) = samples(40, HIDDEN, count=1)
    ((expected,),) = run(quantized, [feed])
    assert np.quantile(row_errors(TimedModel(load_model(quantized)).time(feed).first_output, expected), 0.9) < 0.01

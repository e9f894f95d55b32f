"""Products that work for the next layer, which must give the very bits of the same layers' own launches."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support.chains import Layers
from support.gpu import needs_gpu, skip_unless

from mixq_onnx.ops import Linear
from mixq_onnx.ops.fusion import UNFUSED, Fusion
from mixq_onnx.ops.prologues import GATED, GELU, LAYER_NORM, RMS_NORM, SILU
from mixq_onnx.plugins.launch.cases import random_case
from mixq_onnx.plugins.launch.chain import Linked
from mixq_onnx.plugins.launch.driver import current_gpu
from mixq_onnx.plugins.launch.handover import Handover
from mixq_onnx.plugins.launch.product import Hopper

pytestmark = needs_gpu

LAST = Hopper(128, 128)
TILES = [Hopper(128, 256), Hopper(128, 256, 2), Hopper(128, 192, 2), Hopper(192, 128), Hopper(64, 64)]


@pytest.fixture(autouse=True)
def _on_hopper():
    skip_unless(90, exactly=True)


def layer(fusion, n, k, outliers=16, dtype=np.float16, scheme="w8a8", **options):
    """Return a case whose results are about as large as its inputs."""
    case = random_case(Linear(scheme, fusion, **{"rotated": True, **options}), n, k, outliers, dtype)
    arrays = {**case.packed.arrays, "scale": case.packed.arrays["scale"] * (25 / k**0.5)}
    return replace(case, packed=replace(case.packed, arrays=arrays))


def pair(fusion, k, outliers=16, depth=384, **options):
    first = layer(UNFUSED, k * fusion.prologue.width, depth, **options)
    return Layers((first, layer(fusion, 136, k, outliers, **options)))


def several_waves():
    """Return so many tokens that every block has a few tiles, of which the last is partly empty."""
    return 128 * current_gpu().multiprocessors + 21


def assert_same_bits(layers, feed, tactic, tokens=None):
    actual, apart = layers.run(feed, tactic), layers.run_apart(feed, tactic.tactics)
    for name, array in actual.items():
        assert np.isfinite(array[:tokens].astype(np.float32)).all(), name
        assert array[:tokens].tobytes() == apart[name][:tokens].tobytes(), name


@pytest.mark.parametrize("activation", GATED.values(), ids=lambda each: each.name)
def test_a_product_applies_every_gated_activation(activation):
    layers = pair(Fusion(activation, residual=True), 384)
    assert_same_bits(layers, layers.feed(300), Linked((Hopper(128, 256), LAST), (Handover.GATE,), discards=True))


@pytest.mark.parametrize("tile", TILES, ids=str)
@pytest.mark.parametrize(("dtype", "scheme", "k"), [(np.float16, "fp8", 384), (ml_dtypes.bfloat16, "w8a8", 400)])
def test_gates_meet_what_they_multiply_in_every_tile(tile, dtype, scheme, k):
    layers = pair(Fusion(GATED[SILU]), k, dtype=dtype, scheme=scheme, rotated=False)
    assert_same_bits(layers, layers.feed(several_waves()), Linked((tile, LAST), (Handover.GATE,), discards=True))


@pytest.mark.parametrize("role", ["x", "addend"])
@pytest.mark.parametrize(
    ("fusion", "tile", "dtype"),
    [
        (Fusion(LAYER_NORM, True, "transformed"), Hopper(128, 192, 2), np.float16),
        (Fusion(LAYER_NORM, True, "sum"), Hopper(192, 128), ml_dtypes.bfloat16),
        (Fusion(RMS_NORM, True, "sum"), Hopper(128, 256), np.float16),
        (Fusion(RMS_NORM, True), Hopper(128, 96), np.float16),
    ],
    ids=["transformed", "sum", "rms", "neither"],
)
def test_a_product_takes_over_the_add_whichever_operand_it_makes(fusion, tile, dtype, role):
    layers = replace(pair(fusion, 576, dtype=dtype), role=role)
    assert_same_bits(layers, layers.feed(several_waves()), Linked((tile, LAST), (Handover.ADD,), discards=True))


def block(norm, activation, **options):
    """Return the four layers between two attentions."""
    sizes = (UNFUSED, 256, 256), (norm, 512 * activation.width, 256), (Fusion(activation), 256, 512), (norm, 768, 256)
    return Layers(tuple(layer(*each, **options) for each in sizes))


@pytest.mark.parametrize("rows", [1, 100, 1000, 4000])
@pytest.mark.parametrize(
    ("norm", "activation"),
    [(Fusion(LAYER_NORM, True, "transformed"), GELU), (Fusion(RMS_NORM, True, "sum"), GATED[SILU])],
    ids=["bert", "llama"],
)
def test_a_block_with_its_default_tactics(norm, activation, rows):
    layers = block(norm, activation)
    (tactic,) = layers.chain.candidates(layers.chain.bounds(rows)[-1], 90, current_gpu().multiprocessors)
    assert any(tactic.handovers) == (rows > 512)
    assert_same_bits(layers, layers.feed(rows), tactic)


@pytest.mark.parametrize("tokens", [1, 300, 700])
def test_a_counted_chain_computes_its_tokens_whatever_the_padding_holds(tokens):
    layers = block(Fusion(RMS_NORM, True, "sum"), GATED[SILU], counted=True)
    feed, (tactic,) = layers.feed(700, tokens), layers.chain.candidates(1024, 90, current_gpu().multiprocessors)
    feed["x_0"][tokens:] = np.nan
    assert_same_bits(layers, feed, tactic, tokens)

"""A layer that gives its own Q and K the norm of heads and RoPE."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from support.gpu import assert_matches, needs_gpu, resident, skip_unless, spilled_bytes
from support.graphs import run
from support.layers import node_model, relative_error

import mixq_onnx
from mixq_onnx.ops import Linear
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.prologues import LAYER_NORM
from mixq_onnx.plugins.launch.cases import random_case
from mixq_onnx.plugins.launch.compiler import compile_with_log
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.portable import Portable
from mixq_onnx.plugins.launch.product import Hopper
from mixq_onnx.plugins.launch.program import Program
from mixq_onnx.plugins.launch.trial import Trial, TrialLayer

STEPS = pytest.mark.parametrize("steps", ["rope", "normed"])


def case_of(steps, head_size=64, rotary_size=64, interleaved=0, dtype=np.float16, heads=(5, 2), **more):
    op = Linear("w8a8", Fusion(LAYER_NORM, True, "sum"), rotated=True, heads=steps, **more)
    case = random_case(op, (heads[0] + 2 * heads[1]) * head_size, 384, 16, dtype)
    sizes = {"heads": heads[0], "kv_heads": heads[1], "head_size": head_size, "rotary_size": rotary_size}
    options = {**case.packed.options, **sizes, "interleaved": interleaved, "head_epsilon": 0.01}
    return replace(case, packed=replace(case.packed, options={name: options[name] for name in op.options}))


def node_of(case):
    return LinearNode.packed(case.op, case.packed)


@STEPS
@pytest.mark.parametrize("interleaved", [0, 1])
def test_the_function_computes_the_reference(steps, interleaved):
    case = case_of(steps, 24, 16, interleaved, np.float32)
    model = node_model(case.op, case.packed)
    onnx.checker.check_model(model, full_check=True)
    (y, _), (empty, _) = run(model, [case.feed(2, 9), case.feed(2, 0)])
    assert relative_error(y, case.op.evaluate(case.feed(2, 9), case.packed)["y"]) < 1e-3
    assert empty.shape == (2, 0, 9 * 24)


def test_it_builds_into_an_engine():
    pytest.importorskip("tensorrt_rtx")
    case = case_of("normed")
    shapes = [f"{name}:1x2x384:2x8x384:2x16x384" for name in ("x", "addend")]
    shapes += [f"{name}:1x2x64:1x8x64:1x16x64" for name in ("cos", "sin")] + ["head_gamma:7x64:7x64:7x64"]
    built = mixq_onnx.build(node_model(case.op, case.packed), shapes=shapes, architectures=[89], tune=False)
    assert built.plugin_layers == 1


def test_heads_that_do_not_make_up_the_layer_are_refused():
    with pytest.raises(mixq_onnx.MixQError, match="don't make up its 576 outputs"):
        replace(node_of(case_of("rope")).spec, heads=4)


@pytest.mark.parametrize(("steps", "head_size"), [("rope", 64), ("normed", 128)])
def test_hoppers_product_applies_it_with_no_further_launch_and_hardly_a_spill(steps, head_size):
    node = node_of(case_of(steps, head_size, head_size, heads=(16, 8)))
    for rows in (128, 8192):
        _, product = node.launches(node.candidates(rows, 90, 132)[0])
    _, log = compile_with_log(product.source, 90)
    assert spilled_bytes(log) <= 8
    assert "Performance Loss" not in log


TILES = [
    Hopper(64, 64, parts=1),
    Hopper(64, 96),
    Hopper(64, 128),
    Hopper(128, 192, 2),
    Hopper(128, 256, 2),
    Hopper(192, 128),
]


@needs_gpu
@pytest.mark.parametrize(
    ("steps", "head_size", "rotary_size", "interleaved", "dtype"),
    [
        ("rope", 64, 64, 0, np.float16),
        ("normed", 128, 128, 0, np.float16),
        ("normed", 64, 32, 1, ml_dtypes.bfloat16),
        ("rope", 96, 96, 0, np.float16),
        ("normed", 256, 64, 0, np.float16),
        ("rope", 24, 16, 0, np.float32),
    ],
)
@pytest.mark.parametrize("tactic", [None, Portable(64, 64), *TILES], ids=str)
def test_every_kind_of_tile(tactic, steps, head_size, rotary_size, interleaved, dtype):
    skip_unless(*((90, True) if isinstance(tactic, Hopper) else (80,)))
    case = case_of(steps, head_size, rotary_size, interleaved, dtype)
    for rows in [(3, 101), (7, 1201)] if tactic else [(1, 1), (2, 5), (2, 0), (1, 128)]:
        feed = case.feed(*rows)
        assert_matches(
            case, feed, resident(case).run(feed, tactic), np.prod(rows) <= node_of(case).spec.weight_only_rows
        )


@needs_gpu
@STEPS
@pytest.mark.parametrize("counted", [False, True])
def test_every_candidate_passes_the_tuners_check(steps, counted):
    skip_unless(90, exactly=True)
    node = node_of(case_of(steps, heads=(12, 12), counted=counted))
    layer = TrialLayer(node)
    for rows in (8, 128, 8192):
        for tactic in node.candidates(rows, 90, 132):
            assert Trial(layer, rows).find_fault(Program.for_rows(node, rows, tactic)) is None, tactic

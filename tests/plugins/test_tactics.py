"""A tactic that can't work can't be made, and a kernel doesn't compile for a launch that it can't rely on."""

from dataclasses import replace

import pytest
from support.todays_layers import MODELS, block_of, layer, other_forms, tactics_of

from mixq_onnx import MixQError
from mixq_onnx.ops import Linear
from mixq_onnx.plugins.launch.attention import HopperAttention, StreamingAttention
from mixq_onnx.plugins.launch.compiler import compile_with_log
from mixq_onnx.plugins.launch.decode import Decode
from mixq_onnx.plugins.launch.mixed import Mixed
from mixq_onnx.plugins.launch.portable import Portable
from mixq_onnx.plugins.launch.product import Hopper
from mixq_onnx.plugins.launch.source import Source

WIDE = layer(Linear("w4a16"), 3584, 3584)


@pytest.mark.parametrize(
    ("make", "rule"),
    [
        (lambda: Mixed(256, 1, 1, late_tokens=True), "no warp would prepare"),
        (lambda: Mixed(256, 1, 2, split=2, late_tokens=True), "no warp would prepare"),
        (lambda: Mixed(256, 2, 2), "fit in registers"),
        (lambda: Mixed(64, 1, 1, sharers=2, split=2), "either shares"),
        (lambda: Hopper(192, 256), "up to 128"),
        (lambda: Hopper(256, 64), "one to three warpgroups"),
        (lambda: Hopper(128, 64, parts=2), "only a lone tile of 64"),
        (lambda: Portable(32, 32), "4, 8 or 16 warps"),
        (lambda: Decode(8, 1, 1, 3), "2, 4 or 8 warps"),
        (lambda: Decode(8, 1, 1, 2, holds_tokens=True), "holds 2"),
        (lambda: HopperAttention(128, 128, stages=1), "two buffers"),
        (lambda: StreamingAttention(128, 64), "several warpgroups"),
    ],
)
def test_a_tactic_that_breaks_a_rule_is_not_made(make, rule):
    with pytest.raises(ValueError, match=rule):
        make()


@pytest.mark.parametrize(("rows", "grids"), [(6304, [0, 132]), (8192, [132, 0])])
def test_a_call_takes_the_tile_that_leaves_no_wave_half_empty(rows, grids):
    node = layer(Linear("w8a8"), 1024, 4096)
    at = dict.fromkeys([*node.op.tensors, *node.workspace_parts(rows), "settled"], 0)
    _, *products = node.candidates(8192, 90, 132)[0].launches(node.spec, rows, at, 132)
    assert [launch.grid[0] for launch in products] == grids


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
@pytest.mark.parametrize("rows", [2, 16])
def test_a_few_tokens_use_no_part_of_the_workspace_that_only_many_have(scheme, rows):
    node, missing = layer(Linear(scheme, dynamic=True), 4096, 4096), 0xDEAD00
    empty = {name: missing for name, size in node.workspace_parts(rows).items() if not size}
    at = dict.fromkeys([*node.op.tensors, "settled"], 0) | empty
    for tactic in tactics_of(node, rows):
        (launch,) = tactic.launches(node.spec, rows, at, 132)
        assert [field.name for _, field in launch.argument.placed if field.value == missing] == []


@pytest.mark.parametrize("multiprocessors", [16, 78, 114, 132])
def test_todays_layers_get_only_launches_that_a_gpu_can_make(multiprocessors):
    for node in {*other_forms(), *(node for model in MODELS for node in block_of(model, "w4a16"))}:
        tactics = {tactic for rows in node.row_bounds for tactic in tactics_of(node, rows, [90], [multiprocessors])}
        for launch in (launch for tactic in tactics for launch in node.launches(tactic)):
            defines = dict(launch.kernel.defines)
            assert launch.threads <= 1024
            assert launch.shared_bytes <= 227 * 1024
            assert defines.get("LATE_TOKENS") != "1" or launch.threads == 128 * int(defines["WARPGROUPS"]) + 128


@pytest.mark.parametrize(
    ("defines", "message"),
    [
        ({"WARPGROUPS": 1, "REGISTERS": 0}, "no warp would prepare the late tokens"),
        ({"REGISTERS": 232}, "consumers would wait for registers"),
        ({"STAGES": 1, "WEIGHT_STAGES": 1}, "released only once the next one is full"),
    ],
)
def test_a_kernel_that_would_never_end_does_not_compile(defines, message):
    kernel = WIDE.launches(Mixed(256, 1, 2, late_tokens=True))[-1].kernel
    with pytest.raises(MixQError, match=message):
        compile_with_log(Source.of(kernel.file, dict(kernel.defines) | defines), 90)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"threads": 128}, "number of threads"),
        ({"shared_bytes": 1024}, "too little shared"),
        ({"cluster": 2}, "cluster"),
    ],
)
def test_a_launch_that_differs_from_what_its_kernel_needs_does_not_compile(change, message):
    with pytest.raises(MixQError, match=message):
        compile_with_log(replace(WIDE.launches(Mixed(64, 1, 1))[-1], **change).source, 90)


def test_a_kernel_takes_the_parameters_that_it_declares_and_no_others():
    kernel = WIDE.launches(Mixed(64, 1, 1))[-1].kernel
    with pytest.raises(ValueError, match=r"mixed\.cu declares no parameter LATE_TOKEN$"):
        Source.of(kernel.file, dict(kernel.defines), LATE_TOKEN=1)
    with pytest.raises(MixQError, match="the parameter LATE_TOKENS is not set"):
        compile_with_log(Source.of(kernel.file, {k: v for k, v in kernel.defines if k != "LATE_TOKENS"}), 90)


def test_an_unknown_weight_format_does_not_compile():
    kernel = WIDE.launches(Mixed(64, 1, 1))[-1].kernel
    with pytest.raises(MixQError, match=r"weights_int3\.cuh"):
        compile_with_log(Source.of(kernel.file, dict(kernel.defines), WEIGHT_FORMAT='"weights_int3.cuh"'), 90)

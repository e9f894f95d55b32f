"""The C++ plugin, which needs TensorRT's headers."""

import ctypes
import re
import struct
import subprocess
import sys
from dataclasses import asdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support.attention_cases import attention_case
from support.command import run_mixq
from support.gpu import assert_matches, needs_gpu, resident
from support.graphs import small_decoder
from support.layers import node_model
from support.mixtures import experts_node, packed_experts, routed_tokens
from support.native import HERE, compiled, default_choices, write_headers

import mixq_onnx
from mixq_onnx.ops import FORMAT_VERSION, Experts, Linear
from mixq_onnx.ops.attention import Attention
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.prologues import LAYER_NORM
from mixq_onnx.plugins.launch.cases import random_case, row_errors
from mixq_onnx.plugins.launch.compiler import architecture_for
from mixq_onnx.plugins.launch.driver import current_gpu
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.resident import Resident
from mixq_onnx.plugins.tensorrt import builder, native
from mixq_onnx.plugins.tensorrt.scratch import SCRATCH_VERSION

HEADERS = native.find_headers()
pytestmark = pytest.mark.skipif(not HEADERS, reason=f"TensorRT's headers are not here; {native.VARIABLE} can name them")
needs_builder = pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs TensorRT-RTX's builder")

TYPES = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "int64": 8}  # TensorRT's numbers
DESERIALIZE = """
import pathlib, sys, tensorrt_rtx as trt

def copies():
    return len({line.split()[5] for line in open("/proc/self/maps") if "pluginLibrary" in line})

def deserialized():
    runtime = trt.Runtime(logger)
    runtime.engine_host_code_allowed = True
    runtime.deserialize_cuda_engine(pathlib.Path(sys.argv[1]).read_bytes())
    return runtime

logger, counts = trt.Logger(trt.Logger.INTERNAL_ERROR), []
for _ in range(3):
    runtime = deserialized()
    counts.append(copies())
    del runtime
    counts.append(copies())
still_loaded_at_exit = deserialized()
print([*counts, copies()])
"""


@needs_builder
def test_a_decoder_builds_with_the_library_inside_its_engine(tmp_path, capsys):
    model = tmp_path / "quantized.onnx"
    mixq_onnx.quantize(small_decoder(tmp_path), model, calib=tmp_path / "calib", fuse_attention=True, outliers=0)
    shape = f"{onnx.load(model).graph.input[0].name}:1x1:1x8:2x40"
    outcome = run_mixq(capsys, "build", model, "-o", tmp_path / "a.engine", "--shape", shape, "--arch", "89")
    assert "The C++ plugin is inside the engine" in outcome.out, outcome.err
    assert b"getCreators" in (tmp_path / "a.engine").read_bytes()


@needs_builder
def test_a_library_that_was_not_embedded_is_written_beside_the_engine(tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "_embeds", lambda *_: False)
    case = random_case(Linear("w8a8", dynamic=True), 64, 64, 8)
    model, shape = node_model(case.op, case.packed), "x:1x1x64:1x2x64:2x50x64"
    engine = mixq_onnx.build(model, tmp_path / "a.engine", shapes=shape, architectures=[89], tune=False)
    assert (engine.plugin, engine.plugin_file) == ("c++", tmp_path / "a.engine.plugin.so")
    assert ctypes.CDLL(str(engine.plugin_file)).getCreators


@needs_builder
def test_deserializing_leaves_no_copy_of_the_library(tmp_path):
    """TensorRT loads the library before it needs a GPU. A process of its own also shows that the exit is clean."""
    case = random_case(Linear("w8a8", dynamic=True), 64, 64, 8)
    model, shape = node_model(case.op, case.packed), "x:1x1x64:1x2x64:2x50x64"
    engine = mixq_onnx.build(model, tmp_path / "a.engine", shapes=shape, architectures=[89], tune=False)
    done = subprocess.run([sys.executable, "-c", DESERIALIZE, engine.file], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == str([1, 0] * 3 + [1])


def version_like_the_headers():
    """Return a version of TensorRT that suits the headers, and one that doesn't, as getInferLibVersion gives them."""
    newer = b"class ILoggerFinder : public" in HEADERS["NvInferRuntime.h"]
    return (110400, 101601) if newer else (101601, 110400)


@cache
def small_library():
    case = random_case(Linear("w8a8"), 64, 64, 8)
    node = LinearNode.packed(case.op, case.packed)
    return native.plugin_library({node: {89: node.default_tactics(89, 100, 1)}}, HEADERS)[0]


def provoked(version):
    host().provoke_error.restype = ctypes.c_char_p
    return host().provoke_error(bytes(small_library()), version)


def test_an_error_goes_to_the_logger_and_unloading_unmaps_the_library():
    assert b"has no kernel for the MixQLinearW8A8 'layer'" in provoked(version_like_the_headers()[0])
    assert small_library().name not in Path("/proc/self/maps").read_text()


def test_a_tensorrt_that_the_headers_do_not_suit_is_refused(capfd):
    other = version_like_the_headers()[1]
    assert provoked(other) is None
    assert re.search(
        rf"headers of TensorRT.*, but TensorRT {other // 10000}\.\d+ is loading it", capfd.readouterr().err
    )


def test_a_tensorrt_of_unknown_version_gets_no_call_to_its_logger(capfd):
    assert provoked(0) == b""
    assert "has no kernel for" in capfd.readouterr().err


@cache
def host():
    with TemporaryDirectory() as folder:
        write_headers(HEADERS, Path(folder))
        Path(folder, "host.so").write_bytes(compiled("-shared", "-fPIC", "-isystem", folder, HERE / "tensorrt_host.cc"))
        return ctypes.CDLL(f"{folder}/host.so")


def enqueued(layer, stored, feed, others=(), version=FORMAT_VERSION):
    """Return the number of the step that failed, and the outputs."""
    node, placed, size = layer.node, layer.place(feed), ctypes.c_size_t()
    choices = default_choices([*others, node], architecture_for(current_gpu().capability))
    library, _ = native.plugin_library(choices, HEADERS)
    options = [(name, asdict(node.spec)[name]) for name in ("dtype", *node.op.options)]
    attributes = b"".join(
        struct.pack("f4x" if node.op.options.get(name) is float else "q", value) for name, value in options
    )
    arrays = [(stored | feed)[name] for name in node.op.inputs]
    arrays = [array if array.size else np.zeros((), array.dtype) for array in arrays]  # as in an engine
    arrays += [np.empty(shape, placed.output_types[name]) for name, shape in placed.output_shapes.items()]
    buffers, workspace = [*placed.buffers.values()], placed.workspace
    if version == SCRATCH_VERSION:
        arrays.append(np.empty(max(workspace.size // 4, 1), np.int32))
        buffers, workspace = [*buffers, workspace], SimpleNamespace(address=0, size=0)
    tensors = np.array([[TYPES[a.dtype.name], a.ndim, *a.shape, *[0] * (8 - a.ndim)] for a in arrays], np.int64)
    addresses = np.array([buffer.address for buffer in buffers], np.int64)
    described = tensors.tobytes(), len(node.op.inputs), len(arrays) - len(node.op.inputs), addresses.tobytes()
    named = bytes(library), node.op.name.encode(), version.encode()
    step = host().run_plugin(*named, attributes, *described, ctypes.c_void_p(workspace.address), ctypes.byref(size))
    assert step or size.value == workspace.size
    return step, placed.outputs()


@needs_gpu
@pytest.mark.parametrize("outliers", [0, 16])
@pytest.mark.parametrize(
    "op",
    [Linear("w8a8"), Linear("w4a8", dynamic=True), Linear("w8a8", Fusion(LAYER_NORM, True, "sum"))],
    ids=lambda op: op.name,
)
def test_enqueue_of_a_layer(op, outliers):
    case, other = (random_case(op, n, 320, outliers) for n in (200, 64))
    for rows in (2, 270):
        feed = case.feed(rows)
        step, outputs = enqueued(resident(case), dict(case.packed.arrays), feed, [resident(other).node])
        assert step == 0
        assert_matches(case, feed, outputs, weight_only=rows == 2)
    assert enqueued(resident(case), dict(case.packed.arrays), feed | {"x": feed["x"].astype(np.float32)})[0] == 3


@needs_gpu
def test_enqueue_with_a_scratch_output():
    case = random_case(Linear("w8a8", Fusion(LAYER_NORM, True, "sum")), 200, 320, 16)
    for rows in (2, 270):
        feed = case.feed(rows)
        step, outputs = enqueued(resident(case), dict(case.packed.arrays), feed, version=SCRATCH_VERSION)
        assert step == 0
        assert_matches(case, feed, outputs, weight_only=rows == 2)


@needs_gpu
@pytest.mark.parametrize(("scheme", "outliers", "scratch"), [("w4a16", (16, 8), False), ("w8a16", (0, 3), True)])
def test_enqueue_of_a_mixture_of_experts(scheme, outliers, scratch):
    packed = packed_experts(op := Experts(scheme, "ClampedSwiGlu"), np.float16, outliers=outliers)
    mixture = Resident(experts_node(op, packed), packed.arrays)
    for feed in (routed_tokens(packed, tokens) for tokens in (1, 9, 200)):
        step, outputs = enqueued(mixture, dict(packed.arrays), feed, version=SCRATCH_VERSION if scratch else op.version)
        assert step == 0
        assert row_errors(outputs["y"], op.reference(**feed, packed=packed)).max() < 4e-3


@needs_gpu
def test_enqueue_of_attention():
    node, feed = attention_case(Attention("packed", "lengths"), 3, 150, 150)
    step, outputs = enqueued(Resident(node, {}), {}, feed)
    assert step == 0
    np.testing.assert_allclose(outputs["y"], node.op.reference(feed, asdict(node.spec)), atol=1e-2)

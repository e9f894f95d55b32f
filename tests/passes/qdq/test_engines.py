"""TensorRT's real builder takes a native export, in a process that has none of our plugins."""

import subprocess
import sys

import numpy as np
import pytest
from support.graphs import BF16, error, merged_decoder, merged_samples, run, small_decoder
from support.layers import node_model

import mixq_onnx
from mixq_onnx.ops import SCHEMES, Linear
from mixq_onnx.plugins.launch.cases import random_case

BUILD = """
import sys
import tensorrt_rtx as trt

logger = trt.Logger(trt.Logger.ERROR)
for path in sys.argv[1:]:
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    profile = builder.create_optimization_profile()
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(path), parser.get_error(0)
    for value in map(network.get_input, range(network.num_inputs)):
        profile.set_shape(value.name, *([size if d < 0 else d for d in value.shape] for size in (1, 8, 64)))
    config.add_optimization_profile(profile)
    print("bytes", builder.build_serialized_network(network, config).nbytes)
"""


def engine_sizes(paths):
    pytest.importorskip("tensorrt_rtx")
    done = subprocess.run([sys.executable, "-c", BUILD, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [int(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("bytes")]


def export(folder, scheme, *shape):
    case, path = random_case(Linear(scheme), *shape), folder / f"{len(list(folder.iterdir()))}.onnx"
    mixq_onnx.export_native(node_model(case.op, case.packed), path)
    return path


def test_every_scheme_builds_and_its_weights_stay_small_in_the_engine(tmp_path):
    n, k = 2048, 2048
    sizes = engine_sizes([export(tmp_path, scheme, n, k, 32, np.float16) for scheme in SCHEMES])
    for scheme, size in zip(SCHEMES, sizes, strict=True):
        assert 8 * size / (n * k) < (6 if scheme == "w4a16" else 10), scheme


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_other_types_and_sizes_that_fit_no_tile(tmp_path, dtype):
    paths = [export(tmp_path, scheme, 77, 333, 5, dtype, 64) for scheme in SCHEMES]
    assert [size > 77 * 333 / 2 for size in engine_sizes(paths)] == [True] * len(SCHEMES)


def test_a_decoder_with_fused_layers_and_attention(tmp_path):
    result = mixq_onnx.quantize(small_decoder(tmp_path), calib=tmp_path / "calib", fuse_attention=True)
    export = mixq_onnx.export_native(result.model, tmp_path / "native.onnx")
    assert "Fused attention is spelled out" in export.notes[0]
    assert engine_sizes(export.files)[0] > sum(layer.n * layer.k for layer in result.layers)


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_a_merged_decoder_builds_whole_and_its_engine_holds_a_shared_weight_once(scheme, tmp_path):
    width = 2048
    source, feeds = merged_decoder(width, np.float16), merged_samples(width, np.float16)
    result = mixq_onnx.quantize(source, calib=feeds, scheme=scheme, quantize_head=True)
    (file,) = mixq_onnx.export_native(result.model, tmp_path / "native.onnx").files
    assert error(run(result.model, feeds), run(file, feeds)) < 0.03
    assert engine_sizes([file])[0] < 0.8 * file.stat().st_size

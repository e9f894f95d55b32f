"""Running in stages: the same values as one run, in memory that follows neither the model nor the samples."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support.graphs import Builder, K, chain, error, info, run, samples, save_samples, small_decoder

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.data import load_feeds
from mixq_onnx.execution import cpu
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.model import is_lazy
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.walk import drop
from mixq_onnx.graph.widen import widen, widen_in_graph
from mixq_onnx.passes.linear.find import find_layers
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.quantization.calibration import runner
from mixq_onnx.quantization.calibration.float_products import with_float_products
from mixq_onnx.quantization.calibration.runner import StagedRun


class Rows(list):
    add = list.append


@pytest.mark.parametrize("stage_bytes", [1, 60_000, 1 << 30])
def test_collectors_get_each_layers_real_input_however_the_model_is_cut(tmp_path, monkeypatch, stage_bytes):
    monkeypatch.setattr(runner, "STAGE_BYTES", stage_bytes)
    path = small_decoder(tmp_path)
    model = prepare(load_model(path))
    layers = [layer for layer in find_layers(model) if isinstance(layer, Layer)]
    feeds = load_feeds(tmp_path / "calib", model.inputs)
    staged = StagedRun(model, feeds, layers, keep=2)
    seen = {layer.input: rows for group, rows in staged.collect(lambda k: Rows()) for layer in group}

    whole = onnx.load(path)
    whole.graph.output.extend(info(name, None, np.float16) for name in seen)
    assert set(seen) == {layer.input for layer in layers}
    for sample, (logits, *inputs) in enumerate(run(whole, feeds)):
        for rows, expected in zip(seen.values(), inputs, strict=True):
            np.testing.assert_allclose(rows[sample], expected[0], atol=0.03)
        if sample < 2:
            np.testing.assert_allclose(staged.outputs(sample)["logits"], logits, atol=0.03)


def test_a_quantized_model_gives_what_the_stock_runtime_does():
    quantized = mixq_onnx.quantize(chain(1, 256), calib=samples(9, 256), outliers=4).model
    model = prepare(load_model(quantized))
    feeds = load_feeds(samples(5, 256, count=1, seed=2), model.inputs)
    staged = StagedRun(model, feeds, keep=1).run()
    np.testing.assert_allclose(staged.outputs(0)["y0"], run(quantized, feeds)[0][0], atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", [(K,), (0, K), (2, 3, K)])
def test_a_transposed_weight_gives_what_the_stock_runtime_does(shape, dtype):
    b = Builder(dtype)
    flipped = b.op("Transpose", b.weight(K, K))
    b.op("MatMul", b.op("MatMul", "x", flipped), b.op("Transpose", b.weight(K, K), perm=[0, 1]), out="y")
    source, feeds = b.model({"x": None}, {"y": None, b.op("Neg", flipped): None}), samples(*shape, count=1, dtype=dtype)
    model = prepare(load_model(source))
    outputs = StagedRun(model, load_feeds(feeds, model.inputs), keep=1).run().outputs(0)
    assert error(run(source, feeds), [outputs.values()]) < 1e-3


def test_a_sample_that_the_model_rejects_is_named(tmp_path):
    path = small_decoder(tmp_path)
    np.savez(tmp_path / "calib" / "bad.npz", input_ids=np.array([[100]]))
    with pytest.raises(MixQError, match=r"model\.onnx fails on .*bad\.npz.*out of data bounds"):
        mixq_onnx.quantize(path, calib=tmp_path / "calib")


def test_a_driver_without_a_working_provider_leaves_calibration_on_the_cpu_quietly(monkeypatch, capfd):
    if cpu.best_provider() == cpu.CUDA:
        pytest.skip("the CUDA provider works here")
    monkeypatch.setattr(cpu, "has_driver", lambda: True)
    assert cpu.best_provider.__wrapped__() == cpu.CPU
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("scheme", ["w8a8", "w4a8"])
def test_the_products_that_a_gpu_is_given_are_float_and_exact(scheme):
    model = load_model(mixq_onnx.quantize(chain(2, 256), calib=samples(9, 256), scheme=scheme).model)
    changed, feeds = with_float_products(model).to_proto(), samples(5, 256, seed=2)
    assert "MatMulInteger" not in {node.op_type for function in changed.functions for node in function.node}
    np.testing.assert_array_equal(run(changed, feeds), run(model.to_proto(), feeds))


def test_the_weights_that_a_gpu_is_fed_stay_fp16_and_give_the_same_values(tmp_path):
    onnx.save(chain(2, 256, np.float16), tmp_path / "model.onnx", save_as_external_data=True)
    model, (feed,) = widen(load_model(tmp_path / "model.onnx"), [onnx.TensorProto.FLOAT16]), samples(5, 256, count=1)
    expected, graph = run(model.to_proto(), [feed]), model.proto.graph
    lazy = list(filter(is_lazy, graph.initializer))
    drop(graph.initializer, {tensor.name for tensor in lazy})
    graph.initializer.extend(fed := widen_in_graph(model, lazy))
    assert {model.weights.array(tensor).dtype.name for tensor in fed} == {"float16"}
    np.testing.assert_array_equal(run(model.to_proto(), [feed]), expected)


def outlier_columns(result):
    return [tensor.raw_data for tensor in result.model.graph.initializer if "outlier_index" in tensor.name]


@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a16"])
def test_the_gpu_gives_the_columns_and_the_error_of_the_cpu(tmp_path, monkeypatch, scheme):
    if cpu.best_provider() != cpu.CUDA:
        pytest.skip("needs ONNX Runtime's CUDA provider")
    options = {"model": small_decoder(tmp_path), "calib": tmp_path / "calib", "scheme": scheme, "outliers": 3}
    on_gpu = mixq_onnx.quantize(**options)
    monkeypatch.setattr(runner, "best_provider", lambda: cpu.CPU)
    on_cpu = mixq_onnx.quantize(**options)
    assert on_gpu.layers == on_cpu.layers
    assert outlier_columns(on_gpu) == outlier_columns(on_cpu)
    # With so few tokens, a change in the last digits of the activations moves this by up to 3 dB.
    assert on_gpu.outputs["logits"].snr_db == pytest.approx(on_cpu.outputs["logits"].snr_db, abs=3)


def peak_bytes(model, data, stage_bytes):
    """Of a fresh process. VmHWM starts anew at exec, which ru_maxrss doesn't."""
    code = (
        "import sys, mixq_onnx; from mixq_onnx.quantization.calibration import calibrate, runner;"
        f"runner.STAGE_BYTES, calibrate._STAGE_BYTES = {stage_bytes}, {stage_bytes // 4};"
        "mixq_onnx.quantize(sys.argv[1], sys.argv[1] + '.out', calib=sys.argv[2]);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    return 1024 * int(subprocess.run([sys.executable, "-c", code, model, data], capture_output=True, check=True).stdout)


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads Linux's peak memory")
def test_memory_follows_neither_the_models_size_nor_the_samples(tmp_path):
    for name, layers in (("short", 3), ("long", 48)):  # 4 MiB a layer
        onnx.save(chain(layers, 1024), tmp_path / name, "protobuf")
    few, many = (save_samples(tmp_path / str(n), samples(256, 1024, count=n)) for n in (8, 80))  # 1 MiB a sample
    base = peak_bytes(tmp_path / "short", few, 5 << 20)
    assert peak_bytes(tmp_path / "short", many, 5 << 20) < 1.15 * base
    assert peak_bytes(tmp_path / "long", save_samples(tmp_path / "one", samples(8, 1024)), 5 << 20) < 1.15 * base

"""Quantized models in ONNX Runtime's CUDA provider, on the real kernels."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
from support.attention_cases import SOME_OPS, attention_case, model_of
from support.flows import in_control_flow
from support.gpu import assert_matches, needs_gpu, skip_unless
from support.graphs import Builder, chain, samples, small_decoder
from support.layers import node_model
from support.runs import cached_decoder

import mixq_onnx
from mixq_onnx.execution.cpu import CUDA, open_session
from mixq_onnx.execution.cuda import measured_session
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.runs import RUN_PREFIX
from mixq_onnx.graph.widen import widened
from mixq_onnx.models.benchmarks.sessions import bound
from mixq_onnx.models.encoder import Encoder
from mixq_onnx.ops import Linear
from mixq_onnx.plugins.launch.cases import random_case
from mixq_onnx.plugins.launch.driver import used_bytes
from mixq_onnx.plugins.launch.layer import LayerSpec

pytestmark = needs_gpu

W8A8 = Linear("w8a8")
LINEAR_OPS = [op for op in Linear.variants() if not (op.rotated or op.counted or op.heads)]
SQUARE = random_case(W8A8, 256, 256, 16)


def check(session, case, feed):
    outputs = dict(zip(case.op.outputs, session.run(None, widened(feed)), strict=True))
    rows = feed["x"].size // feed["x"].shape[-1]
    assert_matches(case, feed, outputs, weight_only=rows <= LayerSpec.of(case.op, case.packed).weight_only_rows)


def square_model():
    return node_model(W8A8, SQUARE.packed)


@pytest.mark.parametrize("op", LINEAR_OPS, ids=lambda op: op.name)
def test_every_linear_op(op):
    skip_unless(89 if op.rows and op.rows.name == "e4m3" else 80)
    case = random_case(op, 200, 320, 16)
    session = mixq_onnx.session(node_model(op, case.packed))
    assert isinstance(session, ort.InferenceSession)
    for shape in [(1, 2), (3, 90), (2, 0)]:
        check(session, case, case.feed(*shape))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_other_float_types(dtype):
    case = random_case(W8A8, 200, 320, 0, dtype)
    session = measured_session(load_model(node_model(W8A8, case.packed)))
    for rows in (2, 270):
        check(session, case, case.feed(1, rows))


@pytest.mark.parametrize("op", SOME_OPS, ids=lambda op: op.name)
def test_every_attention_op(op):
    node, feed = attention_case(op, 3, 150, 150, causal=1)
    (y,) = mixq_onnx.session(model_of(node, feed)).run(None, feed)
    np.testing.assert_allclose(y, op.reference(feed, asdict(node.spec)), atol=0.08 if op.int8 else 0.01)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("batch", "tokens", "cached"), [(3, 1, 700), (2, 150, 0), (1, 40, 90)])
def test_grouped_queries_give_what_onnx_runtimes_own_kernel_gives(batch, tokens, cached, in_place, tmp_path, caplog):
    skip_unless(90, exactly=True)
    decoder, path = cached_decoder(tmp_path)
    feed = decoder.feed(batch, tokens, cached)
    shared = decoder.in_place if in_place else {}
    if not in_place:
        feed |= {name: feed[name][:, :, :cached].copy() for name in decoder.in_place.values()}
    sessions = mixq_onnx.session(path), ort.InferenceSession(path, mixq_onnx.session_options(path), [CUDA])
    assert "load a folder from `mixq build`" in caplog.text
    ours = [node.op_type for part in sessions[0].get_provider_graph_assignment_info() for node in part.get_nodes()]
    assert ("GroupQueryAttention" in ours, sum(op_type.startswith(RUN_PREFIX) for op_type in ours)) == (False, 1)
    results = []
    for session in sessions:
        session.run_with_iobinding(binding := bound(session, feed, shared))
        binding.synchronize_outputs()
        results.append(binding.copy_outputs_to_cpu())
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.03 * np.abs(theirs).max(), strict=True)


@pytest.mark.parametrize("rows", [2, 270])
def test_a_cuda_graph_reads_the_bound_input_again(rows):
    session = mixq_onnx.session(square_model(), provider_options={"enable_cuda_graph": 1})
    x, binding = ort.OrtValue.ortvalue_from_numpy(SQUARE.inputs(1, rows), "cuda"), session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_output("y", "cuda")
    for seed in range(6):
        x.update_inplace(feed := SQUARE.inputs(1, rows, seed=seed))
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        assert_matches(SQUARE, {"x": feed}, {"y": binding.copy_outputs_to_cpu()[0]}, weight_only=rows == 2)


def test_a_model_without_padding_replays_as_a_cuda_graph_whatever_the_mask(tmp_path):
    encoder = Encoder(2, 128, 2)
    path = tmp_path / "model.onnx"
    mixq_onnx.quantize(encoder.models()[0], path, calib=[encoder.feed(1, 128, seed=1)], remove_padding=True)
    session, on_cpu = mixq_onnx.session(path, provider_options={"enable_cuda_graph": 1}), open_session(path)
    feed, binding = encoder.feed(8, 70), session.io_binding()
    held = {name: ort.OrtValue.ortvalue_from_numpy(array, "cuda") for name, array in feed.items()}
    for name, value in held.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("last_hidden_state", "cuda")
    for seed, share in enumerate([0.5, 0.5, 0.5, 0.5, 1, 0.05, 0, 0.9]):
        feed["attention_mask"] = (np.random.default_rng(seed).random((8, 70)) < share).astype(np.int64)
        held["attention_mask"].update_inplace(feed["attention_mask"])
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        np.testing.assert_allclose(binding.copy_outputs_to_cpu()[0], on_cpu.run(None, feed)[0], atol=0.06)


def test_threads_share_sessions_of_different_models():
    cases = [SQUARE, random_case(W8A8, 512, 320, 8), SQUARE]
    sessions = [mixq_onnx.session(node_model(W8A8, case.packed)) for case in cases]
    work = [
        (session, case.feed(1, rows)) for session, case in zip(sessions, cases, strict=True) for rows in (1, 9, 700)
    ]
    alone = [session.run(None, feed)[0] for session, feed in work]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda item: item[0].run(None, item[1])[0], work * 40))
    for actual, expected in zip(together, alone * 40, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("again", [False, True])
def test_nodes_inside_if_and_loop(again):
    expected = x = SQUARE.inputs(1, 40)
    layer = mixq_onnx.session(square_model())
    for _ in range(3 + again):
        (expected,) = layer.run(None, {"x": expected})
    feed = {"x": x, "count": np.array(3), "again": np.array(again)}
    np.testing.assert_array_equal(mixq_onnx.session(in_control_flow(SQUARE)).run(None, feed)[0], expected)


def test_freeing_a_session_frees_its_memory(worker_id):
    if worker_id != "master":
        pytest.skip("measures the whole GPU's memory, so it needs a run without -n")
    case, left = random_case(W8A8, 4096, 4096, 16), []
    model, feed = node_model(W8A8, case.packed), case.feed(1, 2000)
    for _ in range(4):
        session = mixq_onnx.session(model)
        session.run(None, feed)
        held = used_bytes()
        del session
        gc.collect()
        left.append(used_bytes())
    assert held - left[-1] >= 4096**2
    assert left[-1] == left[1]


def test_a_session_that_the_caller_makes():
    options = mixq_onnx.session_options(square_model())
    session = ort.InferenceSession(square_model().SerializeToString(), options, [CUDA])
    check(session, SQUARE, SQUARE.feed(1, 2))
    other = node_model(W8A8, random_case(W8A8, 64, 256, 16).packed)
    with pytest.raises(Exception, match="has no kernel for"):
        ort.InferenceSession(other.SerializeToString(), options, [CUDA])


def test_a_built_folder_runs_on_its_own_gpu(tmp_path, capfd):
    mixq_onnx.build(square_model(), tmp_path, runtime="onnxruntime", tune=False)
    check(mixq_onnx.session(tmp_path), SQUARE, SQUARE.feed(2, 100))
    assert "runs their PTX" not in capfd.readouterr().err


def test_heavy_nodes_on_the_cpu_are_reported(caplog):
    b = Builder(np.float32)
    b.op("Det", b.linear("x", 64, 64), out="y")
    model = mixq_onnx.quantize(b.model({"x": [64, 64]}, {"y": []}), calib=samples(64, 64)).model
    mixq_onnx.session(model)
    assert "these nodes run on the CPU, for want of a CUDA kernel: 1 Det" in caplog.text


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"fuse_attention": True}], ids=str)
def test_comparing_a_decoder(options, tmp_path):
    source = small_decoder(tmp_path)
    quantized = mixq_onnx.quantize(source, calib=tmp_path / "calib", **options).model
    (output,) = mixq_onnx.compare(source, quantized, tmp_path / "eval", backend="cuda").outputs.values()
    assert 0.999 <= output.cosine < 1


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_comparing_other_float_types(dtype):
    source, feeds = chain(dtype=dtype), samples(40, 64, dtype=dtype)
    quantized = mixq_onnx.quantize(source, calib=feeds).model
    (output,) = mixq_onnx.compare(source, quantized, feeds, backend="cuda").outputs.values()
    assert 0.999 <= output.cosine < 1

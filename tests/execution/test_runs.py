"""Runs of nodes on a GPU. Each must give the very bits that its nodes give one by one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from support.checkpoints import SENTENCES, TEXT_SIZES, save_checkpoint
from support.gpu import needs_gpu, skip_unless
from support.runs import DYNAMIC, SQUARE, blocks, cached_decoder, packed_encoder, tokens

import mixq_onnx
from mixq_onnx.execution.cpu import CUDA
from mixq_onnx.execution.cuda import measured_session
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.runs import RUN_PREFIX
from mixq_onnx.models.benchmarks.sessions import bound
from mixq_onnx.models.encoder import Encoder
from mixq_onnx.plugins.launch.driver import used_bytes

pytestmark = needs_gpu

SHAPES = [(1, 128), (1, 127), (3, 50), (1, 1), (2, 0), (40, 128), (39, 127), (1, 128), (1, 5), (2, 64), (300, 100)]


def op_types_in(session):
    return [node.op_type for part in session.get_provider_graph_assignment_info() for node in part.get_nodes()]


def both_forms(model, **provider_options):
    together = mixq_onnx.session(model, provider_options=provider_options)
    assert sum(op_type.startswith(RUN_PREFIX) for op_type in op_types_in(together)) == 1
    return together, measured_session(load_model(model), node_by_node=True)


def assert_equal(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert np.isfinite(theirs).all()
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("first", [SQUARE, DYNAMIC], ids=lambda case: case.op.name)
def test_shapes_and_values_change_on_every_call(first):
    together, apart = both_forms(blocks(12, first))
    for seed, shape in enumerate(SHAPES * 2):
        assert_equal(together.run(None, feed := tokens(*shape, seed)), apart.run(None, feed))


def test_packing_and_the_count_of_tokens_stay_inside_a_run():
    together, apart = both_forms(packed_encoder())
    for seed, (batch, length) in enumerate([(1, 128), (8, 70), (8, 70), (40, 127), (3, 5), (1, 127)]):
        feed = Encoder.feed(batch, length, seed, padded=batch > 1)
        assert_equal(together.run(None, feed), apart.run(None, feed))


def test_spare_rows_change_no_result_of_a_model_with_rope(tmp_path):
    sizes = TEXT_SIZES | {"num_hidden_layers": 2, "hidden_size": 128, "cls_token_id": 1, "sep_token_id": 2}
    save_checkpoint(tmp_path, "ModernBertModel", **sizes)
    (text := tmp_path / "text.txt").write_text("\n".join(SENTENCES))
    for options in ({}, {"remove_padding": True}):
        together, apart = both_forms(mixq_onnx.quantize(tmp_path, calib=text, dtype="fp16", **options).model)
        for seed, (batch, length) in enumerate([(1, 128), (1, 70), (3, 50), (1, 17), (7, 131), (2, 33)]):
            feed = Encoder.feed(batch, length, seed, padded=batch > 1)
            feed["input_ids"] %= sizes["vocab_size"]
            assert_equal(together.run(None, feed), apart.run(None, feed))


def test_a_graph_is_updated_while_its_last_launch_still_waits():
    together, apart = both_forms(blocks(12))
    options, feeds = ort.RunOptions(), [tokens(100, 100 + seed, seed) for seed in range(8)]
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    bindings = [bound(together, feed, {}) for feed in feeds]
    for binding in bindings:
        together.run_with_iobinding(binding, options)
    for binding, feed in zip(bindings, feeds, strict=True):
        binding.synchronize_outputs()
        assert_equal(binding.copy_outputs_to_cpu(), apart.run(None, feed))


def test_more_threads_than_lanes_share_a_session():
    together, apart = both_forms(blocks(12))
    feeds = [tokens(*shape, seed) for seed, shape in enumerate(SHAPES[:-1])]
    alone = [apart.run(None, feed) for feed in feeds]
    with ThreadPoolExecutor(12) as pool:
        for actual, expected in zip(
            pool.map(lambda feed: together.run(None, feed), feeds * 30), alone * 30, strict=True
        ):
            assert_equal(actual, expected)


def test_onnx_runtime_captures_a_run():
    together, apart = both_forms(blocks(12), enable_cuda_graph=1)
    x, binding = ort.OrtValue.ortvalue_from_numpy(tokens(2, 64)["x"], "cuda"), together.io_binding()
    binding.bind_ortvalue_input("x", x)
    for output in together.get_outputs():
        binding.bind_output(output.name, "cuda")
    for seed in range(6):
        x.update_inplace((feed := tokens(2, 64, seed))["x"])
        binding.synchronize_inputs()
        together.run_with_iobinding(binding)
        assert_equal(binding.copy_outputs_to_cpu(), apart.run(None, feed))


def test_a_decoder_generates_into_its_caches_in_place(tmp_path):
    skip_unless(90, exactly=True)
    decoder, path = cached_decoder(tmp_path)
    results = []
    for session in both_forms(path):
        binding, steps = bound(session, decoder.feed(2, 1, 40), decoder.in_place), []
        for length in range(30, 41):
            binding.bind_cpu_input("input_ids", np.array([[length], [2 * length]]))
            binding.bind_cpu_input("last_positions", np.array([length - 1, length - 9], np.int32))
            binding.bind_cpu_input("total_length", np.array(length, np.int32))
            binding.synchronize_inputs()
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            steps += binding.copy_outputs_to_cpu()
        results.append(steps)
    assert_equal(*results)


def test_a_built_folder_keeps_its_run_however_it_is_opened(tmp_path):
    mixq_onnx.build(model := blocks(12), tmp_path, runtime="onnxruntime", tune=False)
    (_, apart), file = both_forms(model), tmp_path / "model.onnx"
    options = mixq_onnx.session_options(tmp_path)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for session in (mixq_onnx.session(tmp_path), mixq_onnx.session(file), ort.InferenceSession(file, options, [CUDA])):
        assert [op_type.startswith(RUN_PREFIX) for op_type in op_types_in(session)] == [True]
        for shape in SHAPES[:4]:
            assert_equal(session.run(None, tokens(*shape)), apart.run(None, tokens(*shape)))


def test_new_shapes_take_no_more_memory(worker_id):
    if worker_id != "master":
        pytest.skip("measures the whole GPU's memory, so it needs a run without -n")
    session, held = mixq_onnx.session(blocks(12)), []
    for start in (2000, 1999, 1998):
        for rows in range(start, 0, -3):
            session.run(None, tokens(1, rows))
        held.append(used_bytes())
    assert held[2] - held[1] <= 4 << 20

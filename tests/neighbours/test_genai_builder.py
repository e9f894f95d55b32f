"""Tiny checkpoints through ONNX Runtime GenAI's builder for CUDA, and then quantized and run with no GPU."""

import numpy as np
import pytest
import torch
from support.decoders import FAMILIES, WINDOW, source_of
from support.graphs import error, op_types

import mixq_onnx
from mixq_onnx.data.caches import cache_sizes
from mixq_onnx.data.filling import CacheSize
from mixq_onnx.data.settings import Settings
from mixq_onnx.execution.cpu import open_session
from mixq_onnx.graph.load import load_model

LENGTHS, STEPS = (12, 3, 8), 4


def logits_of(path, sequences):
    """Run prompts of uneven lengths in a batch, and then single tokens. Return each sequence's real logits."""
    session, sizes = open_session(path), cache_sizes(load_model(path), Settings())
    caches = {name: np.zeros((len(LENGTHS), 1, rows, size), np.float16) for name, (size, rows) in sizes.items()}
    names, results = [output.name for output in session.get_outputs()], [[] for _ in LENGTHS]
    for step in range(STEPS + 1):
        mask = np.arange(max(LENGTHS) + step) < np.add(LENGTHS, step)[:, None]
        ids = sequences[range(len(LENGTHS)), np.add(LENGTHS, step - 1), None] if step else sequences[:, : max(LENGTHS)]
        feed = {"input_ids": ids, "attention_mask": mask.astype(np.int64), **caches}
        outputs = dict(zip(names, session.run(None, feed), strict=True))
        caches = {name: outputs[name.replace("past_key_values", "present")] for name in caches}
        for own, logits, length in zip(results, outputs["logits"], LENGTHS, strict=True):
            own.extend(logits[:length])
    return np.concatenate(results).astype(np.float32)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_and_its_quantized_form_follow_pytorch_past_the_window(family, tmp_path):
    (model, folder), text = source_of(tmp_path, family, "builder"), tmp_path / "text.txt"
    sequences = np.random.default_rng(0).integers(4, 14, (len(LENGTHS), max(LENGTHS) + STEPS))
    with torch.no_grad():
        whole = model(torch.from_numpy(sequences)).logits.numpy()
    expected = np.concatenate([logits[: length + STEPS] for logits, length in zip(whole, LENGTHS, strict=True)])
    assert error([[expected]], [[logits_of(folder / "model.onnx", sequences)]]) < 0.01

    result = mixq_onnx.quantize(folder, f"{tmp_path}/out/", calib=text)
    assert (result.probes > 0, op_types(result.model).count("GroupQueryAttention")) == (True, 2)
    assert error([[expected]], [[logits_of(tmp_path / "out/model.onnx", sequences)]]) < 0.08
    assert mixq_onnx.compare(folder, tmp_path / "out", text).outputs["logits"].kl < 0.002
    if "sliding_window_cache" in str(load_model(folder / "model.onnx").proto.graph.node):
        assert cache_sizes(load_model(folder / "model.onnx"), Settings())["past_key_values.0.key"] == CacheSize(
            32, WINDOW
        )


@pytest.mark.parametrize(("family", "cache"), [("Qwen3", "float"), ("Mistral", "int8")])
def test_a_paged_export_is_quantized_and_compared(family, cache, tmp_path):
    (_, folder), text = source_of(tmp_path, family, "paged"), tmp_path / "text.txt"
    result = mixq_onnx.quantize(folder, f"{tmp_path}/out/", calib=text, cache=cache)
    assert (result.probes > 0, op_types(result.model).count("PagedAttention"), result.outside) == (True, 2, ())
    assert mixq_onnx.compare(folder, tmp_path / "out", text).outputs["logits"].kl < 0.002


def test_a_budget_is_met_in_the_builders_opset(tmp_path):
    (_, folder), text = source_of(tmp_path, "Llama", "builder"), tmp_path / "text.txt"
    mixq_onnx.quantize(folder, f"{tmp_path}/out/", calib=text, cache="int8", max_kl=0.01)
    assert mixq_onnx.compare(folder, tmp_path / "out", text).outputs["logits"].kl < 0.01

"""What is reported and remembered of a checkpoint that was exported."""

from pathlib import Path

import pytest
import torch
import transformers
from support.command import run_mixq

import mixq_onnx
from mixq_onnx.cli.summary import size
from mixq_onnx.sources.pairs import locate_pair
from mixq_onnx.sources.request import Request

TASK = "feature-extraction"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Return a bf16 classifier, which is exported without its head only if a task says so."""
    folder = tmp_path_factory.mktemp("sizes") / "checkpoint"
    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 512, "max_position_embeddings": 64}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).to(torch.bfloat16).save_pretrained(folder)
    return folder


def test_sizes_are_against_the_checkpoint_and_the_task_is_remembered(checkpoint, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MIXQ_CACHE_DIR", str(tmp_path / "cache"))
    stored = Path(checkpoint, "model.safetensors").stat().st_size
    result = mixq_onnx.quantize(checkpoint, tmp_path / "out", scheme="w8a16", task=TASK)
    assert result.source_bytes == result.graphs["model.onnx"].source_bytes == stored
    assert result.output_bytes > stored / 2

    summary = run_mixq(capsys, "quantize", checkpoint, "-o", tmp_path / "out", "--scheme", "w8a16", "--task", TASK).out
    assert f"Size: {size(stored)} -> {size(result.output_bytes)} ({result.output_bytes / stored:.2f} of" in summary
    assert f"is stored in {size(stored)}" in " ".join(
        run_mixq(capsys, "inspect", checkpoint, "--task", TASK).out.split()
    )

    feeds = [{name: [[1, 1, 1]] for name in (value.name for value in result.model.graph.input)}]
    comparison = mixq_onnx.compare(checkpoint, tmp_path / "out", feeds)
    assert ("last_hidden_state" in comparison.outputs, comparison.source_bytes) == (True, stored)
    export = locate_pair(checkpoint, tmp_path / "out", Request())[0].graphs["model.onnx"]
    assert locate_pair(export.parent, tmp_path / "out", Request())[0].graphs["model.onnx"] == export

"""The options of `mixq quantize`, and the other commands on what it writes."""

import onnx
import pytest
from support.attending import Net, attention_nodes, feed
from support.command import run_mixq
from support.graphs import op_types, save_samples


@pytest.fixture
def quantize(tmp_path, capsys, monkeypatch):
    """On a model with two blocks, of which the first is declined."""
    b = Net()
    y = b.layer(b.attention(before=lambda scores: b.op("Relu", scores)), b.bias(b.keys()))
    monkeypatch.chdir(tmp_path)
    onnx.save(b.finish(y), "in.onnx")
    save_samples(tmp_path / "data", [feed(seed=seed) for seed in (1, 2)])
    return lambda *flags: run_mixq(capsys, "quantize", "in.onnx", "-o", "out.onnx", *flags)


def test_without_data_only_attention_is_fused(quantize):
    outcome = quantize("--fuse-attention")
    assert outcome.code == 0
    assert "No layer was quantized" in outcome.out
    assert "fused 1 of 2 blocks (1 MixQAttentionPackedBias)" in outcome.out
    assert "Declined 1, a Relu stands between Q.K and its Softmax" in outcome.out
    assert not any(op.startswith("MixQLinear") for op in op_types(onnx.load("out.onnx")))


def test_scheme_none_measures_the_error(quantize):
    outcome = quantize("--scheme", "none", "--attention", "int8", "--calib", "data")
    assert "No layer was quantized" in outcome.out
    assert "Error against the source on 2" in outcome.out


def test_attention_is_fused_only_on_request(quantize):
    assert "Attention" not in quantize("--calib", "data").out
    assert not attention_nodes(onnx.load("out.onnx"))


def test_the_products_of_a_fused_block_are_not_listed_as_skipped(quantize):
    assert "Skipped 4, neither input" in quantize("--calib", "data").out
    assert "Skipped 2, neither input" in quantize("--calib", "data", "--fuse-attention").out


@pytest.mark.parametrize("data", [(), ("--calib", "data")])
@pytest.mark.parametrize("flags", [("--fuse-attention",), ("--attention", "int8"), ("--remove-padding",)])
def test_the_other_commands_take_the_result(quantize, capsys, tmp_path, flags, data):
    assert quantize(*flags, *data).code == 0
    written = (tmp_path / "out.onnx").read_bytes()
    assert "MixQAttention" in run_mixq(capsys, "inspect", "out.onnx").out
    assert run_mixq(capsys, "compare", "in.onnx", "out.onnx", "--data", "data", *["--layers"] * bool(data)).code == 0
    quantize(*flags, *data)
    assert (tmp_path / "out.onnx").read_bytes() == written


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--scheme", "none"], "nothing to do without --fuse-attention"),
        (["--scheme", "none", "--fuse-attention", "--outliers", "0"], "--outliers can't go with it"),
        (["--fuse-attention", "--outliers", "8"], "pass --calib"),
        (["--attention", "int8", "--remove-padding"], "can't go with --remove-padding"),
        (["--attention", "int4"], "int4"),
    ],
)
def test_bad_options(quantize, tmp_path, flags, message):
    outcome = quantize(*flags)
    assert outcome.code == 2
    assert message in " ".join(outcome.err.split())
    assert not (tmp_path / "out.onnx").exists()

"""The check against the source, shown rewrites that were made wrong on purpose."""

import numpy as np
import pytest
from onnx import helper
from support.attending import MASK, TOKENS, WIDTH, Net, feed, fused
from support.graphs import Builder, error, info, op_types, run

import mixq_onnx
from mixq_onnx import MixQError, pipeline
from mixq_onnx.data.inputs import Input
from mixq_onnx.execution.verification import float_form, verifier
from mixq_onnx.execution.verification.input_uses import InputUses
from mixq_onnx.execution.verification.probes import Probes
from mixq_onnx.passes.attention import lower
from mixq_onnx.passes.attention.masks import Mask
from mixq_onnx.passes.padding.leaks import Leaks
from mixq_onnx.quantization import quantizer

LAYERS = {"scheme": "w8a16", "quantize_head": True}


@pytest.fixture(params=["whole", "thinned"])
def _any_size(request, monkeypatch):
    """Also treat the model as a large one."""
    if request.param == "thinned":
        monkeypatch.setattr(float_form, "MOST_WEIGHTS", 1)
        monkeypatch.setattr(verifier, "_LOADED_WHOLE", 1)


def encoder(head=lambda b, x: x, dtype=np.float32):
    b = Net(dtype)
    x = b.op("Add", "x", b.op("Gather", b.weight(300, WIDTH), b.count(b.size("x", 1))))
    bias = b.bias(b.keys())
    return b.finish(head(b, b.layer(b.layer(x, bias), bias)), shape=[None] * 3)


def spoil(monkeypatch, module, name, change):
    """Make a step change its model, the first thing that it returns."""
    step = getattr(module, name)

    def spoiled(*arguments):
        result = step(*arguments)
        change(result[0].proto.graph)
        return result

    monkeypatch.setattr(module, name, spoiled)


def large_epsilon(graph):
    for attribute in (a for node in graph.node for a in node.attribute if a.name == "epsilon"):
        attribute.f = 1.0


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("options", [{"remove_padding": True}, {"attention": "int8"}, {"dtype": "fp16"}], ids=str)
def test_no_quantizing_error_is_blamed_on_a_rewrite(options):
    result = mixq_onnx.quantize(encoder(), calib=[feed()], scheme="w4a8", outliers=0, **options)
    assert result.probes == 4
    assert not [note for note in result.notes if "left out" in note]
    assert result.fusions.norms


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.breaks_a_rewrite
def test_a_wrong_fusion_is_left_out_and_attention_stays(monkeypatch, dtype):
    spoil(monkeypatch, pipeline, "fuse", large_epsilon)
    result = fused(encoder(dtype=dtype), [feed(MASK[:5], dtype)], 0.03, **LAYERS)
    assert result.fusions.norms == 0
    assert [block.op_type for block in result.attention] == ["MixQAttentionPackedBias"] * 2
    assert result.notes[-1].startswith("Fusion is left out, since it failed the check against the source: output")


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize(("token", "padding"), [(0, "left"), (-1, "right")])
@pytest.mark.breaks_a_rewrite
def test_padding_stays_if_a_proof_overlooks_its_reader(monkeypatch, token, padding):
    monkeypatch.setattr(Leaks, "check", lambda self, zeroed: None)
    result = fused(encoder(lambda b, x: b.op("Gather", x, b.ints([token]), axis=1)), remove_padding=True)
    assert [block.op_type for block in result.attention] == ["MixQAttentionPackedBias"] * 2
    (note,) = result.notes
    assert note.startswith("--remove-padding is left out")
    assert note.endswith(f"padded on the {padding}")


@pytest.mark.breaks_a_rewrite
def test_attention_that_loses_its_mask_is_left_out_or_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(lower, "mask_of", lambda *_, **__: Mask())
    result = fused(encoder(), tolerance=0.03, **LAYERS)
    assert "Softmax" in op_types(result.model)
    assert all(not block.op_type and "failed the check" in block.reason for block in result.attention)
    with pytest.raises(MixQError, match=r"no attention to fuse \(it failed the check against the source"):
        mixq_onnx.quantize(encoder(), tmp_path / "out.onnx", fuse_attention=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize(("op_type", "fault"), [("Sigmoid", "is off by"), ("Not", "ONNX Runtime can't load it")])
@pytest.mark.breaks_a_rewrite
def test_a_result_that_is_wrong_with_no_rewrite_is_refused(monkeypatch, tmp_path, op_type, fault):
    def change(graph):
        next(node for node in graph.node if node.op_type == "Tanh").op_type = op_type

    spoil(monkeypatch, quantizer, "replace_layers", change)
    with pytest.raises(MixQError, match=f"doesn't match its source, so nothing was written: .*{fault}"):
        mixq_onnx.quantize(encoder(), tmp_path / "out.onnx", **LAYERS)
    assert not list(tmp_path.iterdir())


def test_a_source_that_magnifies_rounding_raises_no_alarm():
    b = Net()
    source = b.finish(b.op("Sin", b.op("Mul", b.layer("x", b.bias(b.keys())), b.scalar(1e5))))
    result = mixq_onnx.quantize(source, fuse_attention=True)
    assert error(run(source, [feed()]), run(result.model, [feed()])) > 0.003
    assert (result.probes, result.notes) == (4, ())


def test_a_source_that_takes_no_probe_gets_a_note():
    b = Builder()
    source = b.model({"x": [9, 48]}, {b.op("Mystery", b.linear("x"), domain="custom"): [9, 40]})
    source.opset_import.append(helper.make_opsetid("custom", 1))
    result = mixq_onnx.quantize(source, **LAYERS)
    assert result.probes == 0
    assert result.notes[-1].startswith("The result was not checked on probes")


def test_a_model_that_takes_less_than_it_declares_is_probed_at_its_samples_shapes():
    b = Builder()
    source = b.model({"x": ["rows", 48]}, {b.op("Add", b.linear("x"), b.weight(13, 40)): [13, 40]})
    result = mixq_onnx.quantize(source, calib=[{"x": b.values(13, 48)}], quantize_head=True)
    assert result.probes == 4


def probes_of(*inputs, right_padded=False):
    probes = Probes([Input.of(value) for value in inputs], None, (), InputUses(), right_padded=right_padded)
    return [next(probes.attempts(form)).feed for form in probes.forms()]


def test_probes_vary_in_size_and_padding():
    inputs = info("input_ids", TOKENS, np.int64), info("attention_mask", TOKENS, np.int64)
    right, left, holes, whole = masks = [probe["attention_mask"] for probe in probes_of(*inputs)]
    assert [len(set(sizes)) for sizes in zip(*(mask.shape for mask in masks), strict=True)] == [3, 4]
    assert [set(np.diff(mask).flat) for mask in (right, left, holes)] == [{0, -1}, {0, 1}, {-1, 0, 1}]
    assert whole.all()
    assert all(np.diff(probe["attention_mask"]).max() == 0 for probe in probes_of(*inputs, right_padded=True))


def test_the_mask_of_a_probe_covers_its_cache():
    mask, cache = info("attention_mask", ["batch", "total"], np.int64), info("past.0", ["batch", 2, "past", 8])
    probes = probes_of(mask, cache, info("input_ids", TOKENS, np.int64))
    assert {probe["past.0"].shape[2] for probe in probes} == {0, 4, 6}
    assert all(p["attention_mask"].shape[1] == p["past.0"].shape[2] + p["input_ids"].shape[1] for p in probes)

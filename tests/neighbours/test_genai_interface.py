"""Every road gives a decoder the form for GenAI, which then generates with it on the CPU."""

import json
import shutil

import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx import TensorProto
from support.checkpoints import save_checkpoint
from support.command import run_mixq
from support.decoders import SIZES, TOLERANCE, for_cpu, quantized, source_of, worst_error
from support.graphs import op_types

import mixq_onnx
from mixq_onnx.execution.cuda import for_kernels
from mixq_onnx.graph.load import load_model
from mixq_onnx.passes.generation import caches
from mixq_onnx.passes.normalize import expand

ON_HOPPER = {"runtime": "onnxruntime", "architectures": [90]}
GRAPHS_ON = [{"cuda": {"enable_cuda_graph": "1"}}]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return quantized(tmp_path_factory.mktemp("llama"), "Llama", "checkpoint", quantize_head=True)[1]


def decoder_of(folder):
    return json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]


def cache_types(folder):
    inputs = load_model(folder / "model.onnx").inputs
    return {value.type.tensor_type.elem_type for value in inputs if "past_" in value.name}


@pytest.mark.parametrize(
    ("family", "road", "attention"),
    [
        ("Qwen3", "checkpoint", {"RotaryNormed"}),
        ("Gemma3", "checkpoint", {"RotaryNormedWindowed", "RotaryNormed"}),
        ("Phi3", "checkpoint", {"RotaryPositioned"}),
        ("Phi3", "builder", {"RotaryPositioned"}),
        ("Llama", "pruned", {"Rotary"}),
    ],
)
def test_genai_follows_pytorch_from_uneven_prompts(family, road, attention, tmp_path):
    pytest.importorskip("onnxruntime_genai")
    model, folder = quantized(tmp_path, family, road, quantize_head=True)
    made = []

    def spelled_out(converted):
        made.extend(op_types(for_kernels(converted, [90])[0].proto))
        return expand.for_cpu(converted)

    assert worst_error(for_cpu(folder, spelled_out), model) < TOLERANCE
    assert {name.removeprefix("MixQAttentionCached") for name in made if "Attention" in name} == attention
    assert {name for name in made if "MixQ" not in name} <= {"Constant", "Shape", "Gather", "Squeeze", "Cast"}


def test_learned_positions_stay_an_input(tmp_path):
    pytest.importorskip("onnxruntime_genai")
    sizes = {name: size for name, size in SIZES.items() if name not in ("head_dim", "num_key_value_heads")}
    model = save_checkpoint(tmp_path / "checkpoint", "GPT2LMHeadModel", **sizes)
    mixq_onnx.quantize(tmp_path / "checkpoint", f"{tmp_path}/out/", scheme="w8a16")
    assert worst_error(for_cpu(tmp_path / "out"), model) < 0.06
    assert "position_ids" in decoder_of(tmp_path / "cpu")["inputs"]


def test_a_build_has_a_16_bit_cache_and_cuda_graphs(llama, tmp_path, capsys):
    assert run_mixq(capsys, "build", llama, "-o", tmp_path, "--runtime", "onnxruntime", "--arch", "90").code == 0
    runs = [op_type for op_type in op_types(onnx.load(tmp_path / "model.onnx")) if op_type.startswith("RunOfMixQ")]
    assert len(runs) == 2  # The second waits until the lengths that the first has counted are checked.
    assert (cache_types(llama), cache_types(tmp_path)) == ({TensorProto.FLOAT}, {TensorProto.FLOAT16})
    decoder = decoder_of(tmp_path)
    assert decoder["inputs"].keys() == {"input_ids", "attention_mask", "past_key_names", "past_value_names"}
    assert decoder["session_options"]["provider_options"] == GRAPHS_ON
    assert mixq_onnx.build(llama, tmp_path, **ON_HOPPER).outside == ()
    assert not mixq_onnx.build(llama, tmp_path, genai=False, **ON_HOPPER).genai
    assert cache_types(tmp_path) == {TensorProto.FLOAT}


@pytest.mark.parametrize("road", ["builder", "paged"])
def test_a_builders_folder_gets_cuda_graphs_and_only_the_last_logits(road, tmp_path):
    _, folder = quantized(tmp_path, "Llama", road)
    for genai, expected in ((None, True), (False, False)):
        mixq_onnx.build(folder, built := tmp_path / "built", genai=genai, **ON_HOPPER)
        decoder, (logits, *_) = decoder_of(built), load_model(built / "model.onnx").proto.graph.output
        is_pruned = "logits_indices" in decoder["inputs"] or logits.type.tensor_type.shape.dim[1].dim_value == 1
        assert (is_pruned, decoder["session_options"]["provider_options"] == GRAPHS_ON) == (expected, expected)


@pytest.mark.parametrize("road", ["checkpoint", "builder"])
def test_an_int8_cache_is_measured_through_and_built_in_int8(road, tmp_path):
    (_, source), text, kl = source_of(tmp_path, "Llama", road), tmp_path / "text.txt", {}
    for cache in ("float", "int8"):
        mixq_onnx.quantize(source, f"{tmp_path}/{cache}/", calib=text, scheme="w8a16", cache=cache)
        kl[cache] = mixq_onnx.compare(source, tmp_path / cache, text).outputs["logits"].kl
    assert kl["float"] < kl["int8"] < kl["float"] + 1e-4
    mixq_onnx.build(tmp_path / "int8", tmp_path / "built", **ON_HOPPER)
    assert cache_types(tmp_path / "built") == {TensorProto.INT8}


def test_an_int8_cache_needs_samples_and_a_cache(tmp_path):
    save_checkpoint(tmp_path / "encoder", "LlamaModel", **SIZES)
    (tmp_path / "text.txt").write_text("a b c")
    for calib, reason in ((None, "pass --calib"), (tmp_path / "text.txt", "can't have --cache int8: it doesn't go")):
        with pytest.raises(mixq_onnx.MixQError, match=reason):
            mixq_onnx.quantize(tmp_path / "encoder", f"{tmp_path}/out/", calib=calib, scheme="w8a16", cache="int8")


def test_a_wrong_conversion_is_refused(llama, monkeypatch):
    pairs = caches.UpdateCachesInPlace._pairs
    monkeypatch.setattr(caches.UpdateCachesInPlace, "_pairs", lambda *given: pairs(*given)[:, ::-1])
    with pytest.raises(mixq_onnx.MixQError, match="failed the check against the source: its logits are off"):
        for_cpu(llama)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": "fp32"}, "no attention in 16 bits. To cure that, quantize with --dtype fp16"),
        ({"fuse_attention": True}, "quantize without --fuse-attention"),
    ],
)
def test_what_genai_cant_be_given_is_refused_if_asked_for_and_else_built_as_it_is(options, reason, tmp_path, caplog):
    _, folder = quantized(tmp_path, "Llama", "checkpoint", **options)
    with pytest.raises(mixq_onnx.MixQError, match=reason):
        mixq_onnx.build(folder, tmp_path / "built", genai=True, **ON_HOPPER)
    assert not (tmp_path / "built").exists()
    assert not mixq_onnx.build(folder, tmp_path / "built", **ON_HOPPER).genai
    assert reason in caplog.text


def test_generate_streams_text_and_its_speed(tmp_path, capsys):
    pytest.importorskip("onnxruntime_genai")
    _, source = source_of(tmp_path, "Llama", "checkpoint", vocab_size=50257)
    mixq_onnx.quantize(source, f"{tmp_path}/out/", scheme="w8a16")
    folder = for_cpu(tmp_path / "out")
    shutil.copyfile(hf_hub_download("openai-community/gpt2", "tokenizer.json"), folder / "tokenizer.json")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    outcome = run_mixq(capsys, "generate", folder, "Hello there", "--tokens", "6")
    assert (outcome.code, len(outcome.out) > 6) == (0, True), outcome.err
    assert "after 2 of prompt" in outcome.err
    assert "then 5 more at" in outcome.err
    assert "the model takes 1 to 127" in run_mixq(capsys, "generate", folder, "word " * 130).err
    assert "onnxruntime` writes one" in run_mixq(capsys, "generate", tmp_path / "out", "Hello").err


def test_a_cache_that_slides_is_not_captured(tmp_path):
    mixq_onnx.build(quantized(tmp_path, "Mistral", "builder")[1], tmp_path / "built", **ON_HOPPER)
    assert decoder_of(tmp_path / "built")["session_options"]["provider_options"] == [
        {"cuda": {"enable_cuda_graph": "0"}}
    ]

"""A checkpoint's own export gets GenAI's interface, and GenAI generates with it on the CPU."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from huggingface_hub import hf_hub_download
from onnx import TensorProto
from support.checkpoints import DECODER_SIZES, SENTENCES, save_checkpoint
from support.command import run_mixq
from support.graphs import error, op_types

import mixq_onnx
from mixq_onnx.data.settings import Settings
from mixq_onnx.execution.genai import convert_decoder
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.save import save_model
from mixq_onnx.passes.generation import caches

SIZES = DECODER_SIZES | {"num_hidden_layers": 2, "max_position_embeddings": 64}
TWO_KINDS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "LlamaForCausalLM": SIZES,
    "Qwen3ForCausalLM": SIZES,
    "Phi3ForCausalLM": SIZES | {"partial_rotary_factor": 0.5},
    "GPT2LMHeadModel": {name: size for name, size in SIZES.items() if name not in ("head_dim", "num_key_value_heads")},
}
PROMPTS = [[4, 9, 5, 11, 7, 6], [8, 12]]


def quantized(folder, architecture, sizes, **options):
    model = save_checkpoint(folder / "checkpoint", architecture, **sizes)
    (folder / "text.txt").write_text("\n".join(SENTENCES))
    mixq_onnx.quantize(folder / "checkpoint", f"{folder}/out/", calib=folder / "text.txt", **options)
    return model, folder / "out"


def for_cpu(folder):
    """Write the graph and the configuration that a build starts from, with neither the kernels nor CUDA."""
    model, config = convert_decoder(load_model(folder / "model.onnx"), Settings.within(folder))
    config["model"]["decoder"]["session_options"] = {}
    shutil.copytree(folder, target := folder.with_name("cpu"), ignore=shutil.ignore_patterns("*.onnx"))
    save_model(model, target / "model.onnx")
    (target / "genai_config.json").write_text(json.dumps(config))
    return target


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return quantized(tmp_path_factory.mktemp("llama"), "LlamaForCausalLM", SIZES, dtype="fp16")[1]


@pytest.mark.parametrize("family", [name for name in FAMILIES if "Qwen3" not in name])  # The CPU has no norms on heads.
def test_genai_follows_pytorch_from_uneven_prompts(family, tmp_path):
    genai = pytest.importorskip("onnxruntime_genai")
    model, folder = quantized(tmp_path, family, FAMILIES[family], dtype="fp16", quantize_head=family[0] == "L")
    loaded, texts = genai.Model(str(for_cpu(folder))), [list(prompt) for prompt in PROMPTS]
    search = genai.GeneratorParams(loaded)
    search.set_search_options(batch_size=2, max_length=20, min_length=20)
    generator = genai.Generator(loaded, search)
    generator.append_tokens(np.array([PROMPTS[0], PROMPTS[1] + [SIZES["pad_token_id"]] * 4]))
    for _ in range(5):
        logits = generator.get_logits()[:, 0].astype(np.float32)
        with torch.no_grad():
            expected = np.stack([model(torch.tensor([text])).logits[0, -1] for text in texts])
        assert error([[expected]], [[logits]]) < 0.06
        generator.generate_next_token()
        for text, token in zip(texts, generator.get_next_tokens(), strict=True):
            text.append(int(token))


def test_a_build_has_a_16_bit_cache_one_run_and_cuda_graphs(llama, tmp_path, capsys):
    flags = "--runtime", "onnxruntime", "--genai", "--arch", "90"
    assert run_mixq(capsys, "build", llama, "-o", tmp_path, *flags).code == 0
    built, config = load_model(tmp_path / "model.onnx"), json.loads((tmp_path / "genai_config.json").read_text())
    assert sum(op_type.startswith("RunOfMixQ") for op_type in op_types(onnx.load(tmp_path / "model.onnx"))) == 1
    assert [value.type.tensor_type.elem_type for value in built.inputs[2:]] == [TensorProto.FLOAT16] * 4
    assert config["model"]["decoder"]["inputs"].keys() == {
        "input_ids",
        "attention_mask",
        "past_key_names",
        "past_value_names",
    }
    assert config["model"]["decoder"]["session_options"]["provider_options"] == [{"cuda": {"enable_cuda_graph": "1"}}]
    assert mixq_onnx.build(llama, tmp_path, runtime="onnxruntime", genai=True, architectures=[90]).outside == ()


def test_norms_on_heads_go_into_the_node(tmp_path):
    folder = for_cpu(quantized(tmp_path, "Qwen3ForCausalLM", SIZES, dtype="fp16")[1])
    nodes = load_model(folder / "model.onnx").proto.graph.node
    assert [len(node.input) for node in nodes if node.op_type == "GroupQueryAttention"] == [16, 16]


def test_a_wrong_conversion_is_refused(llama, monkeypatch):
    pairs = caches.UpdateCachesInPlace._pairs
    monkeypatch.setattr(caches.UpdateCachesInPlace, "_pairs", lambda *given: pairs(*given)[:, ::-1])
    with pytest.raises(mixq_onnx.MixQError, match="failed the check against the source: its logits are off"):
        for_cpu(llama)


@pytest.mark.parametrize(
    ("architecture", "changes", "options", "reason"),
    [
        ("LlamaForCausalLM", {}, {}, "no attention in 16 bits. To cure that, quantize with --dtype fp16"),
        ("LlamaForCausalLM", {}, {"dtype": "fp16", "fuse_attention": True}, "quantize without --fuse-attention"),
        ("Gemma3ForCausalLM", TWO_KINDS, {"dtype": "fp16"}, "as with a sliding window"),
        ("LlamaModel", {}, {"dtype": "fp16"}, "its inputs are not tokens, a mask, a cache"),
    ],
)
def test_what_genai_cant_be_given_is_refused_and_nothing_is_written(architecture, changes, options, reason, tmp_path):
    _, folder = quantized(tmp_path, architecture, SIZES | changes, **options)
    with pytest.raises(mixq_onnx.MixQError, match=reason):
        mixq_onnx.build(folder, tmp_path / "built", runtime="onnxruntime", genai=True, architectures=[90])
    assert not (tmp_path / "built").exists()


def test_generate_streams_text_and_its_speed(tmp_path, capsys):
    pytest.importorskip("onnxruntime_genai")
    folder = for_cpu(quantized(tmp_path, "LlamaForCausalLM", SIZES | {"vocab_size": 50257}, dtype="fp16")[1])
    shutil.copyfile(hf_hub_download("openai-community/gpt2", "tokenizer.json"), folder / "tokenizer.json")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    outcome = run_mixq(capsys, "generate", folder, "Hello there", "--tokens", "6")
    assert (outcome.code, len(outcome.out) > 6) == (0, True), outcome.err
    assert "after 2 of prompt" in outcome.err
    assert "then 5 more at" in outcome.err
    assert "the model takes 1 to 63" in run_mixq(capsys, "generate", folder, "word " * 70).err
    assert "--genai` writes one" in run_mixq(capsys, "generate", tmp_path / "out", "Hello").err

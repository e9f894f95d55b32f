"""Optimum and ONNX Runtime GenAI load a quantized folder as it is. CI installs them with the lowest versions."""

import pytest
from support.checkpoints import DECODER_SIZES, save_checkpoint
from support.feeds import ids_of, save_tokenizer
from support.folders import TEXT, genai_decoder
from support.graphs import op_types

import mixq_onnx
from mixq_onnx.data.settings import Settings
from mixq_onnx.execution.genai import for_genai
from mixq_onnx.graph.load import load_model

PROMPT = ids_of("a b c")


def quantized(source, **options):
    (source.parent / "text.txt").write_text(TEXT)
    result = mixq_onnx.quantize(source, source.parent / "out", calib=source.parent / "text.txt", samples=2, **options)
    assert {layer.scheme for graph in result.graphs.values() for layer in graph.layers} == {"w8a8"}
    return source.parent / "out"


def test_optimum_generates_the_sources_tokens(tmp_path):
    runtime = pytest.importorskip("optimum.onnxruntime")
    import torch
    import transformers
    from optimum.exporters.onnx import onnx_export_from_model

    torch.manual_seed(0)
    sizes = {"d_model": 64, "d_ff": 64, "d_kv": 32, "num_layers": 1, "num_heads": 2, "vocab_size": 16}
    config = transformers.T5Config(decoder_start_token_id=0, tie_word_embeddings=False, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    given = {"input_ids": torch.tensor([PROMPT]), "attention_mask": torch.ones(1, len(PROMPT)).long(), "max_length": 6}
    expected = model.generate(**given)  # Exporting changes the model.
    onnx_export_from_model(model, tmp_path / "t5", task="text2text-generation-with-past", do_validation=False)
    save_tokenizer(tmp_path / "t5")
    actual = runtime.ORTModelForSeq2SeqLM.from_pretrained(quantized(tmp_path / "t5")).generate(**given)
    assert (actual.tolist(), actual.shape) == (expected.tolist(), (1, 6))


def test_a_decoder_from_optimum_gets_genais_interface(tmp_path):
    exporter = pytest.importorskip("optimum.exporters.onnx")
    sizes = DECODER_SIZES | {"max_position_embeddings": 64}
    model = save_checkpoint(tmp_path / "checkpoint", "LlamaForCausalLM", **sizes)
    exporter.onnx_export_from_model(model, tmp_path / "llama", task="text-generation-with-past", do_validation=False)
    save_tokenizer(tmp_path / "llama")
    folder = quantized(tmp_path / "llama", dtype="fp16")
    converted, _ = for_genai(load_model(folder / "model.onnx"), Settings.within(folder), None, insists=True)
    assert op_types(converted.proto).count("GroupQueryAttention") == 1


def test_genai_generates_the_sources_tokens(tmp_path):
    genai = pytest.importorskip("onnxruntime_genai")

    def generated(folder):
        model = genai.Model(str(folder))
        generator = genai.Generator(model, genai.GeneratorParams(model))
        generator.append_tokens(PROMPT)
        while not generator.is_done():
            generator.generate_next_token()
        return generator.get_sequence(0).tolist()

    source = genai_decoder(tmp_path / "genai")
    expected = generated(source)
    assert generated(quantized(source)) == expected
    assert len(expected) > len(PROMPT) + 1

"""A folder of sentence-transformers gets its whole chain of modules, which that library's own code checks."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import CNN, Dense, Dropout, LayerNorm, Normalize, Pooling
from support.checkpoints import SENTENCES, save_modules, save_sentence_model
from support.feeds import declared, save_tokenizer, text_inputs
from support.gpu import needs_gpu
from support.graphs import run

import mixq_onnx
from mixq_onnx.sources.locate import locate

TABLE, WEIGHT = (np.random.default_rng(0).normal(size=(rows, 64)).astype(np.float32) / 2 for rows in (16, 64))
FEED = {
    "input_ids": np.arange(15).reshape(3, 5),
    "attention_mask": np.array([[1] * 5, [1, 1, 0, 0, 0], [0, 0, 1, 1, 1]]),
}


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIXQ_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


def published(folder, *modules, opset=14):
    """Write a folder as the hub has many: its graph ends at the tokens."""
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["embedded"]),
        helper.make_node("MatMul", ["embedded", "weight"], ["last_hidden_state"], "layer"),
    ]
    output = declared("last_hidden_state", ["batch", "length", 64], TensorProto.FLOAT)
    weights = [numpy_helper.from_array(TABLE, "table"), numpy_helper.from_array(WEIGHT, "weight")]
    graph = helper.make_graph(nodes, "tokens", text_inputs(), [output], weights)
    (folder / "onnx").mkdir(parents=True)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    onnx.save(model, folder / "onnx/model.onnx")
    save_tokenizer(folder)
    save_modules(folder, *modules)
    return folder


def outputs_of(file):
    return [value.name for value in onnx.load(file).graph.output]


def assert_applied(folder, modules):
    graph, tokens = locate(folder).graphs["model.onnx"], TABLE[FEED["input_ids"]] @ WEIGHT
    features = {"token_embeddings": torch.tensor(tokens), "attention_mask": torch.tensor(FEED["attention_mask"])}
    with torch.no_grad():
        expected = torch.nn.Sequential(*modules).eval()(features) | {"last_hidden_state": tokens}
    onnx.checker.check_model(graph, full_check=True)
    assert outputs_of(graph)[:2] == ["last_hidden_state", "sentence_embedding"]
    for name, actual in zip(outputs_of(graph), run(graph, [FEED])[0], strict=True):
        np.testing.assert_allclose(actual, expected[name], atol=2e-5, err_msg=name)
    return outputs_of(graph)


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("mode", [*Pooling.POOLING_MODES, ("lasttoken", "mean")], ids=str)
def test_each_pooling_takes_padding_on_either_side(mode, opset, tmp_path):
    modules = [Pooling(64, mode), Normalize()] if opset == 11 else [Pooling(64, mode)]
    assert_applied(published(tmp_path, *modules, opset=opset), modules)


def test_every_pooling_survives_fp16(tmp_path):
    folder = published(tmp_path / "model", Pooling(64, Pooling.POOLING_MODES), Dense(384, 64), Normalize())
    result = mixq_onnx.quantize(folder, tmp_path / "out", calib=[FEED], dtype="fp16")
    expected, actual = (run(file, [FEED])[0][1] for file in (locate(folder).graphs["model.onnx"], result.files[0]))
    assert [layer.k for layer in result.layers] == [64, 384]
    np.testing.assert_allclose(actual, expected, atol=0.02)


def test_older_folders_have_a_switch_for_each_pooling(tmp_path):
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    (published(tmp_path, Pooling(64)) / "1_Pooling/config.json").write_text(json.dumps(switches))
    assert_applied(tmp_path, [Pooling(64, ("cls", "mean"))])


@pytest.mark.parametrize("activation", ["Identity", "Tanh", "ReLU", "Sigmoid", "SiLU", "GELU"])
def test_dense_layers_and_norms_follow(activation, tmp_path):
    torch.manual_seed(0)
    norm, dense = LayerNorm(32), Dense(64, 32, activation_function=getattr(torch.nn, activation)(), use_residual=True)
    torch.nn.init.normal_(norm.norm.weight)
    score = Dense(32, 1, bias=False, module_output_name="scores")
    modules = [Pooling(64), dense, Dropout(), norm, Dense(32, 32, use_residual=True), score]
    assert assert_applied(published(tmp_path, *modules), modules)[2:] == ["scores"]


def test_bf16_weights_are_read_and_a_changed_module_is_not_served_from_the_cache(tmp_path):
    modules = [Pooling(64), Dense(64, 8)]
    assert_applied(published(tmp_path, *modules), modules)
    modules[1].bfloat16().save(str(tmp_path / "2_Dense"))
    assert_applied(tmp_path, [modules[0], modules[1].float()])


@pytest.mark.parametrize(
    ("modules", "reason"),
    [
        ([CNN(64, 4), Pooling(12)], "its module CNN has no ONNX form"),
        ([Pooling(64, include_prompt=False)], "leaves out the prompt"),
        ([Pooling(64), Dense(64, 8, activation_function=torch.nn.Mish())], "Mish of 2_Dense"),
        ([Pooling(64), Dense(64, 8)], "pickled weights are never loaded"),
    ],
)
def test_modules_that_cannot_be_added_are_left_to_the_library_with_a_warning(modules, reason, tmp_path, caplog):
    published(tmp_path, *modules)
    if "pickled" in reason:
        (tmp_path / "2_Dense/model.safetensors").rename(tmp_path / "2_Dense/pytorch_model.bin")
    assert locate(tmp_path).graphs == {"model.onnx": tmp_path / "onnx/model.onnx"}
    assert reason in caplog.text


def test_the_published_graph_is_still_an_input(tmp_path):
    folder = published(tmp_path / "model", Pooling(64))
    with pytest.raises(mixq_onnx.MixQError, match="would overwrite the input"):
        mixq_onnx.quantize(folder, folder / "onnx/model.onnx", scheme="w8a16")


def test_an_output_of_the_published_graph_alone_is_compared_by_its_tokens(tmp_path, caplog):
    folder = published(tmp_path / "model", Pooling(64))
    mixq_onnx.quantize(folder / "onnx/model.onnx", tmp_path / "tokens.onnx", scheme="w8a16")
    assert [*mixq_onnx.compare(folder, tmp_path / "tokens.onnx", data=[FEED]).outputs] == ["last_hidden_state"]
    assert "only the embeddings of the tokens are compared" in caplog.text


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """As Qwen3-Embedding is saved: the class of a language model, padding on the left, and the last token."""
    folder = save_sentence_model(tmp_path_factory.mktemp("embedder"), "Qwen3ForCausalLM", "lasttoken")
    model = SentenceTransformer(str(folder), device="cpu")
    feed = {name: model.preprocess(SENTENCES)[name].numpy() for name in FEED}
    return folder, feed, model.encode(SENTENCES)


def test_a_checkpoint_gives_the_librarys_embeddings_with_its_dense_layer_quantized(embedder, tmp_path, caplog):
    folder, feed, expected = embedder
    result = mixq_onnx.quantize(folder, tmp_path, calib=[feed])
    assert "taking the task feature-extraction, since it is a model of sentence-transformers" in caplog.text
    assert (result.layers[-1].n, result.layers[-1].scheme) == (96, "w8a8")
    np.testing.assert_allclose(run(locate(folder).graphs["model.onnx"], [feed])[0][1], expected, atol=1e-5)
    assert (run(tmp_path / "model.onnx", [feed])[0][1] * expected).sum(1).min() > 0.999


@needs_gpu
def test_the_kernels_give_the_librarys_embeddings(embedder, tmp_path):
    """The session is opened as Optimum opens it for that library."""
    folder, feed, expected = embedder
    mixq_onnx.quantize(folder, tmp_path, calib=[feed], dtype="fp16")
    file = tmp_path / "model.onnx"
    session = onnxruntime.InferenceSession(file, mixq_onnx.session_options(file), ["CUDAExecutionProvider"])
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    assert (session.run(["sentence_embedding"], feed)[0] * expected).sum(1).min() > 0.999

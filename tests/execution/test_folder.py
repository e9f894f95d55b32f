"""`mixq build --runtime onnxruntime`, and the errors of a machine that can't run the result."""

import json

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support.command import run_mixq
from support.folders import encoder_decoder
from support.graphs import chain, op_types, samples, small_decoder

import mixq_onnx
from mixq_onnx.execution import cuda, folder
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.runs import RUN_PREFIX
from mixq_onnx.graph.widen import widen_interface
from mixq_onnx.plugins.launch import driver
from mixq_onnx.storage.manifest import MANIFEST

GENAI = {"model": {"type": "llama", "decoder": {"filename": "source.onnx"}}, "search": {"max_length": 9}}
needs_no_gpu = pytest.mark.skipif(not driver.why_no_gpu(), reason="needs a machine without a GPU")


@pytest.fixture
def quantized(tmp_path):
    path = tmp_path / "in" / "quantized.onnx"
    mixq_onnx.quantize(chain(1, dtype=np.float16), path, calib=samples(4, 64, dtype=np.float16), scheme="w8a16")
    return path


@pytest.fixture
def no_compiling(monkeypatch, tmp_path):
    """Put a few bytes in place of the op library, for tests of what lies around it."""
    (tmp_path / "library").write_bytes(b"library")
    monkeypatch.setattr(folder, "op_library", lambda *_, **__: tmp_path / "library")
    monkeypatch.setattr(folder.Targets, "choices", lambda *_: {})


def build(capsys, model, output, *flags):
    return run_mixq(capsys, "build", model, "-o", output, "--runtime", "onnxruntime", "--arch", 90, "--no-tune", *flags)


def test_the_folder_has_a_model_and_a_library_that_onnx_runtime_loads(quantized, tmp_path, capsys):
    outcome = build(capsys, quantized, tmp_path / "out", "--json", tmp_path / "summary.json")
    assert (outcome.code, "Warning" in outcome.err) == (0, False), outcome.err
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["libmixq_ops.so", MANIFEST, "model.onnx"]
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["kernel_nodes"], summary["architectures"], summary["genai"]) == (1, [90], False)
    ort.SessionOptions().register_custom_ops_library(str(tmp_path / "out/libmixq_ops.so"))
    library = (tmp_path / "out/libmixq_ops.so").read_bytes()
    assert not any(name in library for name in (b"libpython", b"libnvrtc", b"libcudart"))


@pytest.mark.usefixtures("no_compiling")
def test_attention_is_fused_and_fp32_gets_a_warning(tmp_path, capsys):
    mixq_onnx.quantize(small_decoder(tmp_path), tmp_path / "half.onnx", calib=tmp_path / "calib")
    model = onnx.load(tmp_path / "half.onnx")
    assert "Softmax" in op_types(model)
    assert "--dtype fp16" not in build(capsys, tmp_path / "half.onnx", tmp_path / "half").err
    assert "Softmax" not in op_types(built := onnx.load(tmp_path / "half/model.onnx"))
    assert any(op_type.startswith(RUN_PREFIX) for op_type in op_types(built))
    mixq_onnx.quantize(chain(1), tmp_path / "full.onnx", calib=samples(4, 64))
    assert "quantize it with --dtype fp16" in build(capsys, tmp_path / "full.onnx", tmp_path / "full").err


@pytest.mark.usefixtures("no_compiling")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_genai_model_is_complete(encoding, quantized, tmp_path):
    config = {**GENAI, "model": {**GENAI["model"], "embedding": {"filename": "embed.onnx"}}}
    quantized.with_name("genai_config.json").write_text(json.dumps(config, indent=1), encoding, newline="\r\n")
    onnx.save(chain(1), quantized.with_name("embed.onnx"))
    for name in ("tokenizer.json", "chat_template.jinja", "notes.md"):
        quantized.with_name(name).write_text(name)
    built = mixq_onnx.build(quantized, tmp_path / "out", runtime="onnxruntime", architectures=[90])
    names = {"model.onnx", "libmixq_ops.so", "genai_config.json", "embed.onnx", "tokenizer.json", "chat_template.jinja"}
    assert {file.name for file in built.folder.iterdir()} == {file.name for file in built.files} == {*names, MANIFEST}
    written = json.loads((built.folder / "genai_config.json").read_text())
    options = {"custom_ops_library": "libmixq_ops.so", "provider_options": [{"cuda": {}}]}
    assert written["model"]["decoder"] == {"filename": "model.onnx", "session_options": options}
    assert written["search"] == GENAI["search"]


@pytest.mark.usefixtures("no_compiling")
@pytest.mark.parametrize("content", ["", "[]", '{"model": {}}', '{"model": {"decoder": 3}}'])
def test_a_broken_genai_configuration_is_named_and_nothing_is_written(content, quantized, tmp_path, capsys):
    quantized.with_name("genai_config.json").write_text(content)
    outcome = build(capsys, quantized, tmp_path / "out")
    assert (outcome.code, "genai_config.json is not a configuration" in outcome.err) == (2, True)
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("no_compiling")
def test_no_input_is_overwritten(quantized, capsys):
    config = quantized.with_name("genai_config.json")
    config.write_text(json.dumps(GENAI))
    assert build(capsys, quantized, quantized.parent).code == 2
    assert json.loads(config.read_text()) == GENAI
    model = quantized.rename(quantized.with_name("model.onnx"))
    config.unlink()
    assert build(capsys, model, model.parent / "new" / "..").code == 2


@pytest.mark.usefixtures("no_compiling")
def test_only_an_earlier_build_is_replaced(quantized, tmp_path, capsys):
    source = quantized.with_name("model.onnx")
    source.write_text("the source")
    assert "has 'model.onnx', which is no earlier output" in build(capsys, quantized, quantized.parent).err
    assert source.read_text() == "the source"
    assert [build(capsys, quantized, tmp_path / "out").code for _ in range(2)] == [0, 0]


def test_a_model_that_is_not_quantized_is_refused(tmp_path):
    with pytest.raises(mixq_onnx.MixQError, match="mixq quantize"):
        mixq_onnx.build(chain(1), tmp_path / "out", runtime="onnxruntime", architectures=[90])


@needs_no_gpu
def test_without_a_gpu_nothing_else_stands_in(quantized):
    source, feeds = chain(1, dtype=np.float16), samples(4, 64, dtype=np.float16)
    for attempt in (
        lambda: mixq_onnx.session(quantized),
        lambda: mixq_onnx.session_options(quantized),
        lambda: mixq_onnx.compare(source, quantized, feeds, backend="cuda"),
        lambda: mixq_onnx.compare(source, quantized, feeds, backend="trt"),
    ):
        with pytest.raises(mixq_onnx.MixQError, match=r"no usable NVIDIA GPU.*nvidia-smi"):
            attempt()


def test_an_old_driver_and_a_missing_library_name_their_cures(quantized, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(driver, "call", lambda function, *_: 12_080)
        assert driver.why_no_gpu().endswith(
            "is for CUDA 12.8, and the MixQ kernels need CUDA 13: install driver 580 or later"
        )
    monkeypatch.setattr(cuda, "gpu_number", lambda number: driver.Gpu("H100", 90, 132))
    monkeypatch.setattr(ort, "get_available_providers", lambda: [cuda.CUDA])
    monkeypatch.setattr(cuda, "missing_libraries", lambda: ("libcublas.so.13",))
    with pytest.raises(mixq_onnx.MixQError, match=r"can't load libcublas.so.13: .* `cuda` extra"):
        mixq_onnx.session(quantized)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [cuda.CPU])
    with pytest.raises(mixq_onnx.MixQError, match=r"no CUDA provider: run `pip uninstall"):
        mixq_onnx.session(quantized)


def test_a_bf16_model_gets_an_fp32_interface_and_keeps_its_arithmetic():
    model = widen_interface(load_model(chain(1, dtype=ml_dtypes.bfloat16))).to_proto()
    onnx.checker.check_model(model, full_check=True)
    assert {value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)} == {1}
    assert [node.op_type for node in model.graph.node] == ["Cast", "MatMul", "Add", "Tanh", "Add", "Cast"]


@pytest.mark.usefixtures("no_compiling")
def test_every_graph_of_a_folder_is_built_beside_one_library(tmp_path, capsys):
    source = encoder_decoder(tmp_path / "t5")
    files = mixq_onnx.quantize(source, tmp_path / "in", scheme="w8a16", quantize_head=True).files
    assert build(capsys, tmp_path / "in", tmp_path / "out").code == 0
    assert {file.name for file in (tmp_path / "out").iterdir()} == {
        "libmixq_ops.so",
        MANIFEST,
        *(file.name for file in files),
    }


def test_a_session_takes_a_folder_from_quantize(tmp_path):
    with pytest.raises(mixq_onnx.MixQError, match=r"has no model\.onnx"):
        cuda._load(tmp_path)
    (file,) = mixq_onnx.quantize(chain(), tmp_path / "model.onnx", scheme="w8a16").files
    model, library = cuda._load(tmp_path)
    assert (model.files, library) == ((file,), None)


@pytest.mark.usefixtures("no_compiling")
def test_a_built_model_opens_in_older_releases(quantized, tmp_path):
    model = onnx.load(quantized)
    model.ir_version = 11
    mixq_onnx.build(model, tmp_path / "out", runtime="onnxruntime", architectures=[90])
    assert onnx.load(tmp_path / "out/model.onnx").ir_version == 9

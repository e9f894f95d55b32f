"""Models named by a folder or by a repository, and the folders that `quantize` writes."""

import shutil

import onnx
import pytest
from support.command import run_mixq
from support.folders import TEXT, encoder, encoder_decoder, save_folder

import mixq_onnx
from mixq_onnx import MixQError, pipeline
from mixq_onnx.sources.locate import locate
from mixq_onnx.sources.variants import choose_variant

OPTIONS = {"scheme": "w8a16", "quantize_head": True}


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT)
    graphs = {"onnx/model.onnx": encoder(), "onnx/model_fp16.onnx": encoder(1), "onnx/model_int8.onnx": encoder(2)}
    return save_folder(tmp_path / "source", graphs, config={})


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_folder_goes_through_every_command(tmp_path, capsys):
    outcome = run_mixq(capsys, "quantize", "source", "-o", "out", "--calib", "text.txt", "--quantize-head")
    assert "taking onnx/model.onnx. --variant chooses another: 'fp16', 'int8'" in outcome.err
    assert sorted(contents(tmp_path / "out")) == ["config.json", "mixq_manifest.json", "model.onnx", "tokenizer.json"]
    assert "1 w8a8" in run_mixq(capsys, "inspect", "out").out
    compare = "compare", "source", "out", "--data", "text.txt"
    assert (run_mixq(capsys, *compare).code, run_mixq(capsys, *compare, "--variant", "fp16").code) == (0, 1)
    assert "overwrite the input" in run_mixq(capsys, *compare, "--json", "out/config.json").err


def test_a_file_finds_the_tokenizer_above_its_onnx_folder():
    assert mixq_onnx.quantize("source/onnx/model.onnx", calib="text.txt", quantize_head=True).samples == 4


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ("model_q4f16.onnx model_fp16.onnx", "model_fp16.onnx"),
        ("bert.onnx bert-mixq.onnx", "bert.onnx"),
        ("cpu/cpu-int4-rtn/model.onnx cuda/cuda-fp16/model.onnx", "cuda/cuda-fp16/model.onnx"),
        (
            "decoder_model.onnx decoder_model_merged_int8.onnx encoder_model.onnx",
            "decoder_model.onnx encoder_model.onnx",
        ),
    ],
)
def test_the_float_variant_is_chosen(files, chosen):
    assert list(choose_variant(files.split(), None, "repository").values()) == chosen.split()


@pytest.mark.parametrize(("asked", "cause"), [(None, "choose one with --variant"), ("c", "no variant 'c'")])
def test_an_unclear_variant_is_refused(asked, cause):
    with pytest.raises(MixQError, match=f"{cause}.*'a', 'b'"):
        choose_variant(["a.onnx", "b.onnx"], asked, "repository")


def test_a_failure_in_a_later_graph_leaves_no_folder_and_no_change(tmp_path, monkeypatch):
    source, quantize = encoder_decoder(tmp_path / "t5"), pipeline.quantize
    mixq_onnx.quantize(source, "old", scheme="w4a16", quantize_head=True)
    before = contents(tmp_path / "old"), sorted(tmp_path.iterdir())

    def failing(model, *given, **options):
        if "merged" in model.name:
            raise KeyboardInterrupt
        return quantize(model, *given, **options)

    monkeypatch.setattr(pipeline, "quantize", failing)
    for output in ("new", "old"):
        with pytest.raises(KeyboardInterrupt):
            mixq_onnx.quantize(source, output, **OPTIONS)
    assert (contents(tmp_path / "old"), sorted(tmp_path.iterdir())) == before


def test_an_earlier_output_is_replaced_and_its_other_files_stay(tmp_path):
    mixq_onnx.quantize("source", "out", scheme="w4a16", quantize_head=True)
    (tmp_path / "out/report.json").write_text("mine")
    result = mixq_onnx.quantize("source", "out", **OPTIONS)
    assert b"W8A16" in result.files[0].read_bytes()
    assert contents(tmp_path / "out")["report.json"] == b"mine"


@pytest.mark.parametrize("name", ["config.json", "model.onnx", "other.onnx"])
def test_a_folder_with_someone_elses_files_is_refused(name, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_bytes(encoder().SerializeToString())
    with pytest.raises(MixQError, match=f"has '{name}', which is no earlier output"):
        mixq_onnx.quantize("source", "out", **OPTIONS)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["quantize", "source", "-o", "source"], "would overwrite the input"),
        (["quantize", "source", "-o", "text.txt"], "is not a folder"),
        (["quantize", "t5", "-o", "out.onnx"], "has several graphs"),
        (["quantize", "t5", "-o", "out", "--save-plan", "plan.json"], "--save-plan takes one"),
        (["quantize", "t5", "-o", "out", "--scheme", "w8a16", "--exclude", "absent"], "matches no layer"),
        (["inspect", "source/onnx/model.onnx", "--variant", "fp16"], "this is a single file"),
        (["inspect", "source/absent"], "No such file"),
        (["inspect", "pickled"], "pickled and so never loaded"),
        (["compare", "t5", "source", "--data", "text.txt"], "Name two folders with the same graphs"),
        (["build", "t5", "-o", "a.engine"], "an engine takes one"),
    ],
)
def test_bad_arguments(arguments, cause, tmp_path, capsys):
    encoder_decoder(tmp_path / "t5")
    (save_folder(tmp_path / "pickled", {}, config={}) / "pytorch_model.bin").touch()
    outcome = run_mixq(capsys, *arguments)
    assert (outcome.code, cause in outcome.err) == (2, True), outcome.err


def test_a_pattern_need_match_in_only_one_graph(tmp_path):
    graphs = mixq_onnx.quantize(encoder_decoder(tmp_path / "t5"), exclude="cross", **OPTIONS).graphs
    assert [len(graph.layers) for graph in graphs.values()] == [1, 3, 3, 6]


@pytest.mark.parametrize("output", ["source/int8", "source/fp32", "source/model.onnx", "source/a/b.onnx"])
def test_an_output_inside_a_folder_is_never_its_source(output, repository):
    for _ in range(2):
        (file, *_) = mixq_onnx.quantize("source", output, **OPTIONS).files
        assert locate(repository).graphs == {"model.onnx": repository / "onnx/model.onnx"}
        assert [*locate(output).graphs.values()] == [file]


def test_an_output_folder_stands_for_its_own_graphs(tmp_path):
    mixq_onnx.quantize("source", "outputs/out", **OPTIONS)
    shutil.copy("outputs/out/model.onnx", "outputs/out/backup.onnx")
    assert [file.name for file in locate("outputs/out").graphs.values()] == ["model.onnx"]
    (tmp_path / "outputs/out/backup.onnx").unlink()
    onnx.save(encoder(), "outputs/out/model_fp32.onnx")
    for quantized, name in ((False, "model_fp32.onnx"), (True, "model.onnx")):
        assert [file.name for file in locate("outputs/out", quantized=quantized).graphs.values()] == [name]
    (tmp_path / "outputs/out/mixq_manifest.json").unlink()
    assert [file.name for file in locate("outputs/out", quantized=True).graphs.values()] == ["model.onnx"]
    (tmp_path / "outputs/out/model_fp32.onnx").unlink()
    with pytest.raises(MixQError, match=r"no source model, but only 'out/model\.onnx'"):
        locate("outputs")

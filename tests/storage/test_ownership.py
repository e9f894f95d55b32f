"""What a run may replace in a folder, and what it copies there."""

import json
import os
import shutil
import stat
from pathlib import Path

import onnx
import pytest
from support.folders import encoder, encoder_decoder, save_folder
from support.graphs import chain

import mixq_onnx
from mixq_onnx import MixQError, pipeline
from mixq_onnx.execution import folder as building
from mixq_onnx.graph import save
from mixq_onnx.graph.load import load_model
from mixq_onnx.storage.manifest import MANIFEST, read_manifest
from mixq_onnx.storage.origins import origin_of
from mixq_onnx.storage.swap import files_in
from mixq_onnx.support import hub

CONFIG = {"model_type": "bert", "hidden_size": 64}


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("ab"):
        save_folder(Path(name), {"model.onnx": encoder(seed)}, config=CONFIG)
    Path("library").write_bytes(b"library")
    monkeypatch.setattr(building, "op_library", lambda *_, **__: Path("library"))
    monkeypatch.setattr(building.Targets, "choices", lambda *_: {})


def quantize(source, output="out", scheme="w8a16", **options):
    return mixq_onnx.quantize(source, output, scheme=scheme, quantize_head=True, **options)


def build(source, output="gpu"):
    return mixq_onnx.build(source, output, runtime="onnxruntime", architectures=[90])


def contents(folder):
    return {name: Path(folder, name).read_bytes() for name in files_in(Path(folder))}


def write(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def assert_refused(command, source, output, cause):
    """The refusal comes before the long work, and changes nothing."""
    before = contents(output)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(MixQError, match=cause):  # noqa: PT012
        patch.setattr(pipeline, "quantize", None)
        patch.setattr(building, "for_kernels", None)
        command(source, output)
    assert contents(output) == before


@pytest.mark.parametrize("source", ["{}", "{}/model.onnx"])
def test_another_models_output_is_replaced_only_once_its_graph_is_deleted(source):
    quantize(source.format("a"), "out/")
    assert_refused(quantize, source.format("b"), "out/", "another model, 'a'.*delete its 'model.onnx'")
    os.unlink("out/model.onnx")
    quantize(source.format("b"), "out/")
    quantize(source.format("b"), "fresh/")
    assert contents("out") == contents("fresh")


def test_a_model_stays_the_same_when_it_is_trained_further_or_moved_and_nothing_goes_stale():
    write("a", {"vocab.txt": "old", "1_Pooling/config.json": "{}"})
    quantize("a")
    shutil.rmtree("a")
    save_folder(Path("a"), {"onnx/model.onnx": encoder(7)}, config=CONFIG | {"epoch": 2})
    quantize("a", scheme="w4a16")
    os.rename("a", "moved")
    quantize("moved")
    quantize("moved", "fresh")
    assert contents("out") == contents("fresh")
    assert sorted(os.listdir("out")) == ["config.json", MANIFEST, "model.onnx", "tokenizer.json"]


def test_a_name_on_the_hub_is_one_model_at_every_revision(monkeypatch):
    monkeypatch.setattr(hub, "commit_of", lambda *_: "0" * 40)
    monkeypatch.setattr(hub, "file_names", lambda *_: os.listdir("a"))
    for revision in "ab":
        monkeypatch.setattr(hub, "download", lambda name, file, revision, at=revision: Path(at, file))
        quantize("someone/model")
    monkeypatch.setattr(hub, "download", lambda name, file, revision: Path("a", file))
    assert_refused(quantize, "someone/else", "out", "another model, 'someone/model'")


def test_single_files_share_a_folder_and_each_replaces_only_itself():
    source = encoder_decoder(Path("t5"))
    shutil.copy("b/model.onnx", "t5/other.onnx")
    for name in ("encoder_model.onnx", "decoder_model.onnx", "other.onnx"):
        quantize(source / name, "out/")
    before = contents("out")
    quantize(source / "encoder_model.onnx", "out/", scheme="w4a16")
    assert {name for name, x in contents("out").items() if before[name] != x} == {"encoder_model.onnx", MANIFEST}
    assert_refused(quantize, "a/model.onnx", "b/", "'model.onnx', which is no earlier output")


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [("bert.onnx", "bert_fp16.onnx", True), ("bert-w8a8.onnx", "bert-w4.onnx", True), ("v1.onnx", "v2.onnx", False)],
)
def test_files_side_by_side_are_one_model_if_only_their_precision_differs(first, second, is_same):
    pairs = ("a", first), ("b", second)
    origins = [origin_of([load_model(shutil.copy(f"{x}/model.onnx", name))])() for x, name in pairs]
    assert origins[0].is_same_model(origins[1]) == is_same


def test_naming_a_recorded_graph_keeps_the_manifest_true():
    quantize("a")
    quantize("a", "out/model.onnx", scheme="w4a16")
    with pytest.raises(MixQError, match="another model"):
        quantize("b", "out/model.onnx")
    quantize("a")
    quantize("a", "fresh")
    assert contents("out") == contents("fresh")


@pytest.mark.parametrize("name", ["config.json", "model.onnx"])
def test_a_file_that_was_edited_is_the_users(name):
    quantize("a")
    Path("out", name).write_bytes(Path("out", name).read_bytes()[::-1])
    assert_refused(quantize, "a", "out", f"'{name}', which has changed since we wrote it")


def test_a_users_file_that_equals_our_copy_stays_the_users():
    write("a", {"LICENSE": "MIT"})
    write("out", {"LICENSE": "MIT"})
    quantize("a")
    os.unlink("a/LICENSE")
    quantize("a")
    assert contents("out")["LICENSE"] == b"MIT"


def test_a_plan_goes_stale_unless_the_run_reads_it():
    write(".", {"text.txt": "a b c d\ne f g h\nb d f h\nc c e a\n" * 2})
    plan = quantize("a", calib="text.txt", min_cosine=0.5).plan
    assert plan == Path("out/model.plan.json")
    mixq_onnx.quantize("a", "out", plan=plan, calib="text.txt")
    assert plan.exists()
    quantize("a")
    assert not plan.exists()


@pytest.mark.parametrize("output", ["out", "out/model.onnx"])
@pytest.mark.parametrize("backup", ["model.old.onnx", "backup"])
def test_a_backup_keeps_the_weights_that_it_shares(output, backup, monkeypatch):
    monkeypatch.setattr(save, "ONE_FILE_LIMIT", 0)
    quantize("a", output)
    saved, copy = onnx.load("out/model.onnx"), shutil.copy("out/model.onnx", f"out/{backup}")
    quantize("a", output, scheme="w4a16")
    assert onnx.load(copy, "protobuf") == saved
    os.unlink(copy)
    quantize("a", output, scheme="w4a16")
    assert len([*Path("out").glob("*.data")]) == 1


def test_a_build_replaces_that_of_the_same_source_and_nothing_else():
    for source, output, scheme in (("a", "a8", "w8a16"), ("a", "a4", "w4a16"), ("b", "b8", "w8a16")):
        quantize(source, output, scheme)
    build("a8")
    build("a4")
    assert b"W4A16" in contents("gpu")["model.onnx"]
    assert_refused(build, "b8", "gpu", "`mixq build` for another model, 'a'")
    assert_refused(build, "a4", "a8", "output of `mixq quantize`")
    assert_refused(quantize, "a", "gpu", "output of `mixq build`")
    write("app", {"config.json": '{"port": 8080}'})
    assert_refused(build, "a8", "app", "'config.json', which is no earlier output")


@pytest.mark.parametrize("command", [quantize, build])
def test_a_folder_with_no_manifest_is_replaced_with_the_copies_that_it_never_needed(command):
    quantize("a", "q")
    source = "a" if command is quantize else "q"
    command(source, "out")
    os.unlink(f"out/{MANIFEST}")
    for folder in (source, "out"):
        write(folder, {"aws_config.json": "secret"})
    write("out", {"app_config.json": "mine", "config.json": json.dumps(CONFIG | {"hidden_size": 32})})
    command(source, "out")
    command(source, "fresh")
    assert contents("out") == contents("fresh") | {"app_config.json": b"mine"}


def test_with_no_manifest_what_cannot_be_the_models_is_still_refused():
    quantize(chain(), "other/model.onnx")
    assert_refused(quantize, "a", "other", "'model.onnx', which is no earlier output")
    quantize("a/model.onnx", "app/model.onnx")
    write("app", {"config.json": '{"port": 8080}'})
    assert_refused(quantize, "a", "app", "'config.json', which is no earlier output")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:20], "is damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "upgrade mixq-onnx"),
        (lambda text: text.replace('"config.json"', '"../a/config.json"'), "not inside the folder"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_named(change, cause):
    quantize("a")
    write("out", {MANIFEST: change(Path("out", MANIFEST).read_text())})
    assert_refused(quantize, "a", "out", cause)


def test_the_first_version_of_the_manifest_opens():
    files = {"model.onnx": {"bytes": 3, "sha256": "ab"}}
    output = {"command": "quantize", "model": {"name": "bert", "marks": ["01", "02"]}, "files": files}
    write("out", {MANIFEST: json.dumps({"version": 1, "outputs": [output]})})
    ((read),) = read_manifest(Path("out"))
    assert (read.command, read.model.marks, read.files["model.onnx"].bytes) == ("quantize", ("01", "02"), 3)


@pytest.mark.parametrize("source", ["q", "q/model.onnx"])
def test_what_the_model_needs_is_copied_and_nothing_else(source, caplog):
    modules = [{"path": path, "type": "st.Dense"} for path in ("", "2_Dense", "3_Dense", "../b")]
    needed = "source.spm spiece.model LICENSE.md chat_template.jinja additional_chat_templates/tools.jinja pieces.bin "
    needed += "preprocessor_config.json 2_Dense/config.json 2_Dense/model.safetensors 3_Dense/pytorch_model.bin"
    others = "aws_config.json config.prod.json churn.model deploy.jinja LICENSE_KEY.txt vocab.py model.safetensors "
    others += "2_Dense/pytorch_model.bin 2_Dense/secrets.json 4_Dense/config.json"
    named = {"modules.json": json.dumps(modules), "tokenizer_config.json": '{"vocab_file": "pieces.bin"}'}
    write("a", dict.fromkeys([*needed.split(), *others.split()], "{}") | named)
    quantize("a", "q")
    expected = {*needed.split(), *named, "config.json", "tokenizer.json", "model.onnx", MANIFEST}
    assert contents("q").keys() == expected
    assert "names the module '../b'" in caplog.text
    write("q", dict.fromkeys(others.split(), "{}"))
    build(source)
    assert contents("gpu").keys() == {*expected, "libmixq_ops.so"}


def test_a_private_file_stays_private_and_a_replaced_one_keeps_its_mode():
    def mode(name):
        return stat.S_IMODE(os.stat(f"out/{name}").st_mode)

    os.chmod("a/config.json", 0o600)
    quantize("a")
    assert mode("config.json") == 0o600
    os.chmod("out/model.onnx", 0o640)
    os.chmod("a/tokenizer.json", 0o600)
    quantize("a")
    assert (mode("model.onnx"), mode("tokenizer.json")) == (0o640, 0o600)

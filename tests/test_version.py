"""The release's version is stated once, and every output records it."""

import json
import tomllib
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.command import run_mixq
from support.graphs import chain, samples

import mixq_onnx
from mixq_onnx.cli import bench
from mixq_onnx.execution import folder
from mixq_onnx.storage.manifest import MANIFEST

ROOT, VERSION, FEEDS = Path(__file__).parents[1], mixq_onnx.__version__, samples(8, 64)


def in_model(model):
    proto = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
    return [entry.value for entry in proto.metadata_props if entry.key == "mixq.version"]


def in_json(path):
    return json.loads(Path(path).read_text())["mixq_version"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(1), "source.onnx")


def test_the_package_and_the_changelog_have_this_version():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    module, _, name = settings["tool"]["setuptools"]["dynamic"]["version"]["attr"].rpartition(".")
    assert getattr(import_module(module), name) == VERSION
    assert f"\n## {VERSION}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


def test_quantize_records_it_and_gives_the_same_bytes_again():
    for name in "ab":
        result = mixq_onnx.quantize(
            "source.onnx", f"{name}/", calib=FEEDS, save_plan=f"{name}.json", save_stats=f"{name}.stats"
        )
    assert in_model(result.files[0]) == in_model(result.model) == [VERSION]
    header = json.loads(np.load("a.stats")["header"].tobytes())
    assert header["mixq_version"] == in_json("a.json") == in_json(f"a/{MANIFEST}") == VERSION
    for name in ("{}/source.onnx", f"{{}}/{MANIFEST}", "{}.json", "{}.stats"):
        assert Path(name.format("a")).read_bytes() == Path(name.format("b")).read_bytes(), name


def test_what_is_made_from_another_releases_model_records_this_one(monkeypatch):
    model = mixq_onnx.quantize("source.onnx", calib=FEEDS).model
    onnx.helper.set_model_props(model, {"mixq.version": "0.0.1"})
    Path("library").write_bytes(b"library")
    monkeypatch.setattr(folder, "op_library", lambda *_, **__: Path("library"))
    monkeypatch.setattr(folder.Targets, "choices", lambda *_: {})
    built = mixq_onnx.build(model, "built", runtime="onnxruntime", architectures=[90], tune=False)
    mixq_onnx.export_native(model, "native.onnx")
    assert in_model("built/model.onnx") == in_model("native.onnx") == [VERSION]
    assert built.to_dict()["mixq_version"] == in_json(f"built/{MANIFEST}") == VERSION


def test_a_comparison_records_it():
    comparison = mixq_onnx.compare("source.onnx", mixq_onnx.quantize("source.onnx", calib=FEEDS).model, FEEDS)
    assert comparison.to_dict()["mixq_version"] == VERSION
    assert f"mixq-onnx {VERSION}" in comparison.to_html()


def test_a_benchmark_records_it_beside_its_formats_version(capsys, monkeypatch):
    monkeypatch.setattr(bench, "_time_suite", lambda *_: {"rows": []})
    assert run_mixq(capsys, "bench", "--suite", "host", "--json", "times.json").code == 0
    assert json.loads(Path("times.json").read_text()) == {"version": 1, "mixq_version": VERSION, "rows": []}


def test_an_engines_summary_records_it():
    engine = mixq_onnx.Engine(
        file=None, library="tensorrt", plugin_layers=1, architectures=(89,), shapes={}, serialized=memoryview(b"")
    )
    assert engine.to_dict()["mixq_version"] == VERSION

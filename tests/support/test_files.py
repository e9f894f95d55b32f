"""Every output of every command is guarded and written in the same way."""

import os
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.command import run_mixq
from support.graphs import chain, error, run, samples

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.data.load import data_files
from mixq_onnx.graph import save
from mixq_onnx.support.files import atomic_write, check_outputs, replacing

FEEDS = samples(9, 64)
QUANTIZE = ["quantize", "m.onnx", "--calib", "data.npz"]
COMPARE = ["compare", "m.onnx", "q.onnx", "--data", "data.npz"]


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(), "m.onnx")
    np.savez("data.npz", x=np.stack([feed["x"] for feed in FEEDS]))
    mixq_onnx.quantize("m.onnx", "q.onnx", calib=FEEDS)


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    ("command", "victim"),
    [
        ([*QUANTIZE, "-o"], "m.onnx"),
        ([*QUANTIZE, "-o", "new.onnx", "--save-stats"], "data.npz"),
        ([*QUANTIZE, "-o", "new.onnx", "--save-plan"], "m.onnx"),
        ([*COMPARE, "--json"], "data.npz"),
        ([*COMPARE, "--html"], "q.onnx"),
        (["export", "--native", "q.onnx", "-o"], "q.onnx"),
    ],
)
def test_no_detour_leads_an_output_onto_an_input(command, victim, capsys):
    os.symlink(f"absent/../{victim}", "dangling")
    before = everything()
    for detour in (f"absent/../{victim}", f"absent/deeper/../../{victim}", "dangling"):
        outcome = run_mixq(capsys, *command, detour)
        assert (outcome.code, "would overwrite the input" in outcome.err) == (2, True)
    assert everything() == before


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        (["a.json", None, "absent/../a.json"], "name the same file"),
        (["a.json", "link"], "name the same file"),
        (["a", "a/b.json"], "the other's folder"),
        (["absent/"], "is a folder"),
        (["absent/.."], "is a folder"),
        (["m.onnx/../a.json"], "not a folder"),
        (["loop"], "loop: can't write"),
    ],
)
def test_outputs_that_cannot_all_be_written_are_refused(outputs, cause):
    os.symlink("a.json", "link")
    os.symlink("loop", "loop")
    with pytest.raises(MixQError, match=cause):
        check_outputs(outputs)


def test_every_file_that_a_folder_of_samples_is_read_from_counts_as_an_input():
    for name in ("arrays/A.NPZ", "arrays/report.json", "saved/feeds.json"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    assert data_files("arrays") == [Path("arrays/A.NPZ")]
    assert data_files("saved") == [Path("saved/feeds.json")]


def test_a_slash_makes_the_output_a_folder(capsys):
    assert run_mixq(capsys, "export", "--native", "q.onnx", "-o", "new/").code == 0
    assert error(run(chain(), FEEDS), run("new/q.onnx", FEEDS)) < 0.03
    assert "would overwrite the input" in run_mixq(capsys, "export", "--native", "q.onnx", "-o", "./").err
    assert "is a folder" in run_mixq(capsys, *COMPARE, "--json", "report/").err
    assert not Path("report").exists()


def test_a_harmless_detour_can_be_opened_as_it_was_typed():
    mixq_onnx.quantize("m.onnx", "absent/../new.onnx", calib=FEEDS)
    assert Path("absent/../new.onnx").read_bytes() == Path("q.onnx").read_bytes()


@pytest.mark.parametrize("limit", [save.ONE_FILE_LIMIT, 0])
def test_a_linked_output_is_followed_and_keeps_its_mode(limit, monkeypatch):
    monkeypatch.setattr(save, "ONE_FILE_LIMIT", limit)
    os.symlink("store/real.onnx", "link.onnx")
    mixq_onnx.quantize("m.onnx", "link.onnx", calib=FEEDS, outliers=4)
    os.chmod("store/real.onnx", 0o640)
    files = mixq_onnx.quantize("m.onnx", "link.onnx", calib=FEEDS, outliers=8).files
    assert all(file.is_symlink() for file in files)
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o640}
    assert set(Path("store").resolve().iterdir()) == {file.resolve() for file in files}
    assert set(Path().glob("*.data")) == set(files[1:])
    for name in ("link.onnx", "store/real.onnx"):
        assert mixq_onnx.compare("m.onnx", name, FEEDS).passed


def test_a_file_that_a_library_writes_keeps_its_mode():
    os.chmod("q.onnx", 0o600)
    with replacing("q.onnx") as name:
        name.write_text("new")
    assert (Path("q.onnx").read_text(), stat.S_IMODE(os.stat("q.onnx").st_mode)) == ("new", 0o600)


def test_a_failed_write_names_the_file_that_failed(monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr(save, "ONE_FILE_LIMIT", 0)
    before = everything()
    with pytest.raises(MixQError, match=r"^a\.json: can't write: No space"), atomic_write("a.json"):
        pass
    with pytest.raises(MixQError, match=r"q\.onnx\.<hash>\.data, the weights of q\.onnx: can't write: No space"):
        mixq_onnx.quantize("m.onnx", "q.onnx", calib=FEEDS)
    assert everything() == before

"""Nothing is lost: not the source, and not the previous output."""

import multiprocessing
import os
import shutil
import signal

import onnx
import pytest
from support import writers
from support.graphs import chain, error, run, samples

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.graph import save

FEEDS = samples(9, 64)


@pytest.fixture(params=["one file", "external data"])
def layout(request, monkeypatch):
    limit = save.ONE_FILE_LIMIT if request.param == "one file" else 0
    monkeypatch.setattr(save, "ONE_FILE_LIMIT", limit)
    return limit


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    onnx.save(chain(), tmp_path / "in" / "m.onnx", save_as_external_data=True, location="m.data")
    return tmp_path / "in" / "m.onnx"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "q.onnx"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def whole(path):
    """The model with all its data read."""
    return onnx.load(path).SerializeToString()


def start(target, *arguments):
    """A real process, forked from a server that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mixq_onnx.pipeline"])
    process = context.Process(target=target, args=arguments)
    process.start()
    return process


def finish(process):
    process.join(120)
    return process.exitcode


def test_the_source_and_its_folder_are_untouched_and_a_rerun_gives_the_same_bytes(source, out, layout):
    def state():
        return contents(source.parent), [file.stat().st_mtime_ns for file in (source.parent, source)]

    before = state()
    files = mixq_onnx.quantize(source, out, calib=FEEDS).files
    first = contents(out.parent)
    assert sorted(first) == [file.name for file in files]
    assert len(files) == (1 if layout else 2)
    assert finish(start(writers.write, source, out, layout, "auto")) == 0  # another process has another hash seed
    assert contents(out.parent) == first
    assert state() == before


def test_nothing_is_left_in_the_temporary_folder(source, out, layout, tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    mixq_onnx.quantize(source, out, calib=FEEDS)
    assert not contents(temporary)


def test_an_output_folder_can_be_moved(source, out, layout):
    mixq_onnx.quantize(source, out, calib=FEEDS)
    moved = out.parent.rename(out.parent.with_name("moved é")) / out.name
    shutil.rmtree(source.parent)
    onnx.checker.check_model(moved, full_check=True)
    assert error(run(chain(), FEEDS), run(moved, FEEDS)) < 0.03


@pytest.mark.parametrize("alias", ["itself", "dotted", "link", "hard link", "its data"])
def test_an_output_that_is_the_input_is_refused(source, alias):
    path = {"itself": source, "dotted": source.parent / ".." / "in" / "m.onnx", "its data": source.with_name("m.data")}
    path = path.get(alias, source.with_name("other.onnx"))
    if "link" in alias:
        (os.symlink if alias == "link" else os.link)(source, path)
    before = contents(source.parent)
    for options in ({"output": path}, {"save_stats": path}):
        with pytest.raises(MixQError, match="would overwrite the input"):
            mixq_onnx.quantize(source, calib=FEEDS, **options)
    assert contents(source.parent) == before


def test_a_path_that_cannot_be_written_is_refused_before_the_samples_are_read(source, tmp_path):
    unread = (pytest.fail("read") for _ in "x")
    for path, cause in (
        (tmp_path, "is a folder"),
        (source / "q.onnx", "not a folder"),
        (tmp_path / ("q" * 250), "too long"),
    ):
        with pytest.raises(MixQError, match=cause):
            mixq_onnx.quantize(source, path, calib=unread)


def test_old_data_is_removed_unless_a_copy_or_the_source_needs_it(source, out, monkeypatch):
    monkeypatch.setattr(save, "ONE_FILE_LIMIT", 0)
    mixq_onnx.quantize(source, out, calib=FEEDS, include="fc0")
    backup, saved = shutil.copy(out, out.with_name("q.onnx.bak")), whole(out)
    mixq_onnx.quantize(source, out, calib=FEEDS, include="fc1")
    renamed = out.rename(out.with_name("half-done"))
    halfway = onnx.load(renamed, "protobuf")
    mixq_onnx.quantize(renamed, out, calib=FEEDS)
    assert (onnx.load(backup, "protobuf").SerializeToString(), onnx.load(renamed, "protobuf")) == (saved, halfway)
    for file in (backup, renamed):
        os.unlink(file)
    monkeypatch.undo()
    mixq_onnx.quantize(source, out, calib=FEEDS)
    assert list(contents(out.parent)) == [out.name]


def test_a_kill_at_any_step_leaves_the_old_output_or_the_new_one(source, out, layout):
    mixq_onnx.quantize(source, out, calib=FEEDS, outliers=8)
    new = whole(out)
    seen, step = set(), 0
    while True:
        mixq_onnx.quantize(source, out, calib=FEEDS, outliers=4)
        old = whole(out)
        assert len(contents(out.parent)) == (1 if layout else 2)  # what the kill left has been cleared away
        code = finish(start(writers.write_until_killed, source, out, layout, 8, step := step + 1))
        assert whole(out) in (old, new)
        if code == 0:
            break
        assert code == -signal.SIGKILL
        seen.add(whole(out))
    assert seen == {old, new}


def test_a_full_disk_leaves_the_old_output(source, out, layout):
    size = mixq_onnx.quantize(source, out, calib=FEEDS, outliers=8).files[-1].stat().st_size
    mixq_onnx.quantize(source, out, calib=FEEDS, outliers=4)
    before = contents(out.parent)
    for room in (0, size // 2, size - 1):  # for the scratch files first, and at last only for the output
        assert finish(start(writers.write_with_room, source, out, layout, 8, room)) == 2
        assert contents(out.parent) == before


def test_runs_at_the_same_time_do_not_collide(source, out, layout):
    counts, expected = (2, 4, 8), []
    for count in counts:
        mixq_onnx.quantize(source, out, calib=FEEDS, outliers=count)
        expected.append(whole(out))
    own = [out.with_name(f"{count}.onnx") for count in counts]
    jobs = [*zip(own, counts, strict=True), *((out, count) for count in counts)]
    processes = [start(writers.write, source, path, layout, count, 3) for path, count in jobs]
    assert [finish(process) for process in processes] == [0] * len(jobs)
    assert [whole(path) for path in own] == expected
    assert whole(out) in expected
    assert len(contents(out.parent)) == (4 if layout else 8)

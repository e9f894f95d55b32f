"""A folder is whole at every moment: the earlier output or the new one, and always the user's files."""

import itertools
import multiprocessing
import os
import shutil
import signal

import onnx
import pytest
from support import switching
from support.graphs import chain

from mixq_onnx import MixQError
from mixq_onnx.graph.save import is_data_file
from mixq_onnx.storage.manifest import MANIFEST
from mixq_onnx.storage.swap import clear_drafts, files_in


def source_folder(folder, graphs, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    for name, layers in graphs.items():
        onnx.save(chain(layers), folder / name)
    return folder


@pytest.fixture
def old(tmp_path):
    texts = {"config.json": "old", "2_Dense/config.json": "old"}
    return source_folder(tmp_path / "old", {"model.onnx": 1, "decoder.onnx": 1}, texts)


@pytest.fixture
def new(tmp_path):
    return source_folder(tmp_path / "new", {"model.onnx": 2}, {"config.json": "new", "1_Pooling/config.json": "new"})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "outputs" / "out"


def seen(folder):
    """What a program reads by name. ONNX itself loads each graph, with its weights."""
    names = [name for name in files_in(folder) if name[0] != "." and not is_data_file(name)]
    files = {name: folder / name for name in names if (folder / name).exists()}
    return {name: onnx.load(file) if file.suffix == ".onnx" else file.read_bytes() for name, file in files.items()}


def everything(folder):
    """All that is in the folder and beside it, and whether it is a link."""
    return {path.relative_to(folder.parent): path.is_symlink() for path in folder.parent.rglob("*")}


def start(target, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mixq_onnx.pipeline", "mixq_onnx.storage.folder", "pytest"])
    process = context.Process(target=target, args=arguments)
    process.start()
    return process


def run(target, *arguments):
    process = start(target, *arguments)
    process.join(120)
    return process.exitcode


def with_users_files(source, out):
    switching.write(source, out)
    (out / "notes").mkdir(exist_ok=True)
    (out / "notes/mine.txt").write_text("mine")
    return seen(out), everything(out)


@pytest.mark.parametrize("fatal", [signal.SIGKILL, None], ids=["killed", "full disk"])
def test_a_stop_at_any_step_leaves_the_old_folder_or_the_new_one(old, new, out, fatal):
    states = [with_users_files(source, out) for source in (new, old)]
    reached, inode = set(), out.stat().st_ino
    for step in itertools.count(1):
        code = run(switching.write_until, new, out, step, fatal)
        after = seen(out)
        assert after in (states[0][0], states[1][0]), step
        if code == 0:
            break
        assert code in ([-fatal] if fatal else [2, 3])
        reached.add(which := int(after == states[1][0]))
        clear_drafts(out)
        assert (seen(out), everything(out)) == states[which], step
        switching.write(old, out)
    assert (reached, out.stat().st_ino) == ({0, 1}, inode)


def test_a_new_folder_appears_whole_and_the_next_run_clears_what_a_terminated_one_left(new, out):
    switching.write(new, out)
    whole, reached = (seen(out), everything(out)), set()
    for step in itertools.count(1):
        shutil.rmtree(out)
        if run(switching.write_until, new, out, step, signal.SIGTERM) == 0:
            break
        reached.add(out.exists())
        assert not out.exists() or seen(out) == whole[0]
        switching.write(new, out)
        assert (seen(out), everything(out)) == whole
    assert reached == {False, True}


def test_where_there_are_no_links_a_mixture_never_has_a_graph(old, new, out):
    states = [with_users_files(source, out) for source in (new, old)]
    for step in itertools.count(1):
        code = run(switching.write_until, new, out, step, signal.SIGKILL, False)
        after = seen(out)
        is_part_of_one = any(all(state.get(name) == x for name, x in after.items()) for state, _ in states)
        assert is_part_of_one
        if "model.onnx" in after:
            assert after.keys() | {"decoder.onnx"} in [state.keys() | {"decoder.onnx"} for state, _ in states]
        if code == 0:
            break
        assert with_users_files(old, out) == states[1]
    assert (after, everything(out)) == states[0]


def test_a_file_too_large_for_the_disk_changes_nothing(old, new, out):
    before = with_users_files(old, out)
    assert run(switching.write_with_room, new, out, 4096) == 2
    assert (seen(out), everything(out)) == before


@pytest.mark.parametrize("name", [".", "link", "absent/../."])
def test_the_folder_may_be_the_working_directory_or_a_link(old, new, out, name, tmp_path, monkeypatch):
    expected = with_users_files(new, out)[0]
    switching.write(old, out)
    (tmp_path / "link").symlink_to(out)
    monkeypatch.chdir(tmp_path if name == "link" else out)
    switching.write(new, name)
    assert seen(out) == expected
    assert (tmp_path / "link").is_symlink()
    assert os.path.samefile(name, out)


def test_runs_at_the_same_time_leave_one_whole_output(old, new, out):
    states = []
    for source in (old, new):
        switching.write(source, out)
        states.append((seen(out), everything(out)))
    shutil.rmtree(out)
    processes = [start(switching.write, source, out) for source in (old, new) * 3]
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0] * 6
    assert (seen(out), everything(out)) in states


def test_what_appears_during_the_work_is_not_overwritten(old, new, out):
    with pytest.raises(MixQError, match="for another model, 'first'"):
        switching.write(new, out, "second", meanwhile=lambda: switching.write(old, out, "first"))
    assert (seen(out)["config.json"], os.listdir(out.parent)) == (b"old", ["out"])
    assert b"second" not in (out / MANIFEST).read_bytes()

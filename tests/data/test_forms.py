"""Every form of array data gives the same feeds."""

import gc
import subprocess
import sys
import tempfile
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from polygraphy.json import save_json
from support.feeds import assert_same_feeds, declared

from mixq_onnx.data import load_feeds

INPUTS = [declared("x", ["batch", 3], TensorProto.FLOAT), declared("n", ["batch"])]
X, N = np.arange(12, dtype=np.float32).reshape(4, 3), np.arange(4, dtype=np.int64)
FEEDS = [{"x": X[i : i + 1], "n": N[i : i + 1]} for i in range(4)]


def npz_folder(folder):
    for index, feed in enumerate(FEEDS):
        np.savez(folder / f"{index}.npz", **feed)
    (folder / "._0.npz").write_bytes(b"left by macOS")
    (folder / "notes.txt").write_text("not a sample")
    return folder


def batch_axis_npz(folder):
    np.savez_compressed(folder / "all.npz", x=np.asfortranarray(X), n=N.astype(">i4"))
    return folder / "all.npz"


def extra_axis_npz(folder):
    np.savez(folder / "all.npz", x=X[:, None].astype(np.float64), n=N[:, None].astype(np.uint8))
    return (folder / "all.npz").rename(folder / "ALL.NPZ")


def npy_per_input(folder):
    np.save(folder / "x.npy", X)
    np.save(folder / "n.npy", N)
    return folder


def nested(pattern):
    def write(folder):
        for index, feed in enumerate(FEEDS):
            for name, array in feed.items():
                path = folder / pattern.format(index=index, name=name)
                path.parent.mkdir(exist_ok=True)
                np.save(path, array)
        return folder

    return write


def polygraphy_file(folder):
    save_json(FEEDS, str(folder / "inputs.json"))
    return folder / "inputs.json"


def polygraphy_folder(folder):
    for index, feed in enumerate(FEEDS):
        save_json(feed, str(folder / f"{index:010}.json"))
    return folder


def script(name, function):
    def write(folder):
        (folder / name).write_text(
            f"def {function}():\n"
            "    for i in range(4):\n"
            "        yield {'x': [[3 * i, 3 * i + 1, 3 * i + 2]], 'n': [i]}\n"
        )
        return f"{folder / name}{'' if function == 'load_data' else ':' + function}"

    return write


def generator_reusing_its_buffers(folder):
    buffers = {name: array.copy() for name, array in FEEDS[0].items()}
    for feed in FEEDS:
        for name, array in feed.items():
            buffers[name][:] = array
        yield buffers


FORMS = {
    **{form.__name__: form for form in (npz_folder, batch_axis_npz, extra_axis_npz, npy_per_input)},
    **{form.__name__: form for form in (polygraphy_file, polygraphy_folder, generator_reusing_its_buffers)},
    "folder_per_input": nested("{name}/{index}.npy"),
    "folder_per_sample": nested("{index}/{name}.npy"),
    "script": script("loader.py", "load_data"),
    "named_function": script("LOADER.PY", "mine"),
    "list": lambda folder: FEEDS,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_feeds_again_and_again(form, tmp_path):
    feeds = load_feeds(FORMS[form](tmp_path), INPUTS)
    gc.collect()
    assert_same_feeds(feeds, FEEDS)
    assert_same_feeds(feeds, FEEDS)
    assert_same_feeds(feeds[1::2], FEEDS[1::2])


def test_a_single_input_needs_no_name(tmp_path):
    expected = [{"x": feed["x"]} for feed in FEEDS]
    (tmp_path / "each").mkdir()
    for index, feed in enumerate(expected):
        np.save(tmp_path / "each" / f"{index}.npy", feed["x"])
    np.save(tmp_path / "all.npy", X)
    assert_same_feeds(load_feeds(tmp_path / "each", INPUTS[:1]), expected)
    assert_same_feeds(load_feeds(tmp_path / "all.npy", INPUTS[:1]), expected)


def test_a_fixed_batch_takes_that_many_rows_and_a_scalar_serves_all(tmp_path):
    np.savez(tmp_path / "all.npz", x=X, k=np.int64(7))
    feeds = load_feeds(tmp_path / "all.npz", [declared("x", [2, 3], TensorProto.FLOAT), declared("k", [])])
    assert_same_feeds(feeds, [{"x": X[:2], "k": np.array(7)}, {"x": X[2:], "k": np.array(7)}])


def test_samples_are_evenly_spaced_and_an_endless_generator_is_cut(tmp_path):
    assert_same_feeds(load_feeds(npz_folder(tmp_path), INPUTS, samples=2), [FEEDS[0], FEEDS[3]])
    assert_same_feeds(load_feeds(iter(lambda: FEEDS[0], None), INPUTS, samples=3), [FEEDS[0]] * 3)


def test_bfloat16_survives_numpys_files(tmp_path):
    inputs, feed = [declared("x", ["b", 3], TensorProto.BFLOAT16)], {"x": X.astype(ml_dtypes.bfloat16)}
    np.savez(tmp_path / "0.npz", **feed)
    for source in (tmp_path, iter([feed]), [{"x": X}]):
        assert_same_feeds(load_feeds(source, inputs), [feed])


def test_samples_stay_out_of_memory_and_leave_no_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tracemalloc.start()
    feeds = load_feeds(({"x": np.ones((100_000, 3), np.float32)} for _ in range(30)), INPUTS[:1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * feeds[0]["x"].nbytes
    assert not list(tmp_path.iterdir())


def test_polygraphys_json_is_read_without_pytorch(tmp_path):
    code = (
        "import sys, onnx; from mixq_onnx.data import load_feeds\n"
        "inputs = [onnx.helper.make_tensor_value_info(name, 1, None) for name in 'xn']\n"
        "print(len(load_feeds(sys.argv[1], inputs)), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, polygraphy_file(tmp_path)]).split() == [b"4", b"False"]

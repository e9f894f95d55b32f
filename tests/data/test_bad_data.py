"""Bad data gets a message that names the file and the cause."""

import io
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto
from support.feeds import declared

from mixq_onnx import MixQError
from mixq_onnx.data import inputs as limits
from mixq_onnx.data import load_feeds

INPUTS = [declared("x", ["batch", 3], TensorProto.FLOAT16)]
GOOD = np.ones((1, 3), np.float16)


def refusal(source, inputs=INPUTS, **options):
    with pytest.raises(MixQError) as error:
        load_feeds(source, inputs, **options)
    return str(error.value)


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ({"y": GOOD}, "lacks 'x' and has the unknown 'y'"),
        ({"x": GOOD, "labels": GOOD}, "has the unknown 'labels'"),
        ({"x": np.ones((1, 4))}, "has shape [1, 4], but the model takes [batch, 3]"),
        ({"x": np.ones(3)}, "Add a batch axis"),
        ({"x": GOOD * np.nan}, "contains NaN"),
        ({"x": GOOD * -np.inf}, "contains infinity"),
        ({"x": np.full((1, 3), 1e6)}, "holds 1000000.0, which doesn't fit the model's type float16"),
        ({"x": np.full((1, 3), 1e-20)}, "holds 1e-20"),
        ({"x": np.full((1, 3), 2049)}, "holds 2049"),
        ({"x": np.full((1, 3), "a")}, "but the model takes float16"),
        ({"x": GOOD.astype(complex)}, "complex128"),
        ({"x": GOOD.astype(object)}, "can't be read as an .npz file"),
    ],
)
def test_a_bad_sample_among_good_ones(sample, cause, tmp_path):
    np.savez(tmp_path / "0.npz", x=GOOD)
    np.savez(tmp_path / "1.npz", **sample)
    message = refusal(tmp_path)
    assert message.startswith(str(tmp_path / "1.npz"))
    assert cause in message


@pytest.mark.parametrize(
    ("value", "element_type"),
    [
        (2**31, TensorProto.INT32),
        (-1, TensorProto.UINT64),
        (np.uint64(2**63), TensorProto.INT64),
        (1.5, TensorProto.INT64),
        (1e30, TensorProto.INT64),
        (2, TensorProto.BOOL),
    ],
)
def test_a_cast_that_loses_a_value_is_refused(value, element_type):
    assert "doesn't fit" in refusal([{"x": np.array([value])}], [declared("x", [1], element_type)])


def test_an_additive_mask_may_hold_minus_infinity():
    feeds = load_feeds([{"mask": [0, -np.inf]}], [declared("mask", [2], TensorProto.FLOAT16)])
    assert feeds[0]["mask"].tolist() == [0, -np.inf]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.npz", b"", "can't be read as an .npz file"),
        ("a.npy", b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        ("a.json", b"[{", "can't be read as JSON"),
        ("a.json", b"[" * 100_000, "can't be read as JSON"),
        ("a.json", b"[]", "no samples"),
        ("a.json", b"[[1]]", "this is a list"),
        ("a.json", b'[{"x": {"polygraphy_class": "Tensor"}}]', "holds a Polygraphy Tensor"),
        ("a.py", b"x = 1", "defines no function 'load_data'"),
        ("a.py", b"def load_data():\n    yield 1 / 0", "ZeroDivisionError"),
        ("a.py", b"def load_data():\n    return []", "no samples"),
        ("a.py", b"raise SystemExit(0)", "SystemExit"),
        ("a.txt", b"hello", "text needs --tokenizer"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    message = refusal(tmp_path / name)
    assert message.startswith(str(tmp_path / name))
    assert cause in message


def test_no_samples_is_never_random_data(tmp_path):
    assert "no samples" in refusal(tmp_path)
    assert "no samples" in refusal(iter([]))
    assert "no such file" in refusal(tmp_path / "absent")
    assert "no such file" in refusal("")
    assert "not a NoneType" in refusal(None)
    assert "such as [feed]" in refusal({"x": GOOD})
    np.save(tmp_path / "a.npy", GOOD[:0])
    assert "no samples" in refusal(tmp_path / "a.npy")


def test_sample_axes_must_agree(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((3, 3)), n=np.ones(2))
    assert "'x' has 3 and 'n' 2" in refusal(tmp_path / "a.npz", [*INPUTS, declared("n", ["batch"])])
    assert "not whole batches of 2" in refusal(tmp_path / "a.npz", [declared("x", [2, 3]), declared("n", [2])])


def test_a_header_that_claims_terabytes_is_refused_unread(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f2", "fortran_order": False, "shape": (2**40, 3)})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    assert "over the limit of 2 GiB" in refusal(tmp_path)
    assert "can't be read" in refusal(tmp_path / "a.npz")


def test_the_size_limit_holds_for_compressed_files(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SAMPLE_BYTES", 10_000)
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((5000, 3), np.float16))
    assert "over the limit" in refusal(tmp_path)
    assert "over the limit" in refusal(tmp_path / "a.npz")
    np.savez(tmp_path / "a.npz", x=np.zeros((5000, 3), np.float16))
    assert len(load_feeds(tmp_path / "a.npz", INPUTS, samples=2)) == 2


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sampled_from(["folder", "npz", "npy"]), st.floats(0, 0.999), st.none() | st.integers(0, 255))
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path_factory, form, place, byte):
    path = tmp_path_factory.mktemp("damaged") / ("a.npy" if form == "npy" else "a.npz")
    np.save(path, GOOD) if form == "npy" else np.savez_compressed(path, x=GOOD)
    content = path.read_bytes()
    cut = int(place * len(content))
    path.write_bytes(content[:cut] + (b"" if byte is None else bytes([byte]) + content[cut + 1 :]))
    try:
        outcome = load_feeds(path.parent if form == "folder" else path, INPUTS)[0]["x"].shape
    except MixQError as error:
        outcome = str(error)[: len(str(path))]
    assert outcome in ((1, 3), str(path))

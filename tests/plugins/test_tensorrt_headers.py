"""TensorRT's headers are checked against the installed library. These are stand-ins that only state a version."""

import pytest
from support.graphs import chain

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.plugins.tensorrt import native

PLAIN = "#define NV_TENSORRT_MAJOR {} //!< major\n#define NV_TENSORRT_MINOR {}\n"
INDIRECT = "#define FIRST {}\n#define SECOND {}\n#define NV_TENSORRT_MAJOR FIRST\r\n#define NV_TENSORRT_MINOR SECOND\n"


def headers_of(version, folder, form=PLAIN):
    folder.mkdir(exist_ok=True)
    (folder / "NvInferRuntime.h").write_text("class IPluginV3OneRuntime;")
    (folder / "NvInferVersion.h").write_text(form.format(*version.split(".")))
    return folder


@pytest.mark.parametrize("form", [PLAIN, INDIRECT], ids=["plain", "indirect"])
@pytest.mark.parametrize(
    ("ours", "installed"),
    [("10.8", "10.16.1.11"), ("11.1", "11.4.0.106"), ("11.0", "1.5.0.114"), ("10.16", "1.4.0.76"), ("1.6", "1.7.1")],
)
def test_headers_with_the_same_classes_are_taken(ours, installed, form, tmp_path):
    assert "NvInferRuntime.h" in native.find_headers(headers_of(ours, tmp_path, form), installed)


@pytest.mark.parametrize(
    ("ours", "installed", "fault"),
    [
        ("11.1", "10.16.1.11", "of TensorRT 11.1, but TensorRT 10.16 is installed; name those of TensorRT 10 "),
        ("10.8", "11.0.0.114", "of TensorRT 10.8, but TensorRT 11.0 is installed; name those of TensorRT 11 "),
        ("10.8", "1.7.1.116", "but TensorRT-RTX 1.7 is installed; name those of TensorRT 11 "),
        ("1.4", "1.5.0.114", "of TensorRT-RTX 1.4, but"),
        ("x.y", "11.0.0.114", "no NvInferVersion.h that states"),
    ],
)
def test_named_headers_of_another_release_are_refused(ours, installed, fault, tmp_path):
    with pytest.raises(MixQError, match=fault):
        native.find_headers(headers_of(ours, tmp_path), installed)


def test_system_headers_of_another_release_are_passed_over(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv(native.VARIABLE, raising=False)
    monkeypatch.setattr(native, "_SYSTEM_FOLDERS", [headers_of(each, tmp_path / each) for each in ("10.8", "11.1")])
    assert b"MAJOR 11" in native.find_headers(installed="11.4.0")["NvInferVersion.h"]
    assert "has the headers of TensorRT 10.8" in caplog.text
    assert native.find_headers(installed="12.0.0") is None


def test_a_build_checks_them_first(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    with pytest.raises(MixQError, match=r"has the headers of TensorRT 99\.0"):
        mixq_onnx.build(chain(1), tensorrt_include=headers_of("99.0", tmp_path))

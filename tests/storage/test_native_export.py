"""`mixq export --native -o FOLDER/` follows the rules of every output folder."""

import onnx
import pytest
from support.graphs import chain

import mixq_onnx


def test_an_export_into_a_folder_replaces_only_an_earlier_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(), "model.onnx")
    for scheme in ("w8a16", "w4a16"):
        mixq_onnx.quantize("model.onnx", "q/", scheme=scheme)
        (file,) = mixq_onnx.export_native("q/model.onnx", "native/").files
        assert file.samefile("native/model.onnx")
    mixq_onnx.quantize("model.onnx", "single/model.onnx", scheme="w8a16")
    for output in ("./", "single/"):
        with pytest.raises(mixq_onnx.MixQError, match="which is no earlier output"):
            mixq_onnx.export_native("q/model.onnx", output)

"""All the C++ compiles with no warning. Users' builds have no -Werror, since their compilers are not ours to choose."""

import os
from pathlib import Path

import pytest
from support.native import compiled, write_headers

from mixq_onnx.plugins.tensorrt import native

ROOT = Path(__file__).parents[2]
SOURCES = sorted(file for folder in ("plugins", "tests", "docs") for file in (ROOT / folder).rglob("*.cc"))


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: str(source.relative_to(ROOT)))
def test_no_warnings(source, tmp_path):
    text, include = source.read_text(), tmp_path
    if "#include <NvInfer" in text:
        write_headers(native.find_headers() or pytest.skip(f"{native.VARIABLE} names no headers"), include)
    if "#include <onnxruntime" in text:
        include = os.environ.get("MIXQ_ONNXRUNTIME_INCLUDE") or pytest.skip("MIXQ_ONNXRUNTIME_INCLUDE is not set")
    assert compiled("-O2", "-c", "-Wall", "-Wextra", "-Werror", "-isystem", include, source)

"""Recognizing our own output where no manifest lists it: a single file, or a folder from an earlier release."""

import filecmp
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from onnx import ModelProto

from mixq_onnx.graph.load import read_graph
from mixq_onnx.graph.walk import all_tensors, model_nodes
from mixq_onnx.ops.builder import is_mixq
from mixq_onnx.support.errors import MixQError

LIBRARY = "libmixq_ops.so"
"""It tells a folder of `build` from one of `quantize`."""
_ONCE_COPIED = ("config*.json", "*_config.json", "tokenizer*.json", "vocab.*", "*.model", "*.jinja", "LICENSE*")


def quantized_graph(file: Path) -> ModelProto | None:
    """Return a file's graph if it has MixQ nodes or is a native export of them."""
    with suppress(MixQError):  # It is absent, or no model.
        proto, _ = read_graph(file)
        if has_mixq_nodes(proto) or _is_native_export(proto):
            return proto
    return None


def has_mixq_nodes(proto: ModelProto) -> bool:
    return any(is_mixq(node.op_type) for node in model_nodes(proto))


def _is_native_export(proto: ModelProto) -> bool:
    dequantizes = any(node.op_type == "DequantizeLinear" for node in model_nodes(proto))
    return dequantizes and any(".native." in tensor.name for tensor in all_tensors(proto))


def could_come_from(earlier: ModelProto, source: ModelProto) -> bool:
    """Return whether two graphs have the same outputs, and agree on the fixed sizes of their inputs and outputs."""
    if {value.name for value in earlier.graph.output} != {value.name for value in source.graph.output}:
        return False
    old, new = map(_fixed_sizes, (earlier, source))
    return all(new.get(axis, size) == size for axis, size in old.items())


def _fixed_sizes(proto: ModelProto) -> dict[tuple[str, int], int]:
    values = (*proto.graph.input, *proto.graph.output)
    axes = ((value.name, *axis) for value in values for axis in enumerate(value.type.tensor_type.shape.dim))
    return {(name, index): axis.dim_value for name, index, axis in axes if axis.dim_value > 0}


def is_earlier_copy(file: Path, original: Path) -> bool:
    """Return whether a file is a copy of the original, or of an earlier state of it.

    Only a configuration can show the latter: it has mostly the same fields, and the same type of model.
    """
    with suppress(OSError, ValueError, AttributeError):
        if filecmp.cmp(file, original, shallow=False):
            return True
        old, new = (json.loads(each.read_bytes()) for each in (file, original))
        return 2 * len(old.keys() & new.keys()) >= len(old) and old.get("model_type") == new.get("model_type")
    return False


def needless_copies(folder: Path, copies: Mapping[str, Path], source_folders: Iterable[Path]) -> list[str]:
    """List what an earlier release copied though the model doesn't need it. The source still has the same bytes."""
    found = {file for pattern in _ONCE_COPIED for file in folder.glob(pattern) if file.name not in copies}
    pairs = ((file, source / file.name) for source in source_folders for file in found)
    return sorted(
        file.name
        for file, original in pairs
        if original.is_file() and file.is_file() and not file.samefile(original) and filecmp.cmp(file, original, False)
    )

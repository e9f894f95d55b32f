"""A made-up feed for timing a model, from `--shape` flags."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from mixq_onnx.data import Feed
from mixq_onnx.data.inputs import Input, check_size, is_float
from mixq_onnx.graph.model import Model
from mixq_onnx.plugins.tensorrt.profiles import Shape
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import listed

_SHAPE = r"\s*[0-9]+(?:\s*[xX]\s*[0-9]+)*\s*"
_TOKEN_IDS = 100  # Any vocabulary has this many.


def feed_for(model: Model, flags: Sequence[str]) -> Feed:
    """Return a feed with shapes such as `input_ids:8x128`. Dimensions of the same name in other inputs follow."""
    inputs = {spec.name: spec for spec in map(Input.of, model.inputs)}
    shapes = dict(_parsed(flag, inputs) for flag in flags)
    sizes = {
        dim: size
        for name, shape in shapes.items()
        for dim, size in zip(inputs[name].shape or (), shape, strict=False)
        if isinstance(dim, str) and dim != "?"
    }
    for name, spec in inputs.items():
        if name not in shapes and spec.shape is not None and all(isinstance(d, int) or d in sizes for d in spec.shape):
            shapes[name] = tuple(dim if isinstance(dim, int) else sizes[dim] for dim in spec.shape)
    if missing := [name for name in inputs if name not in shapes]:
        raise MixQError(
            f"the shape of {listed(missing)} is open: give --data, or --shape {missing[0]}:SHAPE, as in input_ids:8x128"
        )
    return {name: _values(spec, shapes[name]) for name, spec in inputs.items()}


def _parsed(flag: str, inputs: Mapping[str, Input]) -> tuple[str, Shape]:
    """Read NAME:SHAPE, or the typical shape of the NAME:MIN:OPT:MAX that `mixq build` takes."""
    for name in sorted(inputs, key=len, reverse=True):  # A name may hold colons.
        parts = flag.removeprefix(f"{name}:").split(":")
        if flag.startswith(f"{name}:") and len(parts) in (1, 3) and all(re.fullmatch(_SHAPE, part) for part in parts):
            return name, tuple(map(int, parts[len(parts) // 2].lower().split("x")))
    raise MixQError(f"--shape '{flag}' is not NAME:SHAPE, as in input_ids:8x128, for one of {listed(list(inputs))}")


def _values(spec: Input, shape: Shape) -> np.ndarray:
    check_size(math.prod(shape) * spec.dtype.itemsize, f"--shape for '{spec.name}'")
    name, random = spec.name.lower(), np.random.default_rng(0)
    values: np.ndarray
    if "mask" in name or spec.dtype == bool:
        values = np.ones(shape, bool)
    elif is_float(spec.dtype):
        values = random.standard_normal(shape, np.float32)
    elif "position" in name and shape:
        values = np.broadcast_to(np.arange(shape[-1]), shape)
    else:
        values = random.integers(_TOKEN_IDS if name.endswith("input_ids") else 1, size=shape)
    return np.array(values, spec.dtype, order="C")

"""The range of shapes that an engine accepts."""

import re
from collections.abc import Iterable, Mapping, Sequence

from onnx import ValueInfoProto

from mixq_onnx.data.inputs import listed
from mixq_onnx.errors import MixQError

Shape = tuple[int, ...]
Range = tuple[Shape, Shape, Shape]
"""The smallest shape, the one to optimize for, and the largest."""
ShapesArgument = Mapping[str, Sequence[Sequence[int]]] | Iterable[str] | str

_SHAPE = r"\s*([0-9]+(?:\s*[xX]\s*[0-9]+)*)\s*"
_FLAG = re.compile(f"(.+):{_SHAPE}:{_SHAPE}:{_SHAPE}", re.DOTALL)  # a name may hold colons


def profile_for(inputs: Sequence[ValueInfoProto], shapes: ShapesArgument, model: str) -> dict[str, Range]:
    """A range for every input with a dynamic dimension, checked against the model."""
    given = _by_name(shapes)
    if unknown := [name for name in given if name not in {value.name for value in inputs}]:
        raise MixQError(f"{model} has no input {listed(unknown)}. Its inputs are {listed([v.name for v in inputs])}.")
    profile = {}
    sizes: dict[int | str, list[int]] = {}
    for value in inputs:
        if not value.type.tensor_type.HasField("shape"):
            raise MixQError(f"{model}: input '{value.name}' has no stated rank, which TensorRT needs")
        dims = [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in _dims(value)]
        if value.name in given:
            _check(value.name, dims, given[value.name])
            sizes |= {dim: size for dim, *size in zip(dims, *given[value.name], strict=True) if dim}
        if any(isinstance(dim, str) for dim in dims):
            profile[value.name] = dims
    return {name: given.get(name) or _inferred(name, dims, sizes, model) for name, dims in profile.items()}


def covering(feeds: Iterable[Mapping]) -> dict[str, Range]:
    """The range that takes all these feeds."""
    seen: dict[str, list[Shape]] = {}
    for feed in feeds:
        for name, array in feed.items():
            seen.setdefault(name, []).append(array.shape)
    largest = {name: tuple(map(max, zip(*shapes, strict=True))) for name, shapes in seen.items()}
    return {name: (tuple(map(min, zip(*seen[name], strict=True))), top, top) for name, top in largest.items()}


def _dims(value: ValueInfoProto) -> Sequence:
    return value.type.tensor_type.shape.dim


def _by_name(shapes: ShapesArgument) -> dict[str, Range]:
    pairs = (
        shapes.items() if isinstance(shapes, Mapping) else map(_parsed, [shapes] if isinstance(shapes, str) else shapes)
    )
    given: dict[str, Range] = {}
    for name, three in pairs:
        if name in given:
            raise MixQError(f"--shape names '{name}' twice")
        try:
            low, best, high = (tuple(map(int, shape)) for shape in three)
        except (TypeError, ValueError) as error:
            raise MixQError(
                f"input '{name}' needs three shapes, the smallest, typical and largest, not {three}"
            ) from error
        given[name] = low, best, high
    return given


def _parsed(flag: str) -> tuple[str, list[list[str]]]:
    if not (match := _FLAG.fullmatch(flag)):
        raise MixQError(f"--shape '{flag}' is not NAME:MIN:OPT:MAX, as in input_ids:1x2:4x128:8x256")
    return match[1], [shape.lower().split("x") for shape in match.groups()[1:]]


def _check(name: str, dims: Sequence[int | str], shapes: Range) -> None:
    declared = "x".join(str(dim) or "?" for dim in dims)
    for shape in shapes:
        if len(shape) != len(dims) or any(d != size for d, size in zip(dims, shape, strict=True) if isinstance(d, int)):
            raise MixQError(f"--shape gives '{name}' the shape {'x'.join(map(str, shape))}, but it is {declared}")
    if not all(0 <= low <= best <= high < 2**31 for low, best, high in zip(*shapes, strict=True)):
        raise MixQError(f"--shape for '{name}': every dimension needs 0 <= MIN <= OPT <= MAX < 2^31")


def _inferred(name: str, dims: Sequence[int | str], sizes: Mapping, model: str) -> Range:
    """From the dimensions of the same name in other inputs."""
    if any(isinstance(dim, str) and dim not in sizes for dim in dims):
        declared = "x".join(str(dim) or "?" for dim in dims)
        raise MixQError(f"{model}: input '{name}' is {declared}, so it needs --shape {name}:MIN:OPT:MAX")
    low, best, high = zip(*(sizes[dim] if isinstance(dim, str) else [dim] * 3 for dim in dims), strict=True)
    return low, best, high

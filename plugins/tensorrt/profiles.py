"""The range of shapes that an engine accepts.

A shape tensor is an input whose values decide a shape, such as the end of a Slice. Its range is one of values.
"""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from onnx import ValueInfoProto

from mixq_onnx.graph.types import declared_dims, rank
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import listed

Shape = tuple[int, ...]
Range = tuple[Shape, Shape, Shape]
"""The smallest shape, the one to optimize for, and the largest."""
ShapesArgument = Mapping[str, Sequence[Sequence[int] | int]] | Iterable[str] | str
Dims = Sequence[int | str]
"""An input's declared shape. A dynamic dimension is its name, which may be empty."""

_SHAPE = r"\s*(-?[0-9]+(?:\s*[xX]\s*-?[0-9]+)*)\s*"
_FLAG = re.compile(f"(.+):{_SHAPE}:{_SHAPE}:{_SHAPE}", re.DOTALL)  # a name may hold colons


def profile_for(
    inputs: Sequence[ValueInfoProto],
    shapes: ShapesArgument,
    model: str,
    shape_tensors: Collection[str] = (),
    unused: Collection[str] = (),
) -> dict[str, Range]:
    """Return a range for every input with a dynamic dimension and for every shape tensor, checked against the model.

    The engine lacks the `unused` inputs. They need no range, but may be given one, so that flags serve every branch.
    """
    given = ranges_by_name(shapes)
    declared = {v.name: _dims(v, model) for v in inputs if v.name in given or v.name not in unused}
    if unknown := [name for name in given if name not in declared]:
        raise MixQError(f"{model} has no input {listed(unknown)}. Its inputs are {listed([v.name for v in inputs])}.")
    sizes: dict[int | str, list[int]] = {}
    for name in filter(given.__contains__, declared):
        if name in shape_tensors:
            _check_values(name, declared[name], given[name])
        elif not declared[name] and given[name] == ((1,),) * 3:
            continue  # A flag can't spell a scalar's shape in any other way.
        elif name not in unused or _dynamic(declared[name]):  # It may be a shape tensor of the other branch.
            _check_shapes(name, declared[name], given[name])
            sizes |= {dim: size for dim, *size in zip(declared[name], *given[name], strict=True) if dim}
    ranged = {
        name: dims
        for name, dims in declared.items()
        if name not in unused and (name in shape_tensors or _dynamic(dims))
    }
    missing = {
        name: dims
        for name, dims in ranged.items()
        if name not in given and (name in shape_tensors or not _dynamic(dims) <= sizes.keys())
    }
    if missing:
        raise MixQError(_request(missing, sizes, shape_tensors, model))
    return {name: given.get(name) or _inferred(dims, sizes) for name, dims in ranged.items()}


def covering(feeds: Iterable[Mapping], shape_tensors: Collection[str] = ()) -> dict[str, Range]:
    """Return the range that takes all these feeds."""
    seen: dict[str, list[Shape]] = {}
    for feed in feeds:
        for name, array in feed.items():
            seen.setdefault(name, []).append(tuple(map(int, array.flat)) if name in shape_tensors else array.shape)
    largest = {name: tuple(map(max, zip(*shapes, strict=True))) for name, shapes in seen.items()}
    return {name: (tuple(map(min, zip(*seen[name], strict=True))), top, top) for name, top in largest.items()}


def ranges_by_name(shapes: ShapesArgument) -> dict[str, Range]:
    """Read ranges in any of the forms that `build` takes."""
    pairs = (
        shapes.items() if isinstance(shapes, Mapping) else map(_parsed, [shapes] if isinstance(shapes, str) else shapes)
    )
    given: dict[str, Range] = {}
    for name, three in pairs:
        if name in given:
            raise MixQError(f"--shape names '{name}' twice")
        try:
            low, best, high = (tuple(map(int, np.ravel(shape))) for shape in three)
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


def _dims(value: ValueInfoProto, model: str) -> Dims:
    if rank(value.type) is None:
        raise MixQError(f"{model}: input '{value.name}' has no stated rank, which TensorRT needs")
    return declared_dims(value.type)


def _dynamic(dims: Dims) -> set[str]:
    return {dim for dim in dims if isinstance(dim, str)}


def _spelled(dims: Dims) -> str:
    return "x".join(str(dim) or "?" for dim in dims) or "a scalar"


def _value_count(dims: Dims) -> int:
    return math.prod(dim for dim in dims if isinstance(dim, int))


def _check_shapes(name: str, dims: Dims, shapes: Range) -> None:
    for shape in shapes:
        if len(shape) != len(dims) or any(d != size for d, size in zip(dims, shape, strict=True) if isinstance(d, int)):
            fixed = "" if _dynamic(dims) else ". Its values set no shape, so --shape doesn't take those."
            raise MixQError(f"--shape gives '{name}' the shape {_spelled(shape)}, but it is {_spelled(dims)}{fixed}")
    if not all(0 <= low <= best <= high < 2**31 for low, best, high in zip(*shapes, strict=True)):
        raise MixQError(f"--shape for '{name}': every dimension needs 0 <= MIN <= OPT <= MAX < 2^31")


def _check_values(name: str, dims: Dims, values: Range) -> None:
    if {len(part) for part in values} != {count := _value_count(dims)}:
        raise MixQError(f"--shape gives the values of '{name}', so each of MIN, OPT and MAX needs {count} of them")
    if not all(-(2**31) <= low <= best <= high < 2**31 for low, best, high in zip(*values, strict=True)):
        raise MixQError(f"--shape for '{name}': every value needs -2^31 <= MIN <= OPT <= MAX < 2^31")


def _request(
    missing: Mapping[str, Dims], sizes: Iterable[int | str], shape_tensors: Collection[str], model: str
) -> str:
    """Ask for every missing range but those that follow from the ones asked for."""
    lines, following, known = [], [], set(sizes)
    for name, dims in missing.items():
        flag = f"needs --shape {name}:MIN:OPT:MAX"
        if name in shape_tensors:
            values = "its value" if (count := _value_count(dims)) == 1 else f"its {count} values, joined by x"
            lines.append(f"input '{name}' sets a shape, so it {flag} with {values}")
        elif _dynamic(dims) <= known:
            following.append(name)
        else:
            lines.append(f"input '{name}' is [{', '.join(str(dim) or '?' for dim in dims)}], so it {flag}")
            known |= _dynamic(dims) - {""}
    if following:
        lines.append(f"The dimensions of {listed(following)} then follow by their names.")
    return "\n  ".join([f"{model} lacks ranges for its inputs:", *lines])


def _inferred(dims: Dims, sizes: Mapping[int | str, list[int]]) -> Range:
    """Return the range that follows from the dimensions of the same name in other inputs."""
    low, best, high = zip(*(sizes[dim] if isinstance(dim, str) else [dim] * 3 for dim in dims), strict=True)
    return low, best, high

"""What a model's inputs accept, and making a sample fit them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from mixq_onnx.graph.model import dtype_of
from mixq_onnx.graph.types import declared_dims
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import listed

MAX_SAMPLE_BYTES = 2 << 30


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype
    shape: tuple[int | str, ...] | None
    """A name, or "?", for each dynamic dimension. None if even the rank is unknown."""
    optional: bool = False
    """Whether a sample may leave it out."""
    default: Callable[[], np.ndarray] | None = field(default=None, compare=False)
    """Reads the value for a sample that leaves it out. Without it, that sample's feed leaves it out too."""
    empty_length: int = field(default=0, compare=False)
    """For a cache, the rows that it has before any token."""
    is_paged: bool = field(default=False, compare=False)
    """Whether its model takes sequences end to end, and has its cache in pages."""

    @classmethod
    def of(cls, info: onnx.ValueInfoProto) -> "Input":
        tensor = info.type.tensor_type
        if not tensor.elem_type:
            raise MixQError(f"the model's input '{info.name}' is not a tensor, so no data can be read for it")
        shape = tuple("?" if dim == "" else dim for dim in declared_dims(info.type))
        return cls(info.name, dtype_of(tensor.elem_type), shape if tensor.HasField("shape") else None)

    def fixed(self, axis: int) -> int | None:
        """The size of an axis, if the model fixes it."""
        size = self.shape[axis] if self.shape and -len(self.shape) <= axis < len(self.shape) else None
        return size if isinstance(size, int) else None


def conform(sample: Any, inputs: Sequence[Input], origin: str) -> dict[str, np.ndarray]:
    """The sample in the model's own types, or an error that starts with `origin`."""
    if not isinstance(sample, Mapping):
        raise MixQError(f"{origin}: a sample maps input names to arrays, but this is a {type(sample).__name__}")
    check_names(sample, inputs, origin)
    feed = {}
    for spec in inputs:
        if spec.name in sample:
            feed[spec.name] = _fit(sample[spec.name], spec, f"{origin}: '{spec.name}'")
        elif spec.default:
            feed[spec.name] = spec.default()
    return feed


def check_names(names: Iterable[str], inputs: Sequence[Input], origin: str) -> None:
    given, wanted = list(names), [spec.name for spec in inputs]
    faults = []
    if missing := [spec.name for spec in inputs if not spec.optional and spec.name not in given]:
        faults.append(f"lacks {listed(missing)}")
    if unknown := [name for name in given if name not in wanted]:
        faults.append(f"has the unknown {listed(unknown)}")
    if faults:
        raise MixQError(f"{origin}: the sample {' and '.join(faults)}. The model's inputs are {listed(wanted)}.")


def check_size(size: int, origin: str) -> None:
    if size > MAX_SAMPLE_BYTES:
        raise MixQError(
            f"{origin}: unpacks to {size / 2**30:,.1f} GiB, over the limit of {MAX_SAMPLE_BYTES >> 30} GiB. "
            "Use a folder of smaller samples."
        )


def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name  # NumPy's own test leaves out bfloat16.


def _fit(value: Any, spec: Input, subject: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise MixQError(f"{subject} is not an array: {error}") from error
    _check_shape(array.shape, spec, subject)
    if spec.dtype.kind == "O" and array.dtype.kind in "OSU":
        return array.astype(str).astype(object)
    if array.dtype == "V2" and spec.dtype.name == "bfloat16":
        array = array.view(spec.dtype)  # NumPy's files keep only the width of bfloat16.
    if not (array.dtype.kind in "biu" or is_float(array.dtype)):
        raise MixQError(f"{subject} holds {array.dtype.name} values, but the model takes {spec.dtype.name}")
    if is_float(array.dtype) and not np.isfinite(array).all():
        if np.isnan(array).any():
            raise MixQError(f"{subject} contains NaN")
        additive_mask = any(word in spec.name.lower() for word in ("mask", "bias"))
        if not additive_mask or (array == np.inf).any():
            raise MixQError(f"{subject} contains infinity")
    return np.asarray(_cast(array, spec.dtype, subject), order="C")


def _check_shape(shape: tuple[int, ...], spec: Input, subject: str) -> None:
    def fits(shape: tuple[int, ...]) -> bool:
        return spec.shape is None or (
            len(shape) == len(spec.shape) and all(spec.fixed(axis) in (None, size) for axis, size in enumerate(shape))
        )

    if not fits(shape):
        wanted = ", ".join(map(str, spec.shape or ()))
        hint = " Add a batch axis." if fits((1, *shape)) else ""
        raise MixQError(f"{subject} has shape {list(shape)}, but the model takes [{wanted}].{hint}")


def _cast(array: np.ndarray, dtype: np.dtype, subject: str) -> np.ndarray:
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if is_float(array.dtype) and is_float(dtype):
            # Rounding to the model's precision is what any caller of the model does. Leaving its range is a loss.
            lost = np.isfinite(array) != np.isfinite(cast)
            if not cast.any():
                lost |= array != 0
        else:
            lost = (cast.astype(array.dtype) != array) | ((cast < 0) != (array < 0))
    if lost.any():
        raise MixQError(f"{subject} holds {array[lost].flat[0]}, which doesn't fit the model's type {dtype.name}")
    return cast

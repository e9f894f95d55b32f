"""This module finds the groups of layers that are planned together."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.quantization.calibration.statistics import ColumnStats, Statistics
from mixq_onnx.quantization.calibration.taps import Tap
from mixq_onnx.support.errors import MixQError

_PART = 1 << 20  # weights, whose copies in fp32 then stay in the cache

Group = tuple[Layer, ...]
"""They get the same columns and gain. So layers that read one input (Q, K, V) can be merged into one node, and a weight
that several layers share is still stored once."""


def find_groups(layers: Sequence[Layer]) -> list[Group]:
    """List the groups in the model's order, which is also that of each group's layers."""
    leader = list(range(len(layers)))

    def root(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    first: dict[Hashable, int] = {}
    for index, (layer, weight) in enumerate(zip(layers, _weight_identities(layers), strict=True)):
        for shared in (Tap.of(layer), weight):
            leader[root(index)] = root(first.setdefault(shared, index))
    groups = defaultdict(list)
    for index, layer in enumerate(layers):
        groups[root(index)].append(layer)
    return [tuple(group) for group in groups.values()]


def readers(group: Group, statistics: Statistics) -> list[Layer]:
    """Return the first layer for each stream of rows that reaches the group, as two branches get different rows."""
    reached = [layer for layer in group if layer.key in statistics]
    first: dict[Hashable, Layer] = {}
    for layer in reached:
        first.setdefault((Tap.of(layer), statistics[layer.key].share.tobytes()), layer)
    return list(first.values())


def group_stats(group: Group, statistics: Statistics) -> ColumnStats | None:
    seen = [statistics[layer.key] for layer in readers(group, statistics)]
    return ColumnStats.merged(seen) if seen else None


def finite_weight(layer: Layer) -> np.ndarray:
    return next(finite_parts(layer, layer.n * layer.k))


def finite_parts(layer: Layer, weights: int = _PART, every: int = 1) -> Iterator[np.ndarray]:
    """Yield a layer's weight in parts of whole rows, each with about this many weights, or one in `every`."""
    for part in layer.read_channels(max(weights // layer.k, 1), every):
        if not np.isfinite([part.min(), part.max()]).all():
            raise MixQError(
                f"{layer.weight.model.name}: the weight of layer '{layer.key}' holds NaN or infinity; "
                "mend the model, or leave the layer out with --exclude"
            )
        yield part


def working_bytes(layers: Iterable[Layer]) -> int:
    """Return about how much memory it takes to go through these layers' weights in parts, one layer after another."""
    return max(layer.n * layer.k * (layer.dtype.itemsize + 2) for layer in layers)


def _weight_identities(layers: Sequence[Layer]) -> Iterator[Hashable]:
    """Return keys that are equal for layers with the same matrix. Only weights from a common tensor are read."""
    origins = [(_origin(layer), layer.n, layer.k) for layer in layers]
    counts = Counter(origins)
    for layer, origin in zip(layers, origins, strict=True):
        matrix = np.ascontiguousarray(layer.read_weight()).data if counts[origin] > 1 else b""
        yield origin, hashlib.sha256(matrix).digest()


def _origin(layer: Layer) -> str:
    """Return the name of the tensor that holds a layer's weight. An expert's is stored apart from any other."""
    largest = max(layer.weight.tensors, key=lambda tensor: np.prod(tensor.dims), default=layer.weight)
    return layer.key if layer.expert else largest.name

"""Samples from a Python iterable."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mixq_onnx.data.arrays import StoredArray
from mixq_onnx.data.feeds import Feed, Sample
from mixq_onnx.data.files import Scratch, reading
from mixq_onnx.data.inputs import Input, conform


def spooled_samples(feeds: Iterable[Any], inputs: Sequence[Input], origin: str) -> list[Sample]:
    """Go through `feeds` once and keep them on disk, since a generator can't be replayed and may reuse its buffers."""
    scratch, samples = Scratch(), []
    for index, feed in enumerate(feeds):
        place, stored = f"{origin}, sample {index}", {}
        for name, array in conform(feed, inputs, place).items():
            path = scratch.new_file(".npy")
            with reading(path, "an .npy file"):
                np.save(path, array.astype(str) if array.dtype.kind == "O" else array, allow_pickle=False)
            stored[name] = StoredArray(path, place, scratch)
        samples.append(Sample(place, partial(_read, stored)))
    return samples


def _read(stored: dict[str, StoredArray]) -> Feed:
    return {name: array.read() for name, array in stored.items()}

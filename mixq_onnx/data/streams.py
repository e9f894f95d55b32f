"""Samples from a Python iterable."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mixq_onnx.data.feeds import Feed, Sample
from mixq_onnx.data.inputs import Input, conform
from mixq_onnx.support.scratch import Scratch


def spooled_samples(feeds: Iterable[Any], inputs: Sequence[Input], origin: str) -> list[Sample]:
    """Go through `feeds` once and keep them on disk, since a generator can't be replayed and may reuse its buffers."""
    scratch, samples = Scratch(), []
    for index, feed in enumerate(feeds):
        place = f"{origin}, sample {index}"
        readers = {
            name: scratch.keep(array.astype(str) if array.dtype.kind == "O" else array)
            for name, array in conform(feed, inputs, place).items()
        }
        samples.append(Sample(place, partial(_read, readers)))
    return samples


def _read(readers: dict[str, Callable[[], np.ndarray]]) -> Feed:
    return {name: read() for name, read in readers.items()}

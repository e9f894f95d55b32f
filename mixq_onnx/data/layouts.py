"""How samples are laid out in NumPy files and folders."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from mixq_onnx.data.arrays import StoredArray, read_npz, unpack_npz
from mixq_onnx.data.feeds import Sample
from mixq_onnx.data.files import reading
from mixq_onnx.data.inputs import Input, check_names
from mixq_onnx.data.polygraphy_inputs import json_samples
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import listed


def npz_samples(path: Path, inputs: Sequence[Input]) -> list[Sample]:
    return _along_sample_axis(unpack_npz(path), inputs, path)


def npy_samples(path: Path, inputs: Sequence[Input]) -> list[Sample]:
    return _along_sample_axis({_only_input(inputs, path): StoredArray(path, str(path))}, inputs, path)


def folder_samples(folder: Path, inputs: Sequence[Input]) -> list[Sample]:
    archives, arrays = _entries(folder, ".npz"), _entries(folder, ".npy")
    names = {spec.name for spec in inputs}
    if archives and arrays:
        raise MixQError(f"{folder}: holds both .npz and .npy files. Keep the samples in a folder of their own.")
    if archives:
        return [Sample(str(path), partial(read_npz, path)) for path in archives]
    if names & {path.stem for path in arrays}:
        return _along_sample_axis(_by_stem(arrays), inputs, folder)
    if arrays:
        name = _only_input(inputs, folder)
        return [_whole({name: StoredArray(path, str(path))}, path) for path in arrays]
    nested = {path: files for path in _entries(folder) if path.is_dir() and (files := _entries(path, ".npy"))}
    if names & {path.name for path in nested}:
        return _folder_per_input({path.name: files for path, files in nested.items()}, inputs, folder)
    if nested:
        return [_whole(_by_stem(files), path) for path, files in nested.items()]
    if saved := _entries(folder, ".json"):
        return [sample for path in saved for sample in json_samples(path, inputs)]
    raise MixQError(
        f"{folder}: no samples. The folder has no .npz, .npy or Polygraphy .json files, pictures, WAV or .txt files."
    )


def folder_files(folder: Path) -> list[Path]:
    """List the files that `folder_samples` may read. JSON counts only where there are no arrays, as it does there."""
    return array_files(folder) or _entries(folder, ".json")


def array_files(folder: Path) -> list[Path]:
    readable = [path for path in _entries(folder) if path.is_dir() and os.access(path, os.R_OK)]
    nested = [file for path in readable for file in _entries(path, ".npy")]
    return [*_entries(folder, ".npz"), *_entries(folder, ".npy"), *nested]


def _entries(folder: Path, suffix: str = "") -> list[Path]:
    """In name order, without hidden files such as the `._0.npz` that macOS leaves on other file systems."""
    with reading(folder, "a folder"):
        return sorted(path for path in folder.iterdir() if path.name.lower().endswith(suffix) and path.name[0] != ".")


def _by_stem(paths: Sequence[Path]) -> dict[str, StoredArray]:
    return {path.stem: StoredArray(path, str(path)) for path in paths}


def _only_input(inputs: Sequence[Input], origin: Path) -> str:
    inputs = [spec for spec in inputs if not spec.optional] or inputs
    if len(inputs) != 1:
        raise MixQError(
            f"{origin}: an .npy file holds one array, but the model's inputs are {listed([i.name for i in inputs])}. "
            "Use .npz files, or a folder with one .npy file named after each input."
        )
    return inputs[0].name


def _whole(arrays: Mapping[str, StoredArray], origin: object) -> Sample:
    return Sample(str(origin), lambda: {name: array.read() for name, array in arrays.items()})


def _folder_per_input(files: Mapping[str, list[Path]], inputs: Sequence[Input], folder: Path) -> list[Sample]:
    check_names(files, inputs, str(folder))
    _common_count({name: len(paths) for name, paths in files.items()}, folder)
    return [
        _whole(
            {name: StoredArray(path, str(path)) for name, path in zip(files, row, strict=True)},
            folder / "*" / row[0].name,
        )
        for row in zip(*files.values(), strict=True)
    ]


def _along_sample_axis(arrays: Mapping[str, StoredArray], inputs: Sequence[Input], origin: Path) -> list[Sample]:
    """An array with one axis more than its input is indexed. Any other is cut along the input's batch axis."""
    check_names(arrays, inputs, str(origin))
    counts: dict[str, int] = {}
    batches: dict[str, int] = {}
    for spec in (spec for spec in inputs if spec.name in arrays):
        shape = arrays[spec.name].shape
        if not shape:
            continue  # A scalar serves every sample.
        counts[spec.name] = shape[0]
        if spec.shape is None or len(shape) != len(spec.shape) + 1:
            batch = batches[spec.name] = spec.fixed(0) or 1
            counts[spec.name], rest = divmod(shape[0], batch)
            if rest:
                raise MixQError(
                    f"{origin}: '{spec.name}' has shape {list(shape)}, which is not whole batches of {batch}, "
                    "the size that the model fixes"
                )

    def read(index: int) -> dict[str, np.ndarray]:
        parts: dict[str, int | slice] = dict.fromkeys(counts, index)
        parts |= {name: slice(index * batch, (index + 1) * batch) for name, batch in batches.items()}
        return {name: array.read(parts.get(name, ())) for name, array in arrays.items()}

    count = _common_count(counts, origin) if counts else 1
    return [Sample(f"{origin}, sample {index}", partial(read, index)) for index in range(count)]


def _common_count(counts: Mapping[str, int], origin: Path) -> int:
    (first, count), *others = counts.items()
    for name, other in others:
        if other != count:
            raise MixQError(f"{origin}: the inputs differ in their samples: '{first}' has {count} and '{name}' {other}")
    return count

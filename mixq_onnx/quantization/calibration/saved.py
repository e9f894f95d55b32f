"""This module saves statistics as an .npz with a JSON header, and each kind of sum for all layers end to end.

Beside them are the ranges of the watched values, in the watcher's order, with NaN for those that no sample reached.
Each input's directions are an array of their own, whose number the header gives for each layer that reads it.
"""

import hashlib
import json
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.normalize.expand import EXPANDED
from mixq_onnx.quantization.calibration.directions import RANK
from mixq_onnx.quantization.calibration.statistics import ColumnStats, Statistics
from mixq_onnx.quantization.calibration.watcher import RangeWatcher
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import atomic_write, naming
from mixq_onnx.support.scratch import Scratch
from mixq_onnx.support.version import WRITTEN_BY

# Version 1 has no mean, and reads as if that were 0. Versions 1 and 2 have no ranges, directions or energy.
VERSION = 3
_FORMAT = "mixq-statistics"
_SUMS = ("peak", "share", "share_squared", "mean")


def fingerprint(layers: Sequence[Layer]) -> str:
    """Hash every layer's key and shape, and the weights of a few, which tells a fine-tuned model from its base."""
    digest = hashlib.sha256(json.dumps([(layer.key, layer.n, layer.k) for layer in layers]).encode())
    body = [layer for layer in layers if not layer.is_head]
    for layer in body[:: max(1, len(body) // 7)]:
        digest.update(np.ascontiguousarray(layer.read_weight()[:64]).data)
    return digest.hexdigest()


def _digest(names: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()


def save_statistics(
    path: Path, statistics: Statistics, layers: Sequence[Layer], watcher: RangeWatcher | None = None
) -> None:
    entries = [[key, len(stats.peak), stats.rows, stats.bad_rows] for key, stats in statistics.items()]
    header = {"format": _FORMAT, "version": VERSION, **WRITTEN_BY, "model": fingerprint(layers), "layers": entries}
    empty = np.zeros(0, np.float32)
    arrays = {name: np.concatenate([empty, *(getattr(s, name) for s in statistics.values())]) for name in _SUMS}
    readers = {read: number for number, read in enumerate(x for s in statistics.values() for x in s.directions)}
    header["directions"] = {key: [readers[read] for read in stats.directions] for key, stats in statistics.items()}
    header["energy"] = {key: stats.energy for key, stats in statistics.items()}
    arrays |= {f"directions_{number}": read() for read, number in readers.items()}
    if watcher and watcher.seen:
        header["values"] = _digest(watcher.names)
        arrays["ranges"] = np.array([watcher.seen.get(name, (np.nan, np.nan)) for name in watcher.names], np.float32)
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


def load_statistics(
    path: Path,
    layers: Sequence[Layer],
    model_name: str,
    watcher: RangeWatcher | None = None,
    folder: Path | None = None,
) -> Statistics:
    """`layers` are all of the model's, whether they are to be quantized or not.

    The watcher gets the saved ranges, unless there are none or they are of an export whose values have other names.
    """
    widths = {layer.key: layer.k for layer in layers}
    most_bytes = (1 << 20) + sum(4 * k + 18 * len(key) + 200 for key, k in widths.items())
    most_bytes += 8 * len(watcher.names) if watcher else 0
    most_bytes = max(most_bytes, 1024 + 2 * RANK * max(widths.values(), default=0))
    other_model = MixQError(f"{path} holds the statistics of another model than {model_name}; calibrate again")
    try:
        with naming(path, "read statistics"), zipfile.ZipFile(path) as archive:

            def read(name: str) -> np.ndarray:
                if archive.getinfo(f"{name}.npy").file_size > most_bytes:
                    raise other_model
                with archive.open(f"{name}.npy") as file:
                    return np.lib.format.read_array(file, allow_pickle=False)

            header = json.loads(read("header").tobytes())
            if header["format"] != _FORMAT:
                raise ValueError(header["format"])
            if header["version"] > VERSION:
                raise MixQError(f"{path} has version {header['version']}, newer than {VERSION}; upgrade mixq-onnx")
            known = [layer for layer in layers if header["version"] > 1 or not layer.key.endswith(EXPANDED)]
            if header["model"] != fingerprint(known):
                raise other_model
            arrays = [read(name) for name in _SUMS[:-1]]
            mean = read("mean") if header["version"] > 1 else np.zeros_like(arrays[0])
            sums = np.stack([*arrays, mean]).astype(np.float32)
            if watcher and header.get("values") == _digest(watcher.names):
                watcher.merge(dict(zip(watcher.names, read("ranges").reshape(-1, 2).tolist(), strict=True)))
            numbers, directions, scratch = header.get("directions", {}), {}, Scratch(folder)
            for number, k in {number: widths[key] for key in numbers for number in numbers[key]}.items():
                array = read(f"directions_{number}").astype(np.float16)
                if array.ndim != 2 or len(array) != k or array.shape[1] > RANK or not np.isfinite(array).all():
                    raise ValueError(number)
                directions[number, k] = scratch.keep(array)
        statistics, start = {}, 0
        for key, k, rows, bad_rows in header["layers"]:
            part = sums[:, start : (start := start + k)]
            if part.shape != (len(_SUMS), widths[key]) or not np.isfinite(part).all() or (part[:-1] < 0).any():
                raise ValueError(key)
            own = tuple(directions[number, k] for number in numbers.get(key, ()))
            energy = float(header.get("energy", {}).get(key, 0))
            statistics[key] = replace(ColumnStats(int(rows), int(bad_rows), *part), energy=energy, directions=own)
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise MixQError(f"{path} is not a file that --save-stats wrote, or is damaged") from error
    return statistics

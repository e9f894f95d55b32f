"""Choosing the reader for a source of data."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from mixq_onnx.data.feeds import Feeds, Sample, spaced
from mixq_onnx.data.inputs import Input
from mixq_onnx.data.layouts import folder_files, folder_samples, npy_samples, npz_samples
from mixq_onnx.data.polygraphy_inputs import json_samples, script_samples
from mixq_onnx.data.streams import spooled_samples
from mixq_onnx.errors import MixQError
from mixq_onnx.progress import Progress, silent

DataSource = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_SCRIPT = re.compile(r"(.+\.py)(?::(\w+))?", re.IGNORECASE)
_READERS = {".npz": npz_samples, ".npy": npy_samples, ".json": json_samples}


def load_feeds(
    source: DataSource,
    inputs: Iterable[onnx.ValueInfoProto],
    *,
    defaults: Iterable[tuple[onnx.ValueInfoProto, Callable[[], np.ndarray]]] = (),
    tokenizer: str | os.PathLike[str] | None = None,
    samples: int | None = None,
    window: int | None = None,
    progress: Progress = silent,
) -> Feeds:
    """Check every sample against a model's `inputs` and `defaults`. docs/data.md lists the forms.

    An input with a default is in every feed if any sample sets it, and otherwise in none.
    """
    for option, value in (("samples", samples), ("window", window)):
        if value is not None and value < 1:
            raise MixQError(f"{option} must be at least 1, not {value}")
    required = [Input.of(info) for info in inputs]
    readers = {
        replace(Input.of(info), optional=True): read for info, read in defaults if info.type.tensor_type.elem_type
    }
    specs = [*required, *readers]
    if isinstance(source, str | os.PathLike):
        origin, found = os.fspath(source), _from_path(os.fspath(source), specs, tokenizer, samples, window)
    else:
        _refuse_window(window, "the feeds")
        origin, found = "the feeds", _from_iterable(source, specs, samples)
    feeds = Feeds(spaced(found, samples), specs)
    if not feeds:
        raise MixQError(f"{origin}: no samples")
    given: set[str] = set()
    for done, feed in enumerate(feeds, 1):
        given.update(feed)
        progress("Checking data", done, len(feeds))
    filled = [replace(spec, default=read) for spec, read in readers.items() if spec.name in given]
    return Feeds(feeds.samples, [*required, *filled])


def data_files(source: DataSource | None, tokenizer: str | os.PathLike[str] | None = None) -> list[Path]:
    """The files that `load_feeds` may read, which no output may replace."""
    files = [Path(tokenizer), Path(tokenizer, "tokenizer.json")] if tokenizer else []
    if isinstance(source, str | os.PathLike):
        script = _SCRIPT.fullmatch(os.fspath(source))
        path = Path(script[1] if script else source)
        files += folder_files(path) if os.path.isdir(path) else [path]
    return files


def _from_path(
    name: str, inputs: list[Input], tokenizer: str | os.PathLike[str] | None, samples: int | None, window: int | None
) -> Sequence[Sample]:
    script = _SCRIPT.fullmatch(name)
    path = Path(script[1] if script else name)
    if not name or not os.path.exists(path):
        raise MixQError(f"{name or repr(name)}: no such file or folder")
    reader = folder_samples if path.is_dir() else _READERS.get(path.suffix.lower())
    if reader is json_samples and tokenizer is not None:
        raise MixQError(
            f"{path}: --tokenizer is for text, and JSON is read as text only if it is named .jsonl and has a record "
            "on each line. A .json file is taken for Polygraphy's inputs, which need no tokenizer."
        )
    if reader:
        _refuse_window(window, name)
        return reader(path, inputs)
    if script:
        _refuse_window(window, name)
        return script_samples(path, script[2] or "load_data", inputs, samples)
    if tokenizer is None:
        raise MixQError(
            f"{path}: text needs --tokenizer NAME_OR_PATH. "
            "Other data is a folder, an .npz or .npy file, Polygraphy's .json or a .py script."
        )
    from mixq_onnx.data.text import text_samples

    return text_samples(path, inputs, tokenizer, samples, window)


def _from_iterable(source: Any, inputs: list[Input], samples: int | None) -> Sequence[Sample]:
    if isinstance(source, Feeds):
        return [Sample(source.origin(i), partial(source.__getitem__, i)) for i in range(len(source))]
    if isinstance(source, Mapping) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise MixQError(f"data is a path or an iterable of feeds, such as [feed], not a {type(source).__name__}")
    if isinstance(source, Sequence):
        return [Sample(f"the feeds, sample {i}", partial(source.__getitem__, i)) for i in range(len(source))]
    return spooled_samples(itertools.islice(source, samples), inputs, "the feeds")


def _refuse_window(window: int | None, origin: str) -> None:
    if window is not None:
        raise MixQError(f"{origin}: --window applies only to a text file")

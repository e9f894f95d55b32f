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

from mixq_onnx.data.collection import PICTURES, SOUNDS, TEXTS, collected_files, collection, kind_of
from mixq_onnx.data.dataset import Dataset
from mixq_onnx.data.documents import read_documents, read_records
from mixq_onnx.data.feeds import Feeds, Record, Sample, spaced
from mixq_onnx.data.inputs import Input
from mixq_onnx.data.json_stream import json_values
from mixq_onnx.data.layouts import array_files, folder_files, folder_samples, npy_samples, npz_samples
from mixq_onnx.data.polygraphy_inputs import holds_text, json_samples, script_samples
from mixq_onnx.data.settings import TOKENIZER_FORMS
from mixq_onnx.data.streams import spooled_samples
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath, refuse_lfs_pointer
from mixq_onnx.support.progress import Progress, silent, tracked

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
        data = source if isinstance(source, Dataset) else Dataset(os.fspath(source))
        origin, found = data.path, _from_path(data, specs, tokenizer, samples, window)
    else:
        _refuse_window(window, "the feeds")
        origin, found = "the feeds", spaced(_from_iterable(source, specs, samples), samples)
    feeds = Feeds(found, specs)
    if not feeds:
        raise MixQError(f"{origin}: no samples")
    given = {name for feed in tracked(feeds, "Checking data", len(feeds), progress) for name in feed}
    filled = [replace(spec, default=read) for spec, read in readers.items() if spec.name in given]
    return Feeds(feeds.samples, [*required, *filled])


def data_files(source: DataSource | None, tokenizer: str | os.PathLike[str] | None = None) -> list[Path]:
    """The files that `load_feeds` may read, which no output may replace."""
    files = [Path(tokenizer)] if tokenizer else []
    for named in files[:1]:
        folder = named if os.path.isdir(named) else named.parent
        forms = (form for form in TOKENIZER_FORMS if folder == named or named.name in form)
        files += [folder / name for form in forms for name in form]
    if isinstance(source, str | os.PathLike):
        script = _SCRIPT.fullmatch(os.fspath(source))
        path = Path(script[1] if script else source)
        if not os.path.isdir(path):
            files.append(path)
        elif is_raw(path):
            files += itertools.chain(*collected_files(path).values())
        else:
            files += folder_files(path)
    return files


def is_raw(source: DataSource | None) -> bool:
    """Return whether the data is text, pictures or sound, as opposed to arrays that are ready for a graph."""
    if not isinstance(source, str | os.PathLike) or _SCRIPT.fullmatch(os.fspath(source)):
        return False
    path = Path(source)
    if not os.path.isdir(path):
        return holds_text(path) if path.suffix.lower() == ".json" else path.suffix.lower() not in _READERS
    kinds = set() if array_files(path) else collected_files(path).keys()
    return bool(kinds - {TEXTS} or (kinds and not folder_files(path)))  # Notes may lie beside Polygraphy's files.


def kinds_in(source: StrPath) -> set[str]:
    """Return which of text, pictures and sound a file or a folder of raw data holds."""
    path = Path(source)
    return {*collected_files(path)} if os.path.isdir(path) else {kind_of(path) or TEXTS}


def _from_path(
    data: Dataset, inputs: list[Input], tokenizer: StrPath | None, samples: int | None, window: int | None
) -> Sequence[Sample]:
    name, script = data.path, _SCRIPT.fullmatch(data.path)
    path = Path(script[1] if script else name)
    if not name or not os.path.exists(path):
        raise MixQError(f"{name or repr(name)}: no such file or folder")
    if path.is_file():
        refuse_lfs_pointer(path)
    if is_raw(data):
        return _from_raw(data, inputs, tokenizer, samples, window)
    if path.is_file() and path.suffix.lower() == ".json" and (tokenizer is not None or data.columns.text):
        next(json_values(path), None)  # If the file is damaged, that is the cause to report.
        raise MixQError(
            f"{path}: --tokenizer and --text-column are for text, but the first record has no string, so the file is "
            'taken for Polygraphy\'s inputs. Text is a list of records, such as [{"text": "..."}].'
        )
    _refuse_window(window, name)
    data.columns.refuse(name)
    if script and not path.is_dir():
        return spaced(script_samples(path, script[2] or "load_data", inputs, samples), samples)
    return spaced((folder_samples if path.is_dir() else _READERS[path.suffix.lower()])(path, inputs), samples)


def _from_raw(
    data: Dataset, inputs: list[Input], tokenizer: StrPath | None, samples: int | None, window: int | None
) -> Sequence[Sample]:
    path = Path(data)
    alone = kind_of(path), [Record(str(path))]
    kind, files = collection(path, data.kind) if path.is_dir() else alone
    if kind in (PICTURES, SOUNDS):
        from mixq_onnx.data.media import media_samples

        _refuse_window(window, data.path)
        data.columns.refuse(path)
        return spaced(media_samples(kind, files, inputs, data.settings, samples), samples)
    if (tokenizer := tokenizer or data.settings.tokenizer_file()) is None:
        raise MixQError(
            f"{path}: text needs --tokenizer NAME_OR_PATH, or a tokenizer beside the model. "
            "Other data is a folder, an .npz or .npy file, Polygraphy's .json or a .py script."
        )
    from mixq_onnx.data.text import text_samples

    if path.is_dir():
        data.columns.refuse(path)
    records = read_documents(files) if path.is_dir() else read_records(path, data.columns)
    return text_samples(data, records, inputs, tokenizer, samples, window)


def _from_iterable(source: Any, inputs: list[Input], samples: int | None) -> Sequence[Sample]:
    if isinstance(source, Feeds):
        return [replace(sample, read=partial(source.__getitem__, i)) for i, sample in enumerate(source.samples)]
    if isinstance(source, Mapping) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise MixQError(f"data is a path or an iterable of feeds, such as [feed], not a {type(source).__name__}")
    if isinstance(source, Sequence):
        return [Sample(f"the feeds, sample {i}", partial(source.__getitem__, i)) for i in range(len(source))]
    return spooled_samples(itertools.islice(source, samples), inputs, "the feeds")


def _refuse_window(window: int | None, origin: str) -> None:
    if window is not None:
        raise MixQError(f"{origin}: --window applies only to a text file")

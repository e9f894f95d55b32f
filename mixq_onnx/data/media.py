"""Feeds from pictures and WAV files, made by the preprocessor that the model's own configuration describes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mixq_onnx.data.collection import PICTURES
from mixq_onnx.data.feeds import Feed, Record, Sample, spaced
from mixq_onnx.data.files import reading
from mixq_onnx.data.inputs import Input
from mixq_onnx.data.settings import Settings
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.extras import needing_extra
from mixq_onnx.support.files import refuse_lfs_pointer
from mixq_onnx.support.scratch import Scratch
from mixq_onnx.support.wording import listed

CONFIG = "preprocessor_config.json"
_LONGEST_SOUND_S = 30


def media_samples(
    kind: str, records: Sequence[Record], inputs: Sequence[Input], settings: Settings, count: int | None
) -> list[Sample]:
    """Preprocess the files once, and park the results on disk."""
    config = settings.files.get(CONFIG) or settings.files.get("processor_config.json")  # as transformers 5 saves it
    if config is None:
        raise MixQError(
            f"{records[0].origin}: {kind} need the model's {CONFIG}. Name the model's folder, or put that file "
            "beside the model."
        )
    batch, scratch = inputs[0].fixed(0) or 1, Scratch()
    with needing_extra("data", f"reading {kind}"):
        read = media_reader(kind, config)
        rows = [
            (record, {name: scratch.keep(array) for name, array in _named(arrays, inputs, record).items()})
            for record in spaced(records, count and count * batch)
            for arrays in read(Path(record.origin))
        ]

    def feed(first: int) -> Feed:
        chosen = [rows[(first + row) % len(rows)][1] for row in range(batch)]
        with reading(rows[first][0].origin, f"one of a batch of {batch} of the same size"):
            return {name: np.concatenate([readers[name]() for readers in chosen]) for name in chosen[0]}

    return [
        Sample(rows[first][0].origin, partial(feed, first), tuple(record for record, _ in rows[first : first + batch]))
        for first in range(0, len(rows), batch)
    ]


def media_reader(kind: str, config: Path) -> Callable[[Path], Iterator[Mapping[str, Any]]]:
    """Return a function that yields what the preprocessor makes of a file."""
    return partial(_picture if kind == PICTURES else _sound, _preprocessor(kind, config))


def _preprocessor(kind: str, config: Path) -> Any:
    import PIL.Image  # noqa: F401  Without it, transformers fails only later, and names no package.
    import transformers

    try:
        if kind != PICTURES:
            return transformers.AutoFeatureExtractor.from_pretrained(config.parent, trust_remote_code=False)
        with_pillow = {"use_fast": False} if transformers.__version__.startswith("4.") else {"backend": "pil"}
        return transformers.AutoImageProcessor.from_pretrained(config.parent, trust_remote_code=False, **with_pillow)
    except (ValueError, OSError, TypeError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise MixQError(f"{config}: describes no preprocessor for {kind} that can be loaded: {cause}") from error


def _picture(preprocess: Callable[..., Any], path: Path) -> Iterator[Mapping[str, Any]]:
    from PIL import Image, ImageOps

    refuse_lfs_pointer(path)
    try:
        with reading(path, "a picture"), Image.open(path) as picture:
            if picture.mode[0] in "IF":  # Pillow would clip these to white.
                raise ValueError("it has more than 8 bits for each pixel's grey. Save it with 8.")
            yield preprocess(ImageOps.exif_transpose(picture).convert("RGB"), return_tensors="np")
    except Image.DecompressionBombError as error:
        raise MixQError(f"{path}: {error}") from error


def _sound(preprocess: Any, path: Path) -> Iterator[Mapping[str, Any]]:
    """Yield the sound in pieces that the model can take, as one channel at the model's rate."""
    import soundfile
    import soxr

    refuse_lfs_pointer(path)
    if not (rate := getattr(preprocess, "sampling_rate", None)):
        raise MixQError(f"{path}: the model's preprocessor takes no sound")
    seconds = getattr(preprocess, "chunk_length", None) or _LONGEST_SOUND_S
    with reading(path, "a WAV file"), path.open("rb") as stream, soundfile.SoundFile(stream) as file:
        if not file.frames:
            raise ValueError("it has no sound")
        step = int(seconds * file.samplerate)
        for start in range(0, file.frames, step):
            # A last piece of under a second starts earlier, since it may be shorter than a model's first convolution.
            file.seek(max(min(start, file.frames - file.samplerate), 0) if start + step > file.frames else start)
            piece = file.read(step, dtype="float32", always_2d=True)
            yield preprocess(
                soxr.resample(piece.mean(1), file.samplerate, rate), sampling_rate=rate, return_tensors="np"
            )


def _named(arrays: Mapping[str, Any], inputs: Sequence[Input], record: Record) -> Feed:
    """Return those of the preprocessor's results that the model takes. Its only input may have any name."""
    required = [spec.name for spec in inputs if not spec.optional]
    if len(required) == 1 and required[0] not in arrays and inputs[0].dtype.kind not in "iub":
        return {required[0]: np.asarray(next(iter(arrays.values())))}
    if missing := [name for name in required if name not in arrays]:
        raise MixQError(
            f"{record.origin}: the preprocessor gives {listed(list(arrays))}, which can't fill the model's input "
            f"{listed(missing)}. Give the samples as .npz files or from a load_data script."
        )
    return {spec.name: np.asarray(arrays[spec.name]) for spec in inputs if spec.name in arrays}

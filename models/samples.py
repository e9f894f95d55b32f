"""Feeds for the image and speech examples, made by each model's own preprocessing."""

import wave
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import transformers

from mixq_onnx.data import Feed
from mixq_onnx.models.families import FAMILIES
from mixq_onnx.support.errors import MixQError

_WHISPER_RATE = 16_000


def image_feeds(paths: Sequence[Path]) -> Iterator[Feed]:
    from PIL import Image

    processor = transformers.ViTImageProcessorPil.from_pretrained(FAMILIES["vit"].repository)
    for path in paths:
        with Image.open(path) as image:
            yield dict(processor(image.convert("RGB"), return_tensors="np"))


def speech_feeds(paths: Sequence[Path]) -> Iterator[Feed]:
    """The decoder is teacher-forced with the source model's own transcript."""
    repository = FAMILIES["whisper"].repository
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(repository)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(repository)
    for path in paths:
        features = extractor(_read_wav(path), sampling_rate=_WHISPER_RATE, return_tensors="pt").input_features
        ids = model.generate(features, language="en", return_dict_in_generate=True).sequences.numpy()
        yield {
            "input_features": features.numpy(),
            "decoder_input_ids": ids,
            "decoder_attention_mask": np.ones_like(ids),
        }


def _read_wav(path: Path) -> np.ndarray:
    try:
        with wave.open(str(path)) as file:
            if (file.getnchannels(), file.getsampwidth(), file.getframerate()) == (1, 2, _WHISPER_RATE):
                return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(2**15)
    except (wave.Error, EOFError) as error:
        raise MixQError(f"{path}: can't be read as a WAV file: {error}") from error
    raise MixQError(f"{path}: Whisper needs mono 16-bit sound at 16 kHz")


READERS = {"vit": image_feeds, "whisper": speech_feeds}

"""This module makes feeds for the image and speech examples, by each model's own preprocessing."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers

from mixq_onnx.data import Feed
from mixq_onnx.data.collection import PICTURES, SOUNDS
from mixq_onnx.data.media import CONFIG, media_reader
from mixq_onnx.models.families import FAMILIES
from mixq_onnx.support.hub import download


def example_feeds(name: str, paths: Sequence[Path]) -> Iterator[Feed]:
    """Yield a feed for each file. Whisper's decoder is teacher-forced with the source model's own transcript."""
    repository = FAMILIES[name].repository
    download(repository, "config.json")  # An older preprocessor takes its kind from this file beside its own.
    read = media_reader(PICTURES if name == "vit" else SOUNDS, download(repository, CONFIG))
    transcriber = transformers.WhisperForConditionalGeneration
    whisper = None if name == "vit" else transcriber.from_pretrained(repository, use_kernels=False)
    for feed in (dict(next(read(path))) for path in paths):
        if whisper:
            features = torch.from_numpy(feed["input_features"])
            ids = whisper.generate(features, language="en", return_dict_in_generate=True).sequences.numpy()
            feed |= {"decoder_input_ids": ids, "decoder_attention_mask": np.ones_like(ids)}
        yield feed

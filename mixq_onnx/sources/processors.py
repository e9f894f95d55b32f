"""The inputs of a model of pictures or sound, found by giving its own processor made-up files of several sizes."""

import inspect
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mixq_onnx.data.collection import PICTURES, SOUNDS
from mixq_onnx.data.media import media_reader
from mixq_onnx.data.settings import Settings
from mixq_onnx.sources.examples import Axes, Inputs, Tensors, make_inputs, padded_mask

_CONFIGS = ("preprocessor_config.json", "processor_config.json")
_BATCHES = (2, 3, 1)
_SIZES = {PICTURES: ((240, 288), (330, 300), (200, 264)), SOUNDS: ((16_000,), (12_345,), (24_000,))}
_RATE = 16_000
_NAMES: dict[str, tuple[str, ...]] = {
    "pixel_values": ("channels", "height", "width"),
    "pixel_mask": ("height", "width"),
}


def media_inputs(model: Any, settings: Settings, main: str) -> Inputs:
    """Return the inputs that go with `main`. An axis is dynamic if the processor lets it follow the file's size."""
    config = next((settings.files[name] for name in _CONFIGS if name in settings.files), None)
    if config is None:
        return make_inputs({main: _configured_axes(model.config, main)}, model)
    kind = PICTURES if main == "pixel_values" else SOUNDS
    read, taken = media_reader(kind, config), inspect.signature(model.forward).parameters
    feeds = []
    with tempfile.TemporaryDirectory() as folder:
        for batch, size in zip(_BATCHES, _SIZES[kind], strict=True):
            rows = [next(read(_write_noise(Path(folder), size, seed))) for seed in range(batch)]
            feeds.append({name: _stack(name, rows) for name in dict.fromkeys([main, *rows[0]]) if name in taken})
    return Inputs({name: _find_axes(name, feeds) for name in feeds[0]}, feeds)


def _write_noise(folder: Path, size: Sequence[int], seed: int) -> Path:
    random = np.random.default_rng(seed)
    if len(size) == 1:
        import soundfile

        soundfile.write(folder / "sound.wav", random.uniform(-0.5, 0.5, size), _RATE)
        return folder / "sound.wav"
    from PIL import Image

    Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8)).save(folder / "picture.png")
    return folder / "picture.png"


def _stack(name: str, rows: Sequence[Mapping[str, Any]]) -> Any:
    tensor = torch.from_numpy(np.concatenate([row[name] for row in rows]))
    tensor = tensor.float() if tensor.is_floating_point() else tensor.long()
    return tensor * padded_mask(tensor.shape) if name.endswith("_mask") else tensor


def _find_axes(name: str, feeds: Sequence[Tensors]) -> Axes:
    by_axis = list(zip(*(feed[name].shape[1:] for feed in feeds), strict=True))
    names = _NAMES.get(name, ())
    if len(names) != len(by_axis):
        is_wave = "input_values" in feeds[0] and len(by_axis) == 1
        names = ("samples",) if is_wave else tuple(f"{name}_{axis + 1}" for axis in range(len(by_axis)))
    return ("batch", *(axis if len(set(sizes)) > 1 else sizes[0] for axis, sizes in zip(names, by_axis, strict=True)))


def _configured_axes(config: Any, main: str) -> Axes:
    """Return the shape that the configuration implies, for a checkpoint that was saved without its processor."""
    if main == "input_values":
        return "batch", "samples"
    if main == "input_features" and hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        return "batch", config.num_mel_bins, 2 * config.max_source_positions
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    if main == "pixel_values" and (size := getattr(config, "image_size", None)):
        return "batch", config.num_channels, *((size, size) if isinstance(size, int) else size)
    raise ValueError(f"it has no {_CONFIGS[0]}, and its config.json doesn't tell the shape of {main}")

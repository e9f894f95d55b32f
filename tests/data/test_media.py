"""Pictures and WAV files, through the preprocessor that a model's configuration describes."""

import json

import numpy as np
import pytest
import soundfile
from onnx import TensorProto
from PIL import ExifTags, Image
from support.feeds import declared

from mixq_onnx import MixQError
from mixq_onnx.data import load_feeds
from mixq_onnx.data.dataset import Dataset
from mixq_onnx.data.settings import Settings

PICTURES = {"image_processor_type": "ViTImageProcessor", "size": 2, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
SOUNDS = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 8000, "do_normalize": False}
PIXELS = declared("pixel_values", ["batch", 3, 2, 2], TensorProto.FLOAT)
WAVE = declared("audio", ["batch", "samples"], TensorProto.FLOAT)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data/cat").mkdir(parents=True)
    return tmp_path / "data"


def load(data, config, wanted):
    if config:
        (data.parent / "preprocessor_config.json").write_text(json.dumps(config))
    return load_feeds(Dataset(str(data), settings=Settings.within(data.parent)), [wanted])


def test_pictures_are_upright_resized_and_normalized(data):
    Image.new("L", (9, 5), 255).save(data / "cat/grey.PNG")
    upside_down, exif = Image.fromarray(np.array([[0, 0], [255, 255]], np.uint8)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    upside_down.save(data / "cat/turned.png", exif=exif)
    (data / "cat/._grey.png").write_bytes(b"left by macOS")
    (data / "notes.txt").write_text("no sample")
    feeds = load(data, PICTURES, PIXELS)
    assert [feed["pixel_values"][0, 1].tolist() for feed in feeds] == [[[2, 2], [2, 2]], [[2, 2], [-2, -2]]]
    assert [sample.records[0].label for sample in feeds.samples] == ["cat", "cat"]


def test_any_format_that_pillow_reads_is_taken_and_other_files_are_named(data, caplog):
    for suffix in ("ppm", "TGA", "pcx", "pdf"):
        Image.new("RGB", (4, 4), "white").save(data / f"a.{suffix}")
    (data / "cat/b.heic").write_bytes(b"")
    (data.parent / "processor_config.json").write_text(json.dumps({"image_processor": PICTURES}))
    assert [feed["pixel_values"].min() for feed in load(data, None, PIXELS)] == [2, 2, 2]
    assert "Left out: 2 files, 'a.pdf', 'cat/b.heic'" in caplog.text


def test_the_last_piece_of_a_sound_lasts_at_least_a_second(data):
    soundfile.write(data / "a.wav", np.zeros(30 * 8000 + 80), 8000)
    assert [feed["audio"].shape for feed in load(data, SOUNDS, WAVE)] == [(1, 240_000), (1, 8000)]


def test_sound_becomes_mono_at_the_models_rate_and_a_long_one_is_cut(data):
    def tone(rate, seconds):
        return np.sin(2 * np.pi * 100 * np.arange(rate * seconds) / rate) / 4

    soundfile.write(data / "a.wav", np.stack([2 * tone(44_100, 1), np.zeros(44_100)], 1), 44_100, "PCM_24")
    soundfile.write(data / "b.wav", tone(8000, 31), 8000)
    feeds = load(data, SOUNDS, WAVE)
    assert [feed["audio"].shape for feed in feeds] == [(1, 8000), (1, 240_000), (1, 8000)]
    np.testing.assert_allclose(feeds[0]["audio"][0, 100:-100], tone(8000, 1)[100:-100], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "content", "config", "cause"),
    [
        ("a.png", b"not one", PICTURES, "a.png: cannot identify"),
        ("a.png", b"version https://git-lfs.github.com/spec/v1", PICTURES, "Git LFS pointer"),
        ("a.png", b"", None, "need the model's preprocessor_config.json"),
        ("a.png", b"", SOUNDS, "describes no preprocessor for pictures"),
        ("a.wav", b"RIFF", SOUNDS, "a.wav: can't be read as a WAV file"),
    ],
)
def test_bad_files(data, name, content, config, cause):
    (data / name).write_bytes(content)
    with pytest.raises(MixQError, match=cause):
        load(data, config, PIXELS)

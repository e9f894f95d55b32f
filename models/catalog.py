"""Every example model by name. PyTorch is imported only for those that need it."""

from collections.abc import Sequence
from pathlib import Path

from mixq_onnx.models.families import FAMILIES, FURTHER
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.extras import needing_extra
from mixq_onnx.support.files import atomic_write, check_writable, replacing
from mixq_onnx.support.progress import Progress, silent, tracked

MINILM = "Xenova/all-MiniLM-L6-v2"
REPOSITORIES = {"minilm": MINILM} | {name: family.repository for name, family in (FAMILIES | FURTHER).items()}
NAMES = tuple(REPOSITORIES)

CALIBRATION = Path(__file__).with_name("calibration.txt")
EVALUATION = Path(__file__).with_name("evaluation.txt")


def write_model(name: str, path: Path, *, dtype: str = "fp32", exporter: str = "dynamo", tiny: bool = False) -> None:
    if name not in NAMES:
        raise MixQError(f"unknown model '{name}'. The models are {', '.join(NAMES)}.")
    check_writable(path)
    if name != "minilm":
        with needing_extra("export"), replacing(path) as unfinished:
            from mixq_onnx.models.export import export

            export(name, unfinished, dtype=dtype, exporter=exporter, tiny=tiny)
    elif tiny:
        raise MixQError("minilm is downloaded as ONNX and has no tiny form. Use bert.")
    else:
        _fetch_minilm(path, dtype)


def write_samples(name: str, files: Sequence[Path], folder: Path, progress: Progress = silent) -> None:
    import numpy as np

    if folder.is_dir() and any(folder.iterdir()):
        raise MixQError(f"{folder}: the folder is not empty, so old samples would mix with the new")
    with needing_extra("export"):
        from mixq_onnx.models.samples import example_feeds

        for done, feed in enumerate(tracked(example_feeds(name, files), "Making samples", len(files), progress), 1):
            with atomic_write(folder / f"{done:05}.npz") as file:
                np.savez(file, allow_pickle=False, **feed)


def _fetch_minilm(path: Path, dtype: str) -> None:
    from mixq_onnx.graph.load import load_model
    from mixq_onnx.graph.prepare import prepare
    from mixq_onnx.graph.save import save_model
    from mixq_onnx.passes.fp16.convert import to_16_bits
    from mixq_onnx.passes.fp16.precision import FP16
    from mixq_onnx.support.hub import download

    model = load_model(download(MINILM, "onnx/model.onnx"))
    save_model(to_16_bits(prepare(model), FP16, {}) if dtype == "fp16" else model, path)

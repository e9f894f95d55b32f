"""The accuracy benchmark: every scheme beside other quantizers, on text that calibration did not see."""

import logging
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from onnx import TensorProto

import mixq_onnx
from mixq_onnx.data import Feeds, load_feeds
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.model import byte_size
from mixq_onnx.graph.opset import raise_opset_with_ranks
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.save import save_model
from mixq_onnx.graph.walk import all_tensors
from mixq_onnx.metrics.outputs import SMALLEST_VOCABULARY
from mixq_onnx.models import peers
from mixq_onnx.models.catalog import REPOSITORIES, write_model
from mixq_onnx.passes.fp16.bf16_ops import BF16_OPSET
from mixq_onnx.passes.fp16.convert import to_16_bits
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.progress import Progress, silent, tracked

MODELS = ("gpt2", "smollm2", "minilm", "smollm2-360m", "distilgpt2", "pythia", "flan-t5", "modernbert", "whisper")
SPEECH = "whisper"
"""It takes folders of WAV files in the place of the two texts."""
_WITH_PEERS = MODELS[:3]
WINDOW = 256
WINDOWS = 8
MORE_WINDOWS = 32
_WITH_MORE_WINDOWS = re.compile("--effort high|fp8")

# Our rows, by the options of `quantize`.
_OURS: list[dict[str, Any]] = [
    {},
    {"effort": "high"},
    {"scheme": "w8a16"},
    {"scheme": "fp8"},
    {"scheme": "w4a16"},
    {"scheme": "w4a16", "effort": "high"},
    {"scheme": "w4a8", "effort": "high"},
]


@dataclass(frozen=True)
class Score:
    model: str
    row: str
    setting: str
    error: float | None
    """KL for logits, otherwise 1 - the cosine of the mean-pooled embedding. None if the output isn't finite."""
    bits: float
    """Stored per weight of the quantized layers, with scales and outlier columns."""


def measure(
    name: str, folder: Path, calibration: Path, evaluation: Path, rows: str = "", progress: Progress = silent
) -> Iterator[Score]:
    """Try every setting whose row or name matches `rows`. The source is exported into `folder` if it isn't there."""
    if name not in MODELS:
        raise MixQError(f"unknown model '{name}'. The benchmark has {', '.join(MODELS)}.")
    trials = _chosen(rows, with_peers=name in _WITH_PEERS)
    source = folder / f"{name}-fp32.onnx"
    if not source.exists():
        progress(f"Exporting {name}", 0, 1)
        write_model(name, source)
    read = partial(_read, name, source)
    with _hushed():
        held_out = read(evaluation, WINDOWS)
        seen = {count: read(calibration, count) for count in (WINDOWS, MORE_WINDOWS)}
    layers = peers.body_layers(source)
    keys, weights = {layer.key for layer in layers}, sum(layer.n * layer.k for layer in layers)
    other_bytes = _tensor_bytes(source) - sum(layer.n * layer.k * layer.dtype.itemsize for layer in layers)
    for trial in tracked(trials, f"Measuring {name}", len(trials), progress):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            output = Path(scratch, "quantized.onnx")
            with _hushed():
                calib = seen[MORE_WINDOWS if _WITH_MORE_WINDOWS.search(trial.row) else WINDOWS]
                result = trial.write(source, output, calib)
            (metrics,) = mixq_onnx.compare(source, output, held_out).outputs.values()
            error = metrics.kl if metrics.pooled_cosine is None else 1 - metrics.pooled_cosine
            if isinstance(result, mixq_onnx.Quantization):  # Its head and embedding are quantized too, and don't count.
                stored = sum(layer.stored_bytes for layer in result.layers if layer.key in keys)
            elif trial.write is _to_bf16:
                stored = 2 * weights
            else:
                stored = _tensor_bytes(output) - other_bytes
            yield Score(name, trial.row, trial.setting, error, 8 * stored / weights)


def best(scores: Sequence[Score]) -> dict[str, dict[str, Score]]:
    """By row and model, the setting with the least error on the evaluation text, which favours those with many."""
    table: dict[str, dict[str, Score]] = {score.row: {} for score in scores}
    for score in sorted(scores, key=lambda score: (score.error is None, score.error)):
        table[score.row].setdefault(score.model, score)
    return table


def _read(name: str, source: Path, data: Path, samples: int) -> Feeds:
    inputs = load_model(source).inputs
    if name != SPEECH:
        return load_feeds(data, inputs=inputs, tokenizer=REPOSITORIES[name], window=WINDOW, samples=samples)
    from mixq_onnx.models.samples import example_feeds

    if not (files := sorted(data.glob("*.wav"))[:samples]):
        raise MixQError(f"{data} is no folder with WAV files")
    return load_feeds(list(example_feeds(name, files)), inputs=inputs)


def _chosen(rows: str, *, with_peers: bool) -> list[peers.Trial]:
    trials = [peers.Trial("the whole model in bf16", "", _to_bf16), *peers.trials()]
    others = {trial.row for trial in trials[1:]}
    for options in _OURS:
        flags = (f"--{option} {value}" for option, value in options.items())
        trials.append(peers.Trial(" ".join(["mixq quantize", *flags]), "", partial(_quantize, options)))
    try:
        chosen = [trial for trial in trials if re.search(rows, f"{trial.row} {trial.setting}".strip())]
    except re.error as error:
        raise MixQError(f"--rows '{rows}' is not a regular expression: {error}") from error
    if not chosen:
        raise MixQError(f"--rows '{rows}' matches none of: {'; '.join(dict.fromkeys(t.row for t in trials))}")
    return [trial for trial in chosen if with_peers or trial.row not in others]


def _to_bf16(source: Path, output: Path, feeds: Feeds) -> None:
    model = raise_opset_with_ranks(prepare(load_model(source)), BF16_OPSET)
    save_model(to_16_bits(model, TensorProto.BFLOAT16, {}), output)


def _quantize(options: dict[str, Any], source: Path, output: Path, feeds: Feeds) -> "mixq_onnx.Quantization":
    return mixq_onnx.quantize(source, output, calib=feeds, **options)


def _tensor_bytes(path: Path) -> int:
    """A tied embedding counts once, though Model Optimizer stores its transpose too."""
    tensors = list(all_tensors(load_model(path).proto))
    tables = {tuple(sorted(t.dims)): byte_size(t) for t in tensors if max(t.dims, default=0) >= SMALLEST_VOCABULARY}
    return sum(tables.values()) + sum(byte_size(t) for t in tensors if tuple(sorted(t.dims)) not in tables)


@contextmanager
def _hushed() -> Iterator[None]:
    """ONNX Runtime's quantizers turn on every library's log, and print to stdout, where the table goes."""
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(logging.NOTSET)

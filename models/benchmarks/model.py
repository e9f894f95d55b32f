"""Whole models on ONNX Runtime's CUDA provider: MixQ, beside fp16 and MatMulNBits in ONNX Runtime's own fused ops."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnx
from onnx import ModelProto

import mixq_onnx
from mixq_onnx.data import Feed
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.model import copied
from mixq_onnx.models.benchmarks.report import Row
from mixq_onnx.models.benchmarks.sessions import TimedModel, Timing
from mixq_onnx.models.decoder import Decoder
from mixq_onnx.models.encoder import Encoder
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.progress import Progress, tracked


class Case(NamedTuple):
    band: str
    batch: int
    tokens: int
    cached: int = 0


MODELS: dict[str, Decoder | Encoder] = {
    "decoder": Decoder(layers=8, vocabulary=8000),  # a quarter of Llama-2-7B
    "base": Encoder(layers=12, width=768, heads=12),
    "large": Encoder(layers=24, width=1024, heads=16),
}
_DECODER_CASES = (
    *(Case("decode", 1, 1, 1024), Case("batch", 16, 1, 1024)),
    *(Case("batch", 64, 1, 256), Case("prefill", 1, 2048)),
)
_ENCODER_CASES = (
    *(Case("few", 1, 128), Case("few", 8, 128)),
    *(Case("many", 32, 128), Case("many", 128, 128), Case("many", 32, 384)),
)
_PADDED_MODEL, _PADDED = "base", Case("padded", 32, 128)
_PEER, _SCHEMES = "fp16", ("w8a8", "w4a16", "w4a8")
_NBITS = {"nbits8": 8, "nbits4": 4}
_NBITS_GROUP = 128
_LEAST_COSINE = {"w8a8": 0.995, "nbits8": 0.995, "w4a16": 0.95, "w4a8": 0.95, "nbits4": 0.95}


def rows(only: Sequence[str], progress: Progress) -> Iterator[Row]:
    if unknown := [name for name in only if name not in MODELS]:
        raise MixQError(f"the model suite has {', '.join(MODELS)}, but no {unknown[0]}")
    for name in dict.fromkeys(only or MODELS):
        model = MODELS[name]
        with TemporaryDirectory(prefix="mixq-") as folder:
            progress(f"Making {name}", 0, 1)
            files = contenders(model, Path(folder))
            progress(f"Making {name}", 1, 1)
            cases: Sequence[Case]
            if isinstance(model, Decoder):
                cases, in_place = _DECODER_CASES, model.in_place
                feeds = [model.feed(case.batch, case.tokens, case.cached) for case in cases]
            else:
                cases, in_place = _ENCODER_CASES, {}
                feeds = [model.feed(case.batch, case.tokens) for case in cases]
            timings = {
                contender: _timings(files[contender], feeds, in_place)
                for contender in tracked(files, f"Timing {name}", len(files), progress)
            }
            for number, case in enumerate(cases):
                yield from _rows(name, case, {contender: each[number] for contender, each in timings.items()})
            if isinstance(model, Encoder) and name == _PADDED_MODEL:
                yield from _rows(name, _PADDED, _padded_timings(model, files))


def without_padding(model: Encoder, path: Path) -> Path:
    """Write the model as `--remove-padding` quantizes it."""
    mixq_onnx.quantize(model.models()[0], path, calib=[model.feed(1, 128, seed=1)], remove_padding=True)
    return path


def _padded_timings(model: Encoder, files: Mapping[str, Path]) -> dict[str, Timing]:
    """Time a batch of uneven lengths, and keep only the real tokens' answers."""
    feed, scheme = model.feed(_PADDED.batch, _PADDED.tokens, padded=True), _SCHEMES[0]
    files = {**files, scheme: without_padding(model, files[scheme].with_name("unpadded.onnx"))}
    timings = {contender: _timings(path, [feed], {})[0] for contender, path in files.items()}
    real = feed["attention_mask"] == 1
    return {contender: replace(each, first_output=each.first_output[real]) for contender, each in timings.items()}


def contenders(model: Decoder | Encoder, folder: Path) -> dict[str, Path]:
    """Write the model in every form that is timed, and return the files by their contenders' names."""
    schemes: Sequence[str]
    write: Callable[[ModelProto, Path], Path]
    if isinstance(model, Decoder):
        source = fused = model.block()
        sample, schemes, write = model.block_sample(), _SCHEMES, model.write
    else:
        source, fused = model.models()
        sample, schemes, write = model.feed(1, 128, seed=1), _SCHEMES[:1], _write
    forms = {scheme: mixq_onnx.quantize(source, calib=[sample], scheme=scheme).model for scheme in schemes}
    forms |= {name: _with_nbits(fused, bits) for name, bits in _NBITS.items()} | {_PEER: fused}
    return {name: write(form, folder / f"{name}.onnx") for name, form in forms.items()}


def _write(model: ModelProto, path: Path) -> Path:
    onnx.save(model, path)
    return path


def _with_nbits(model: ModelProto, bits: int) -> ModelProto:
    try:
        from onnxruntime.quantization import matmul_nbits_quantizer as nbits
    except ModuleNotFoundError as error:
        raise MixQError(f"the peers need {error.name}: install mixq-onnx with its `bench` extra") from error
    nbits.logger.setLevel(logging.WARNING)
    settings = nbits.DefaultWeightOnlyQuantConfig(block_size=_NBITS_GROUP, is_symmetric=True, bits=bits)
    quantizer = nbits.MatMulNBitsQuantizer(copied(model), bits=bits, algo_config=settings)
    quantizer.process()
    return quantizer.model.model


def _timings(path: Path, feeds: Sequence[Feed], in_place: Mapping[str, str]) -> list[Timing]:
    model = TimedModel(load_model(path), in_place)
    if model.why_no_graph:
        raise MixQError(f"{path.name} can't be a CUDA graph: {model.why_no_graph}")
    return [model.time(feed) for feed in feeds]


def _rows(name: str, case: Case, timings: Mapping[str, Timing]) -> Iterator[Row]:
    peer, width = timings[_PEER], MODELS[name].width
    graph_us = {contender: timing.graph_us for contender, timing in timings.items() if timing.graph_us}
    for contender in timings.keys() - {_PEER}:
        check_answers(timings[contender].first_output, peer.first_output, contender, f"{name} at {case}")
    for scheme in (scheme for scheme in _SCHEMES if scheme in timings):
        others = {other: graph_us[other] for other in _NBITS} | {
            "peer_no_graph": peer.us,
            "no_graph": timings[scheme].us,
        }
        details = {"batch": case.batch, "tokens": case.tokens, "cached": case.cached}
        band, m = f"{name}/{scheme}/{case.band}", case.batch * case.tokens
        yield Row(band, m, width, width, graph_us[scheme], graph_us[_PEER], others, details)


def check_answers(actual: np.ndarray, expected: np.ndarray, contender: str, what: str) -> None:
    """Hold every token's output to a least cosine with that of fp16."""
    a, b = actual.astype(np.float32), expected.astype(np.float32)
    cosine = (np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b))).min()
    if not cosine >= _LEAST_COSINE[contender]:
        raise MixQError(f"{contender} gave a wrong result for {what}: one token has a cosine of {cosine:.4f} with fp16")

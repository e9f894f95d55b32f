"""A Llama-shaped decoder on the CUDA provider, beside fp16 and MatMulNBits in ONNX Runtime's own fused ops."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from onnx import ModelProto

import mixq_onnx
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.model import copied
from mixq_onnx.models.benchmarks.report import Row, least_cosine
from mixq_onnx.models.benchmarks.sessions import TimedModel, Timing
from mixq_onnx.models.decoder import Decoder
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.progress import Progress, tracked


class Case(NamedTuple):
    band: str
    batch: int
    tokens: int
    cached: int = 0


NAME = "decoder"
_MODEL = Decoder(layers=8, vocabulary=8000)  # a quarter of Llama-2-7B
_CASES = Case("decode", 1, 1, 1024), Case("batch", 16, 1, 1024), Case("batch", 64, 1, 256), Case("prefill", 1, 2048)
_PEER, _SCHEMES = "fp16", ("w8a8", "w4a16", "w4a8")
_NBITS = {"nbits8": 8, "nbits4": 4}
_NBITS_GROUP, _FAST_NBITS = 32, {"ep.cuda.fpa_intb_gemm": "1"}  # Its fast kernels need both.
_LEAST_COSINE = {"w8a8": 0.995, "nbits8": 0.995, "w4a16": 0.95, "w4a8": 0.95, "nbits4": 0.95}


def rows(progress: Progress) -> Iterator[Row]:
    with TemporaryDirectory(prefix="mixq-") as folder:
        progress(f"Making {NAME}", 0, 1)
        files = contenders(_MODEL, Path(folder))
        progress(f"Making {NAME}", 1, 1)
        timings = {name: _timings(files[name]) for name in tracked(files, f"Timing {NAME}", len(files), progress)}
    for number, case in enumerate(_CASES):
        yield from _rows(case, {contender: each[number] for contender, each in timings.items()})


def contenders(model: Decoder, folder: Path) -> dict[str, Path]:
    """Write the model in every form that is timed, and return the files by their contenders' names."""
    block, sample = model.block(), model.block_sample()
    forms = {scheme: mixq_onnx.quantize(block, calib=[sample], scheme=scheme).model for scheme in _SCHEMES}
    forms |= {name: _with_nbits(block, bits) for name, bits in _NBITS.items()} | {_PEER: block}
    return {name: model.write(form, folder / f"{name}.onnx") for name, form in forms.items()}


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


def _timings(path: Path) -> list[Timing]:
    model = TimedModel(load_model(path), _MODEL.in_place, _FAST_NBITS)
    if model.why_no_graph:
        raise MixQError(f"{path.name} can't be a CUDA graph: {model.why_no_graph}")
    return [model.time(_MODEL.feed(case.batch, case.tokens, case.cached)) for case in _CASES]


def _rows(case: Case, timings: Mapping[str, Timing]) -> Iterator[Row]:
    peer, width = timings[_PEER], _MODEL.width
    graph_us = {contender: timing.graph_us for contender, timing in timings.items() if timing.graph_us}
    for contender in timings.keys() - {_PEER}:
        check_answers(timings[contender].first_output, peer.first_output, contender, f"the {NAME} at {case}")
    for scheme in _SCHEMES:
        others = {other: graph_us[other] for other in _NBITS} | {
            "peer_no_graph": peer.us,
            "no_graph": timings[scheme].us,
        }
        details = {"batch": case.batch, "tokens": case.tokens, "cached": case.cached}
        band, m = f"{NAME}/{scheme}/{case.band}", case.batch * case.tokens
        yield Row(band, m, width, width, graph_us[scheme], graph_us[_PEER], others, details)


def check_answers(actual: np.ndarray, expected: np.ndarray, contender: str, what: str) -> None:
    """Hold every token's output to a least cosine with that of fp16."""
    cosine = least_cosine(actual, expected)
    if cosine < _LEAST_COSINE[contender]:
        raise MixQError(f"{contender} gave a wrong result for {what}: one token has a cosine of {cosine:.4f} with fp16")

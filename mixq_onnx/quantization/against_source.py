"""These steps hold a result against the user's own graph on the samples, where calibration saw its expanded form."""

from dataclasses import replace

from onnx import TensorProto

from mixq_onnx.execution.verification.verifier import loses_numbers
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.widen import widen
from mixq_onnx.quantization.calibrated_model import CalibratedModel
from mixq_onnx.quantization.calibration.calibrate import Baseline
from mixq_onnx.quantization.calibration.runner import StagedRun
from mixq_onnx.quantization.calibration.wide_layers import in_pieces
from mixq_onnx.support.errors import MixQError


def rebase(calibrated: CalibratedModel, original: Model) -> tuple[CalibratedModel, tuple[str, ...]]:
    """Let errors be measured against `original`, run in fp32. If it doesn't run, return a note that says so."""
    if not (baseline := calibrated.baseline):
        return calibrated, ()
    wide = widen(original, [TensorProto.FLOAT16, TensorProto.BFLOAT16])
    try:
        return replace(calibrated, baseline=Baseline.of(wide, baseline.feeds, baseline.folder, baseline.progress)), ()
    except MixQError as error:
        note = f"The error is measured against the source with ONNX Runtime's ops spelled out, since {error}"
        return calibrated, (note,)


def find_lost_numbers(baseline: Baseline, model: Model) -> str | None:
    """Say where a model gives NaN or infinity on a sample and the source doesn't."""
    feeds = baseline.feeds
    run = StagedRun(in_pieces(model), feeds, keep=len(feeds), folder=baseline.folder).run()
    for sample in range(len(feeds)):
        wanted = baseline.source.outputs(sample)
        for name, got in run.outputs(sample).items():
            if loses_numbers(wanted[name], got):
                return f"output '{name}' on {feeds.origin(sample)}"
    return None

"""Fusing attention in a model whose layers stay as they are."""

from dataclasses import replace
from pathlib import Path

from onnx import TensorProto

from mixq_onnx.data import Feeds
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.save import save_model
from mixq_onnx.graph.widen import uses_type
from mixq_onnx.metrics.thresholds import Thresholds
from mixq_onnx.passes.attention.report import listed_reasons
from mixq_onnx.passes.fp16.convert import to_fp16
from mixq_onnx.passes.fusion.counts import Fusions
from mixq_onnx.quantization.calibration.calibrate import CHECKED_SAMPLES, Check
from mixq_onnx.quantization.notes import conversion
from mixq_onnx.result import Quantization
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath
from mixq_onnx.support.progress import Progress
from mixq_onnx.verification.rewrites import Rewrites


def fuse_alone(
    source: Model,
    output: StrPath | None,
    rewrites: Rewrites,
    dtype: str | None,
    feeds: Feeds,
    folder: Path | None,
    progress: Progress,
) -> Quantization:
    """`source` is prepared. The feeds, if there are any, measure the error and give the probes their values."""
    if dtype and uses_type(source.proto, TensorProto.BFLOAT16):
        raise MixQError(f"--dtype fp16 converts fp32 models, but {source.name} is bf16; leave it out")
    done = rewrites.apply(to_fp16(source) if dtype else source, {})
    model, blocks = done.model, done.blocks
    if not any(block.op_type for block in blocks):
        raise MixQError(f"{source.name} has no attention to fuse ({listed_reasons(blocks)})")
    model, feeds = replace(model, name=f"the fused form of {source.name}"), feeds[:CHECKED_SAMPLES]
    errors = Check.of(source, feeds, folder, progress).measure(model) if len(feeds) else ()
    files = () if output is None else save_model(model, Path(output), progress)
    return Quantization(
        files=files,
        plan=None,
        layers=(),
        skipped=(),
        fusions=Fusions.of(model),
        attention=blocks,
        probes=done.probes,
        source_bytes=source.size_on_disk,
        output_bytes=sum(file.stat().st_size for file in files) or model.size,
        samples=len(feeds),
        held_out=False,
        outputs={metrics.name: metrics for metrics in errors},
        notes=(*conversion(source, model), *done.notes),
        warnings=Thresholds().failures(errors) if errors else (),
        _model=model,
    )

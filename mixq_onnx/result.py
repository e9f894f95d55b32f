"""This module defines what `quantize` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from onnx import ModelProto

from mixq_onnx.graph.defaults import describe_defaults
from mixq_onnx.graph.gaps import Outside
from mixq_onnx.graph.model import Model
from mixq_onnx.metrics.outputs import OutputMetrics
from mixq_onnx.passes.attention.report import AttentionBlock, still_there
from mixq_onnx.passes.fusion.counts import Fusions
from mixq_onnx.passes.linear.layer import Skipped
from mixq_onnx.passes.linear.replace import QuantizedLayer
from mixq_onnx.passes.outside import outside_on_gpu
from mixq_onnx.quantization import leftovers
from mixq_onnx.quantization.calibrated_model import CalibratedModel
from mixq_onnx.quantization.notes import conversion, notes
from mixq_onnx.quantization.planned_layers import PlannedLayers
from mixq_onnx.quantization.planning import slow_layers
from mixq_onnx.quantization.planning.schemes import default_thresholds
from mixq_onnx.quantization.quantizer import Candidate


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """This holds a quantized model and its summary. docs/quantize.md describes the fields."""

    files: tuple[Path, ...]
    """The model file, then its external data if it has any. Empty if no output was named."""
    plan: Path | None
    """The plan file, if one was written."""
    layers: tuple[QuantizedLayer, ...] = field(repr=False)
    skipped: tuple[Skipped, ...] = field(repr=False)
    fusions: Fusions
    attention: tuple[AttentionBlock, ...] = field(repr=False)
    tables: tuple[str, ...] = ()
    """The names of the embedding tables that are stored in INT8."""
    probes: int = 0
    """On how many small inputs the rewritten graph was found to agree with the source."""
    source_bytes: int
    """The source's size as it is stored. For a checkpoint that is its own size, and not its export's."""
    output_bytes: int
    samples: int
    """How many samples `outputs` was measured on."""
    held_out: bool
    """Whether those were kept out of calibration."""
    outputs: dict[str, OutputMetrics]
    """The error against the source."""
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    """Why the result looks poor. Empty if it doesn't."""
    graphs: dict[str, "Quantization"] = field(default_factory=dict, repr=False)
    """For a folder, the result of each of its graphs by file name."""
    _model: Model = field(repr=False, compare=False)

    @property
    def bits_per_weight(self) -> float:
        """All that the quantized layers store, scales and biases included, over the number of their weights."""
        weights = sum(layer.n * layer.k for layer in self.layers if not layer.shared)
        return 8 * sum(layer.stored_bytes for layer in self.layers) / max(weights, 1)

    @property
    def float_bytes(self) -> dict[str, int]:
        """The bytes of weights that are left in float, by cause and the largest first."""
        return leftovers.float_bytes(self._model, self.skipped)

    @property
    def speed_warnings(self) -> tuple[str, ...]:
        """Where the model will be smaller than in fp16, but no faster."""
        return slow_layers.speed_warnings(self._model)

    @cached_property
    def outside(self) -> tuple[Outside, ...]:
        """The nodes between our kernels that ONNX Runtime will run itself, by cause. They are found on first use."""
        return outside_on_gpu(self._model, self.skipped)

    @cached_property
    def model(self) -> ModelProto:
        """The quantized model, read into memory on first use."""
        return self._model.to_proto()


def summarize(
    loaded: Model,
    planned: PlannedLayers,
    calibrated: CalibratedModel,
    best: Candidate,
    files: tuple[Path, ...],
    plan_file: Path | None,
    on_source: Sequence[str],
) -> Quantization:
    """`on_source` has the notes on how the source was read."""
    model, blocks, baseline = best.verified.model, best.verified.matches, calibrated.baseline
    told = notes(calibrated.source, planned.layers, calibrated.statistics, best.recipes)
    kept = [f"The table '{table.key}' stays float, since {table.reason}." for table in best.tables if table.reason]
    limits = default_thresholds({recipe.choice.op.name for recipe in best.recipes.values()})
    return Quantization(
        files=files,
        plan=plan_file,
        layers=best.layers,
        skipped=still_there(planned.skipped, model) if blocks else tuple(planned.skipped),
        fusions=Fusions.of(model),
        attention=blocks,
        tables=tuple(table.key for table in best.tables if table.op_type),
        probes=best.probes,
        source_bytes=loaded.size_on_disk,
        output_bytes=sum(file.stat().st_size for file in files) or model.size,
        samples=len(baseline.feeds) if baseline else 0,
        held_out=bool(baseline) and planned.plan.hold_out,
        outputs={metrics.name: metrics for metrics in best.errors},
        notes=(
            *on_source,
            *describe_defaults(loaded, model),
            *told,
            *calibrated.notes,
            *conversion(loaded, model),
            *kept,
            *best.verified.notes,
        ),
        warnings=limits.failures(best.errors) if baseline and not planned.budget else (),
        _model=model,
    )

"""Export an example transformer from PyTorch, with either of its exporters."""

from pathlib import Path
from typing import Any

import torch
import transformers

from mixq_onnx.models.families import FAMILIES, FURTHER, Family
from mixq_onnx.sources.examples import make_inputs
from mixq_onnx.sources.pytorch import cached_decoder
from mixq_onnx.sources.tracing import Function, trace

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16}


def export(name: str, path: Path, *, dtype: str = "fp32", exporter: str = "dynamo", tiny: bool = False) -> None:
    """Write one of the models to `path`. `tiny` gives a small, seeded random model and downloads nothing."""
    family = (FAMILIES | FURTHER)[name]
    model = _load(family, tiny).to(_DTYPES[dtype]).eval()
    if (exporter, dtype) == ("torchscript", "fp16"):
        model.set_attn_implementation("eager")  # This exporter gives fused attention an fp32 mask, which is invalid.
    path.parent.mkdir(parents=True, exist_ok=True)
    if family.cache:
        return trace(cached_decoder(model), path, exporter)

    def call(model: Any, given: dict[str, Any]) -> list[Any]:
        return [model(**given, **family.options)[family.output]]

    axes = family.inputs.get("decoder_input_ids", family.inputs.get("input_ids", ("batch",)))
    return trace(Function(model, call, make_inputs(family.inputs, model), {family.output: axes}), path, exporter)


def _load(family: Family, tiny: bool) -> Any:
    architecture = getattr(transformers, family.architecture)
    if not tiny:
        return architecture.from_pretrained(family.repository, dtype=torch.float32, use_kernels=False)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return architecture(architecture.config_class(**family.tiny))

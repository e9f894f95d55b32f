"""Export an example transformer from PyTorch, with either of its exporters."""

from pathlib import Path
from typing import Any

import torch
import transformers

from mixq_onnx.models.families import FAMILIES, Axes, Family

# All different and above 1, so that tracing neither fixes a dimension nor takes two for the same.
_EXAMPLE_SIZES = {"batch": 2, "sequence": 7, "target": 5, "past": 3, "total": 10}
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16}
_OPSET = 18


def export(name: str, path: Path, *, dtype: str = "fp32", exporter: str = "dynamo", tiny: bool = False) -> None:
    """Write one of `FAMILIES` to `path`. `tiny` gives a small, seeded random model and downloads nothing."""
    family = FAMILIES[name]
    model = _load(family, tiny).to(_DTYPES[dtype])
    if (exporter, dtype) == ("torchscript", "fp16"):
        model.set_attn_implementation("eager")  # This exporter gives fused attention an fp32 mask, which is invalid.
    inputs, outputs = _signature(family, model.config)
    examples = tuple(_example(name, axes, _DTYPES[dtype]) for name, axes in inputs.items())
    options: dict[str, Any]
    if exporter == "dynamo":
        options = {"dynamo": True, "dynamic_shapes": (tuple(map(_dynamic, inputs.values())),), "external_data": False}
    else:
        options = {"dynamo": False, "dynamic_axes": {name: _dynamic(axes) for name, axes in (inputs | outputs).items()}}
    path.parent.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        torch.onnx.export(
            _Positional(model, family).eval(),
            examples,
            str(path),
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=_OPSET,
            verbose=False,
            **options,
        )


class _Positional(torch.nn.Module):
    """Tensors in and tensors out, which is all that an ONNX graph has."""

    def __init__(self, model: Any, family: Family) -> None:
        super().__init__()
        self.model = model
        self.family = family

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        arguments = dict(zip(self.family.inputs, tensors, strict=False)) | self.family.options
        if not self.family.cache:
            return (self.model(**arguments)[self.family.output],)
        past = tensors[len(self.family.inputs) :]
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        result = self.model(**arguments, past_key_values=cache)
        return result[self.family.output], *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def _load(family: Family, tiny: bool) -> Any:
    architecture = getattr(transformers, family.architecture)
    if not tiny:
        return architecture.from_pretrained(family.repository, dtype=torch.float32)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return architecture(architecture.config_class(**family.tiny))


def _signature(family: Family, config: Any) -> tuple[dict[str, Axes], dict[str, Axes]]:
    """The inputs, and the outputs up to their last dynamic dimension."""
    inputs = dict(family.inputs)
    outputs = {family.output: inputs.get("decoder_input_ids", inputs.get("input_ids", ("batch",)))}
    for layer in range(config.num_hidden_layers if family.cache else 0):
        for part in ("key", "value"):
            inputs[f"past_key_values.{layer}.{part}"] = ("batch", config.num_key_value_heads, "past", config.head_dim)
            outputs[f"present.{layer}.{part}"] = ("batch", config.num_key_value_heads, "total")
    return inputs, outputs


def _dynamic(axes: Axes) -> dict[int, str]:
    return {index: axis for index, axis in enumerate(axes) if isinstance(axis, str)}


def _example(name: str, axes: Axes, dtype: Any) -> Any:
    shape = [_EXAMPLE_SIZES[axis] if isinstance(axis, str) else axis for axis in axes]
    if not name.endswith(("_ids", "_mask")):
        return torch.zeros(shape, dtype=dtype)
    example = torch.ones(shape, dtype=torch.int64)
    if name.endswith("_mask"):
        example[0, -1] = 0  # Traced on a mask of all ones, a model may drop its masking.
    return example

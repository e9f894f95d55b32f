"""Exporting a transformer of `diffusers` as one step of denoising. Its inputs follow from its signature and sizes."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch

from mixq_onnx.sources.checkpoints import Checkpoint
from mixq_onnx.sources.examples import Axes, Inputs, Tensors, noise, padded_mask, sized
from mixq_onnx.sources.tasks import DENOISING
from mixq_onnx.sources.tracing import PYTORCH, TRANSFORMERS, Function, export_checked
from mixq_onnx.support.wording import listed

# Heights and widths are in patches.
_SIZES = (
    {"batch": 2, "sequence": 7, "patches": 12, "height": 4, "width": 6},
    {"batch": 3, "sequence": 5, "patches": 20, "height": 5, "width": 3},
    {"batch": 1, "sequence": 9, "patches": 6, "height": 2, "width": 2},
)
_TEXT_WIDTHS = ("joint_attention_dim", "caption_channels", "cross_attention_dim")


class _WithoutIdleSqueezes(torch.overrides.TorchFunctionMode):
    """Squeezing an axis longer than 1 does nothing in PyTorch, but both exporters write it, and ONNX refuses it."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.squeeze and len(args) == 2 and isinstance(args[1], int):
            size = args[0].shape[args[1]]
            if isinstance(size, int) and size != 1:
                return args[0]
        return function(*args, **kwargs or {})


def export_transformer(checkpoint: Checkpoint, folder: Path) -> None:
    export_checked(describe_step(checkpoint), folder / "model.onnx", [TRANSFORMERS, PYTORCH])


def describe_step(checkpoint: Checkpoint) -> Function:
    """Load a transformer, and describe one step of denoising."""
    model = _load(checkpoint)
    axes, patch = _find_axes(model), model.config.get("patch_size") or 1
    sizes = [each | {side: each[side] * patch for side in ("height", "width")} for each in _SIZES]
    feeds = [{name: _fill(name, sized(shape, each), model.config) for name, shape in axes.items()} for each in sizes]

    def call(model: Any, given: Tensors) -> list[Any]:
        for name, tensor in given.items():  # Tracing would not know that the batches are one.
            if axes[name][0] == "batch":
                torch._check(tensor.shape[0] == given["hidden_states"].shape[0])
        with _WithoutIdleSqueezes():
            return [model(**given, return_dict=False)[0]]

    return Function(model, call, Inputs(axes, feeds), dict.fromkeys(DENOISING.outputs, ()))


def _load(checkpoint: Checkpoint) -> Any:
    config = checkpoint.settings.read("config.json")
    name = str(config.get("_class_name"))
    architecture: Any = getattr(diffusers, name, None)
    if "Transformer2D" not in name or architecture is None:
        raise ValueError(f"{name} is no transformer of pictures in diffusers {diffusers.__version__}")
    # A file such as diffusion_pytorch_model.fp16.safetensors is loaded by the name of its variant.
    first = min(checkpoint.weights, key=lambda file: not file.endswith(".json"))
    variant = next((part for part in first.split(".")[1:] if part not in ("safetensors", "index", "json")), None)
    options = {"use_safetensors": True, "output_loading_info": True, "variant": variant}
    model, report = architecture.from_pretrained(checkpoint.folder, torch_dtype=torch.float32, **options)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"its weights lack {listed(missing, most=3)}, which would be random")
    return model.eval()


def _find_axes(model: Any) -> dict[str, Axes]:
    config, taken = model.config, inspect.signature(model.forward).parameters
    axes: dict[str, Axes] = {"timestep": ("batch",)}
    if "img_ids" in taken:  # The pipeline cuts the picture into patches, and gives the place of each.
        places = len(config.axes_dims_rope)
        axes |= {"hidden_states": ("batch", "patches", config.in_channels)}
        axes |= {"img_ids": ("patches", places), "txt_ids": ("sequence", places)}
    elif config.get("pos_embed_max_size"):  # Its table of positions is cropped to the picture.
        axes["hidden_states"] = ("batch", config.in_channels, "height", "width")
    elif size := config.get("sample_size"):
        axes["hidden_states"] = ("batch", config.in_channels, size, size)
    else:
        raise ValueError("its config.json doesn't tell the shape of hidden_states")
    if width := next(filter(None, map(config.get, _TEXT_WIDTHS)), None):
        axes |= {"encoder_hidden_states": ("batch", "sequence", width), "encoder_attention_mask": ("batch", "sequence")}
    else:
        axes["class_labels"] = ("batch",)
    if width := config.get("pooled_projection_dim"):
        axes["pooled_projections"] = ("batch", width)
    if config.get("guidance_embeds"):
        axes["guidance"] = ("batch",)
    return {name: axes[name] for name in taken if name in axes}


def _fill(name: str, shape: list[int], config: Mapping[str, Any]) -> Any:
    if name == "class_labels":
        return torch.arange(shape[0]) % config["num_embeds_ada_norm"]
    if name.endswith("_mask"):
        return padded_mask(shape)
    return noise(shape).sigmoid() if name in ("timestep", "guidance") else noise(shape)

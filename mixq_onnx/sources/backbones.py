"""Loading a ResNet backbone of `timm`, as DETR and its kin have, into the same network of `transformers`.

That spares the user timm and torchvision, which must match their PyTorch exactly.
"""

from typing import Any

import transformers

_RESNETS = {
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
    "resnet101": ("bottleneck", [3, 4, 23, 3]),
    "resnet152": ("bottleneck", [3, 8, 36, 3]),
}
_WIDTHS = {"basic": [64, 128, 256, 512], "bottleneck": [256, 512, 1024, 2048]}
_IN_A_BLOCK = {
    **{f"conv{number + 1}": f"layer.{number}.convolution" for number in range(3)},
    **{f"bn{number + 1}": f"layer.{number}.normalization" for number in range(3)},
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def replace_timm_backbone(config: Any) -> dict[str, str] | None:
    """Change the configuration, and return the patterns that rename the weights. Other backbones are left to timm."""
    backbone: Any = getattr(config, "backbone_config", None)
    if getattr(backbone, "model_type", None) != "timm_backbone":
        return None
    given = backbone.to_dict()
    if given["backbone"] not in _RESNETS or given.get("output_stride") not in (None, 32):  # or it is dilated
        return None
    block, depths = _RESNETS[given["backbone"]]
    config.backbone_config = transformers.ResNetConfig(
        num_channels=given["num_channels"],
        layer_type=block,
        depths=depths,
        hidden_sizes=_WIDTHS[block],
        out_indices=list(backbone.out_indices),
    )
    names = {
        rf"\.model\.layer{stage + 1}\.(\d+)\.{old}\.": rf".model.encoder.stages.{stage}.layers.\1.{new}."
        for stage in range(len(depths))
        for old, new in _IN_A_BLOCK.items()
    }
    stem = ".model.embedder.embedder"
    return names | {r"\.model\.conv1\.": f"{stem}.convolution.", r"\.model\.bn1\.": f"{stem}.normalization."}

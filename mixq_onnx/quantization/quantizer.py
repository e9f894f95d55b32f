"""This step rounds each layer's weights by its recipe, and puts a MixQ node in the layer's place."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from mixq_onnx.graph.model import Model
from mixq_onnx.metrics.outputs import OutputMetrics
from mixq_onnx.passes.attention.report import AttentionBlock
from mixq_onnx.passes.base import Match, Outcome
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.linear.replace import PackedLayer, QuantizedLayer, replace_layers
from mixq_onnx.quantization.calibrated_model import CalibratedModel
from mixq_onnx.quantization.planning.groups import working_bytes
from mixq_onnx.quantization.planning.recipes import Recipes
from mixq_onnx.quantization.rounding.device import matrix_device, memory_errors
from mixq_onnx.quantization.rounding.packing import is_wide, pack_layer
from mixq_onnx.quantization.rounding.second_pass import pack_compensated
from mixq_onnx.support.progress import tracked
from mixq_onnx.support.scratch import Scratch

_SHARED_OUT = 1 << 27  # weights. On one core such a layer, as a head can be, would end long after the others.
_WORTH_A_GPU = 1 << 29  # weights, which take longer on the CPU than PyTorch takes to load


@dataclass(frozen=True)
class Candidate:
    """A candidate is one finished way to quantize a model. A budget tries several."""

    verified: Outcome[AttentionBlock]
    probes: int
    layers: tuple[QuantizedLayer, ...]
    recipes: Recipes
    errors: tuple[OutputMetrics, ...]
    tables: tuple[Match, ...]


def quantize_layers(
    calibrated: CalibratedModel,
    model: Model,
    layers: Mapping[str, Layer],
    keys: Sequence[str],
    recipes: Recipes,
    watched: Callable[[Layer], Layer],
) -> tuple[Model, tuple[QuantizedLayer, ...]]:
    """Quantize those of the model's `layers` that have these keys. `watched` lets the verifier see their weights."""
    if not keys:
        return model, ()
    source, folder = calibrated.source, calibrated.folder
    statistics = calibrated.statistics if calibrated.high_effort else None
    wide = {layers[key] for key in keys if is_wide(layers[key]) and not recipes[key].choice.op.grid.is_fp8()}
    device = matrix_device() if statistics or sum(layer.n * layer.k for layer in wide) > _WORTH_A_GPU else None

    def pack(layer: Layer) -> PackedLayer:
        workers = calibrated.workers if layer.n * layer.k > _SHARED_OUT else None
        return pack_layer(watched(layer), recipes[layer.key], workers=workers, device=device if layer in wide else None)

    def bytes_of(layer: Layer) -> int:
        """A layer goes to the GPU whole, in fp32."""
        return working_bytes([layer]) * (2 if device else 1)

    if statistics:
        packed = pack_compensated(calibrated, statistics, recipes, layers, device)
    else:
        packed = calibrated.workers.map(pack, (layers[key] for key in keys), bytes_of)
    title = "Quantizing on the GPU" if device else "Quantizing"
    with memory_errors(device):
        model, stored = replace_layers(model, tracked(packed, title, len(keys), calibrated.progress), Scratch(folder))
    by_key = {layer.key: layer for layer in stored}
    return replace(model, name=f"the quantized form of {source.name}"), tuple(by_key[key] for key in keys)

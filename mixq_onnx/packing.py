"""Turning planned layers into the tensors that their nodes store."""

from collections.abc import Iterator, Sequence

import numpy as np

from mixq_onnx.errors import MixQError
from mixq_onnx.graph.layer import Layer
from mixq_onnx.graph.rewrite import PackedLayer
from mixq_onnx.ops import SCHEMES
from mixq_onnx.planning import LayerPlan, Plan


def pack_layers(layers: Sequence[Layer], plan: Plan) -> Iterator[PackedLayer]:
    """One at a time, so that only one layer's weights are in memory."""
    return (pack_layer(layer, plan[layer.key]) for layer in layers)


def pack_layer(layer: Layer, choice: LayerPlan) -> PackedLayer:
    op, weight = SCHEMES[choice.scheme], layer.read_weight()
    if not np.isfinite([weight.min(), weight.max()]).all():
        raise MixQError(
            f"{layer.weight.model.name}: the weight of layer '{layer.key}' holds NaN or infinity; "
            "mend the model, or leave the layer out with --exclude"
        )
    packed = op.pack(weight, layer.read_bias(), np.array(choice.outliers, np.int32), layer.dtype)
    return PackedLayer(layer, choice.scheme, len(choice.outliers), packed)

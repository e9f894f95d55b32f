"""This step converts the source into the model that MixQ nodes go into."""

from collections.abc import Iterable, Sequence

from onnx import TensorProto

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.opset import raise_opset
from mixq_onnx.graph.walk import opset_of
from mixq_onnx.graph.widen import uses_type
from mixq_onnx.passes.fp16.convert import to_fp16
from mixq_onnx.passes.linear.find import find_layers
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.quantization.planning.choice import Choice
from mixq_onnx.support.errors import MixQError


class ConvertedSource:
    """This gives the source in its final float type, and in the lowest opset that the chosen ops allow."""

    def __init__(self, source: Model, layers: Sequence[Layer], dtype: str | None) -> None:
        types = {layer.dtype.name for layer in layers}
        if dtype and ("bfloat16" in types if layers else uses_type(source.proto, TensorProto.BFLOAT16)):
            raise MixQError(f"--dtype fp16 converts fp32 models, but {source.name} is bf16; leave it out")
        self._source, self._layers = source, layers
        self._to_fp16 = bool(dtype) and ("float32" in types or not layers)
        self._converted: dict[int, tuple[Model, dict[str, Layer]]] = {}

    def holding(self, choices: Iterable[Choice]) -> tuple[Model, dict[str, Layer]]:
        """Return the model that can hold these choices, and the same layers in it by key."""
        opset = max([opset_of(self._source.proto), *(choice.op.min_opset for choice in choices)])
        if opset not in self._converted:
            self._converted[opset] = self._convert(opset)
        return self._converted[opset]

    def _convert(self, opset: int) -> tuple[Model, dict[str, Layer]]:
        model = raise_opset(self._source, opset)
        if self._to_fp16:
            model = to_fp16(model)
        layers = self._layers if model is self._source or not self._layers else find_layers(model)
        found = {layer.key: layer for layer in layers if isinstance(layer, Layer)}
        if lost := [layer.key for layer in self._layers if layer.key not in found]:
            raise MixQError(
                f"{self._source.name}: layer '{lost[0]}' doesn't survive conversion; leave it out with --exclude"
            )
        return model, found

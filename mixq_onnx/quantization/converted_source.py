"""This step converts the source into the model that MixQ nodes go into."""

from collections.abc import Iterable, Sequence

from onnx import TensorProto, helper

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.opset import raise_opset, raise_opset_with_ranks
from mixq_onnx.graph.walk import opset_of
from mixq_onnx.graph.widen import uses_type
from mixq_onnx.passes.experts.take import take_experts
from mixq_onnx.passes.fp16.bf16_ops import BF16_OPSET
from mixq_onnx.passes.fp16.convert import to_16_bits
from mixq_onnx.passes.fp16.ranges import Ranges
from mixq_onnx.passes.linear.find import find_layers
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.quantization.planning.choice import Choice
from mixq_onnx.quantization.planning.experts import by_mixture
from mixq_onnx.support.errors import MixQError

DTYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16, "fp32": TensorProto.FLOAT}


def converts(source: Model, layers: Sequence[Layer], dtype: str) -> bool:
    """Return whether `--dtype` has anything to convert. Raise if the source has another 16-bit type."""
    types = {helper.np_dtype_to_tensor_dtype(layer.dtype) for layer in layers}
    for other in {"fp16", "bf16"} - {dtype}:
        if DTYPES[other] in types if layers else uses_type(source.proto, DTYPES[other]):
            raise MixQError(f"--dtype {dtype} converts fp32 models, but {source.name} is {other}; leave it out")
    return dtype != "fp32" and (TensorProto.FLOAT in types or not layers)


class ConvertedSource:
    """This gives the source in its final float type, and in the lowest opset that the chosen ops allow."""

    def __init__(self, source: Model, layers: Sequence[Layer], dtype: str | None) -> None:
        """A mixture of experts keeps the form that it has in `source`, unless its layers are among these."""
        source = take_experts(source, only=by_mixture(layers)).model
        self._source, self._layers = source, layers
        self._narrow = DTYPES[dtype] if dtype and converts(source, layers, dtype) else None
        self._raised: dict[int, Model] = {}
        self._converted: dict[int, tuple[Model, dict[str, Layer]]] = {}

    def check(self, choices: Iterable[Choice]) -> None:
        """Raise if the source can't be brought to the opset that these choices need."""
        self._in_opset_for(choices)

    def for_choices(self, choices: Iterable[Choice], ranges: Ranges | None = None) -> tuple[Model, dict[str, Layer]]:
        """Return the model that can hold these choices, and the same layers in it by key.

        `ranges` are those of the source's values, and the same on every call.
        """
        model = self._in_opset_for(choices)
        if (opset := opset_of(model.proto)) not in self._converted:
            self._converted[opset] = self._convert(model, ranges or {})
        return self._converted[opset]

    def _in_opset_for(self, choices: Iterable[Choice]) -> Model:
        least = BF16_OPSET if self._narrow == TensorProto.BFLOAT16 else 0
        opset = max([opset_of(self._source.proto), least, *(choice.op.min_opset for choice in choices)])
        if opset not in self._raised:
            # With ranks, attention keeps the form in which it can be fused.
            self._raised[opset] = (raise_opset_with_ranks if least else raise_opset)(self._source, opset)
        return self._raised[opset]

    def _convert(self, model: Model, ranges: Ranges) -> tuple[Model, dict[str, Layer]]:
        if self._narrow:
            model = to_16_bits(model, self._narrow, ranges)
        layers = self._layers if model is self._source or not self._layers else find_layers(model)
        found = {layer.key: layer for layer in layers if isinstance(layer, Layer)}
        if lost := [layer.key for layer in self._layers if layer.key not in found]:
            raise MixQError(
                f"{self._source.name}: layer '{lost[0]}' doesn't survive conversion; leave it out with --exclude"
            )
        return model, found

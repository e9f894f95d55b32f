"""ONNX Runtime's quantizers and NVIDIA's, each with the settings worth trying, on the same layers that we quantize."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import onnx
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer as nbits
from onnxruntime.quantization.onnx_model import ONNXModel

from mixq_onnx.data import Feeds
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.passes.linear.find import find_layers
from mixq_onnx.passes.linear.layer import Layer

_PER_CHANNEL_OPSET = 13
_BLOCK = 32


@dataclass(frozen=True)
class Trial:
    row: str
    setting: str
    write: Callable[[Path, Path, Feeds], object]
    """Called with the source, the output and the calibration data."""


def body_layers(path: Path) -> list[Layer]:
    found = find_layers(prepare(load_model(path)))
    return [layer for layer in found if isinstance(layer, Layer) and not layer.is_head]


def trials() -> Iterator[Trial]:
    for bits in (8, 7):  # 7 bits can't saturate on a CPU without VNNI.
        yield Trial("ONNX Runtime dynamic INT8", f"per channel, {bits}-bit weights", partial(_dynamic, bits))
    for method in ("MinMax", "Percentile"):  # Entropy, at its default of 128 bins, picks the ranges of MinMax.
        yield Trial("ONNX Runtime static INT8", f"per channel, {method}", partial(_static, method))
    for method in ("max", "entropy") if find_spec("modelopt") else ():
        yield Trial("Model Optimizer INT8", f"per channel, {method}", partial(_model_optimizer, method))
    # Its GPTQ reads the zero half of a triangular factor, so it takes far longer to give the asymmetric weights.
    for algorithm in ("symmetric", "asymmetric", "HQQ", "k-quant"):
        yield Trial("ONNX Runtime INT4", f"block {_BLOCK}, {algorithm}", partial(_int4, algorithm))


def _fair(source: Path) -> tuple[onnx.ModelProto, list[str], list[str]]:
    """The model as these quantizers need it, the MatMuls to quantize, and the others.

    As exported, GPT-2 has Gemm nodes, which INT4 passes over, and MiniLM an opset without per-channel scales.
    Some of the algorithms also need every node to have a name.
    """
    model = onnx.load(source)
    if next(entry.version for entry in model.opset_import if not entry.domain) < _PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    ONNXModel(model).replace_gemm_with_matmul()
    for index, node in enumerate(model.graph.node):
        node.name = node.name or f"unnamed_{index}"
    names = {layer.key + ("_MatMul" if layer.op_type == "Gemm" else "") for layer in body_layers(source)}
    products = [node.name for node in model.graph.node if node.op_type == "MatMul"]
    assert names <= set(products), "the comparison is fair only on the same layers"
    return model, sorted(names), [name for name in products if name not in names]


def _dynamic(bits: int, source: Path, output: Path, feeds: Feeds) -> None:
    model, chosen, _ = _fair(source)
    quantization.quantize_dynamic(
        model, output, ["MatMul"], per_channel=True, reduce_range=bits == 7, nodes_to_quantize=chosen
    )


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Sequence[object]) -> None:
        self._feeds = list(feeds)
        self.rewind()

    def get_next(self) -> object:
        return next(self._rest, None)

    def get_first(self) -> object:
        return self._feeds[0]

    def rewind(self) -> None:
        self._rest = iter(self._feeds)


def _static(method: str, source: Path, output: Path, feeds: Feeds) -> None:
    model, chosen, _ = _fair(source)
    quantization.quantize_static(
        model,
        output,
        _Reader(feeds),
        op_types_to_quantize=["MatMul"],
        nodes_to_quantize=chosen,
        per_channel=True,
        calibrate_method=quantization.CalibrationMethod[method],
        # By default it also rounds each product to INT8, which we don't, and which costs it accuracy.
        extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
    )


def _model_optimizer(method: str, source: Path, output: Path, feeds: Feeds) -> None:
    from modelopt.onnx.quantization import quantize

    model, chosen, _ = _fair(source)
    onnx.save(model, prepared := output.with_name("prepared.onnx"))
    quantize(
        str(prepared),
        calibration_data_reader=_Reader(feeds),
        calibration_method=method,
        calibration_eps=["cpu"],
        op_types_to_quantize=["MatMul"],
        nodes_to_quantize=[f"{re.escape(name)}$" for name in chosen],
        output_path=str(output),
        log_level="ERROR",
        high_precision_dtype="fp32",  # By default it also turns the rest of the model into fp16.
        dq_only=True,  # The weights are then stored as INT8, so that their bits can be counted.
        enable_gemv_detection_for_trt=False,  # which would leave some layers in float
    )


def _int4(algorithm: str, source: Path, output: Path, feeds: Feeds) -> None:
    model, _, others = _fair(source)
    configurations = {
        "HQQ": nbits.HQQWeightOnlyQuantConfig(block_size=_BLOCK),
        "k-quant": nbits.KQuantWeightOnlyQuantConfig(),
    }
    quantizer = nbits.MatMulNBitsQuantizer(
        model,
        block_size=_BLOCK,
        is_symmetric=algorithm == "symmetric",
        nodes_to_exclude=others,
        algo_config=configurations.get(algorithm),
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(output))

"""Linear layers beside cuBLAS fp16 and PyTorch's FP8 rowwise product, and Humming and Marlin where installed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from onnx import TensorProto

from mixq_onnx.graph.load import ModelSource, load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.models.benchmarks.humming_peer import HummingPeer
from mixq_onnx.models.benchmarks.layers import LayerCopies
from mixq_onnx.models.benchmarks.marlin_peer import MarlinFormat, MarlinPeer
from mixq_onnx.models.benchmarks.report import TOKENS, Row, band_of
from mixq_onnx.models.benchmarks.tensors import compile_ahead
from mixq_onnx.models.benchmarks.timing import copies_for, microseconds
from mixq_onnx.ops import SCHEMES, Linear
from mixq_onnx.ops.dynamic import SPARE_SLOTS
from mixq_onnx.plugins.launch.checks import checked_nodes
from mixq_onnx.plugins.launch.compiler import OLDEST_WITH_FP8
from mixq_onnx.plugins.launch.driver import current_gpu
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.quantization.planning.schemes import gains_by_rotation
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.progress import Progress, tracked

_LARGE = (4096, 4096), (12288, 4096), (4096, 11008), (28672, 8192)
_SMALL = (384, 384), (1536, 384), (384, 1536), (2304, 768), (768, 768), (1536, 1536)
_OUTLIERS, _SMALL_OUTLIERS = 128, 32

Layers = Mapping[tuple[int, int], Sequence[tuple[str, LayerSpec]]]
"""By N and K: the first half of a band's name, and a layer."""


def suite_layers(only: Sequence[str] = ()) -> Layers:
    def spec(op_type: str, shape: tuple[int, int], outliers: int) -> LayerSpec:
        return LayerSpec(op_type, TensorProto.FLOAT16, *shape, outliers)

    defaults = {name: Linear(name, rotated=gains_by_rotation(Linear(name))) for name in SCHEMES}
    named = [(name, spec(op.name, s, _OUTLIERS * (name != "fp8"))) for s in _LARGE for name, op in defaults.items()]
    named += [
        ("dynamic", replace(spec(Linear("w8a8", dynamic=True).name, s, _OUTLIERS), spare_slots=SPARE_SLOTS))
        for s in _LARGE
    ]
    named += [("small", spec(defaults["w8a8"].name, s, _SMALL_OUTLIERS)) for s in _SMALL]
    known = list(dict.fromkeys(name for name, _ in named))
    if unknown := set(only) - set(known):
        raise MixQError(f"--only takes {', '.join(known)}, not '{min(unknown)}'")
    runnable = [name for name in known if name != "fp8" or current_gpu().capability >= OLDEST_WITH_FP8]
    return _by_shape([(name, layer) for name, layer in named if name in (only or runnable)])


def model_layers(model: ModelSource) -> Layers:
    """Each kind once. The peer has no norm or activation to run, so those that a node has taken in are left out."""
    loaded, named = prepare(load_model(model)), []
    for _, node in checked_nodes(loaded):
        if isinstance(node, LinearNode):
            named.append((node.op.scheme, replace(node.spec, op_type=node.op.plain.name, epsilon=0.0)))
    if not named:
        raise MixQError(f"{loaded.name} has no quantized linear layers to time")
    return _by_shape(list(dict.fromkeys(named)))


def _by_shape(named: Sequence[tuple[str, LayerSpec]]) -> Layers:
    layers: dict[tuple[int, int], list[tuple[str, LayerSpec]]] = {}
    for name, spec in named:
        layers.setdefault((spec.n, spec.k), []).append((name, spec))
    return layers


def rows(layers: Layers, progress: Progress, portable: bool = False) -> Iterator[Row]:
    """With `portable`, time the kernels of GPUs other than Hopper. Humming is then left out, as it uses Hopper's."""
    specs = [spec for named in layers.values() for _, spec in named]
    compile_ahead(((LinearNode(spec), m) for spec in {*specs, *map(_not_rotated, specs)} for m in TOKENS), portable)
    for (n, k), named in tracked(layers.items(), "Timing", len(layers), progress):
        peers = _Peers(n, k)
        ours = {spec: LayerCopies(spec, portable) for _, s in named for spec in (s, _not_rotated(s))}
        humming = {name: HummingPeer(name, n, k) for name, _ in named if HummingPeer.serves(name) and not portable}
        formats = {name: form for name, _ in named if (form := MarlinFormat.for_layer(name, n, k))}
        marlins = {form: MarlinPeer(form, n, k) for form in set(formats.values())}
        for m in TOKENS:
            peer_us, others = peers.microseconds(m)
            times = {spec: layer.microseconds(*layer.problem(m)) for spec, layer in ours.items()}
            marlin_us = {form: marlin.microseconds(m) for form, marlin in marlins.items()}
            for name, spec in named:
                more = {"not_rotated": times[_not_rotated(spec)]} if spec.op.rotated else {}
                more |= {"humming": humming[name].microseconds(m)} if name in humming else {}
                more |= {"marlin": marlin_us[formats[name]]} if name in formats else {}
                yield Row(band_of(name, m), m, n, k, times[spec], peer_us, others | more, {"outliers": spec.outliers})


def _not_rotated(spec: LayerSpec) -> LayerSpec:
    return replace(spec, op_type=replace(spec.op, rotated=False).name)


class _Peers:
    def __init__(self, n: int, k: int) -> None:
        self._weights = [torch.randn(n, k, device="cuda", dtype=torch.half) * 0.02 for _ in range(copies_for(n * k))]
        has_fp8 = current_gpu().capability >= OLDEST_WITH_FP8 and n % 16 == k % 16 == 0
        self._fp8_weights = [(weight * 50).to(torch.float8_e4m3fn) for weight in self._weights if has_fp8]

    def microseconds(self, m: int) -> tuple[float, dict[str, float]]:
        """Of fp16, and of the FP8 product alone, with no quantizing."""
        (n, k), copies = self._weights[0].shape, len(self._weights)
        x, y = torch.randn(m, k, device="cuda", dtype=torch.half), torch.empty(m, n, device="cuda", dtype=torch.half)
        fp16_us = microseconds(lambda copy: torch.mm(x, self._weights[copy].T, out=y), copies)
        if not self._fp8_weights:
            return fp16_us, {}
        codes, scales = x.to(torch.float8_e4m3fn), (torch.rand(m, 1, device="cuda"), torch.rand(1, n, device="cuda"))

        def fp8(copy: int) -> None:
            torch._scaled_mm(codes, self._fp8_weights[copy].T, *scales, out_dtype=torch.bfloat16, use_fast_accum=True)

        return fp16_us, {"torch_fp8": microseconds(fp8, copies)}

"""A Llama-2-7B layer without its attention core: the nodes that quantizing gives, beside fp16 under torch.compile."""

from collections.abc import Iterator

import numpy as np
import torch
from onnx import ModelProto, numpy_helper

from mixq_onnx.folders import quantize
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.quantized import quantized_nodes
from mixq_onnx.models.benchmarks.report import TOKENS, Row, band_of
from mixq_onnx.models.benchmarks.tensors import Launcher, Tensors, check, compile_ahead, on_gpu
from mixq_onnx.models.benchmarks.timing import copies_for, microseconds
from mixq_onnx.models.llama import llama_block
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.progress import Progress, tracked

_HIDDEN, _INTERMEDIATE, _OUTLIERS = 4096, 11008, 128
_INPUTS = "x", "context"
_COPIES = copies_for(4 * _HIDDEN**2 + 3 * _HIDDEN * _INTERMEDIATE)
_TOLERANCE = 0.05  # this includes the error of quantizing


def _norm(x: torch.Tensor, gamma: torch.Tensor) -> torch.Tensor:
    wide = x.float()
    return gamma * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).half()


def _float_block(x: torch.Tensor, context: torch.Tensor, w: Tensors) -> dict[str, torch.Tensor]:
    stream = x + context @ w["o"].T
    gate, up = (_norm(stream, w["second_norm"]) @ w["gate up"].T).chunk(2, -1)
    y = stream + (torch.nn.functional.silu(gate) * up) @ w["down"].T
    return {"qkv": _norm(x, w["first_norm"]) @ w["q k v"].T, "y": y}


def _float_weights(source: ModelProto) -> Tensors:
    """The peer gets merged projections too."""
    stored = {tensor.name: on_gpu(numpy_helper.to_array(tensor)) for tensor in source.graph.initializer}
    first, second = (tensor for tensor in stored.values() if tensor.shape == (_HIDDEN,))
    merged = {
        names: torch.cat([stored[f"{name}_proj.weight"].T for name in names.split()]).contiguous()
        for names in ("q k v", "o", "gate up", "down")
    }
    return {"first_norm": first, "second_norm": second, **merged}


class _QuantizedBlock:
    def __init__(self, source: ModelProto, progress: Progress) -> None:
        random = np.random.default_rng(0)
        feed = {name: random.standard_normal((1, 16, _HIDDEN)).astype(np.float16) for name in _INPUTS}
        model = prepare(load_model(quantize(source, calib=[feed], outliers=_OUTLIERS, progress=progress).model))
        found = quantized_nodes(model)
        if len(found) != len(model.proto.graph.node):
            raise MixQError("the quantized block has nodes that aren't MixQ layers, and they would go untimed")
        packed = [node.read() for node in found]
        self._protos = [node.node for node in found]
        self.nodes = [LinearNode.packed(node.op, stored) for node, stored in zip(found, packed, strict=True)]
        self._copies = [[{n: on_gpu(a) for n, a in stored.arrays.items()} for stored in packed] for _ in range(_COPIES)]

    def microseconds(self, inputs: Tensors, expected: Tensors) -> float:
        values, launchers = dict(inputs), []
        for proto, node, stored in zip(self._protos, self.nodes, self._copies[0], strict=True):
            names = dict(zip(node.op.inputs, proto.input, strict=True))
            launchers.append(Launcher(node, stored | {role: values[names[role]] for role in node.varying}))
            values |= zip(proto.output, launchers[-1].outputs.values(), strict=True)

        def run(copy: int) -> None:
            for launcher, stored in zip(launchers, self._copies[copy], strict=True):
                launcher.launch(stored)

        time = microseconds(run, _COPIES)
        for name, wanted in expected.items():
            check(values[name], wanted, _TOLERANCE, f"the block's {name} at M={wanted.shape[1]}")
        return time


def rows(progress: Progress) -> Iterator[Row]:
    source = llama_block(_HIDDEN, _INTERMEDIATE)
    block, weights = _QuantizedBlock(source, progress), [_float_weights(source) for _ in range(_COPIES)]
    compile_ahead((node, m) for node in block.nodes for m in TOKENS)
    peer = torch.compile(_float_block, dynamic=False, fullgraph=True)

    def row(m: int) -> Row:
        inputs = {name: torch.randn(1, m, _HIDDEN, device="cuda", dtype=torch.half) for name in _INPUTS}
        us = block.microseconds(inputs, peer(**inputs, w=weights[0]))
        peer_us = microseconds(lambda copy: peer(**inputs, w=weights[copy]), _COPIES)
        return Row(band_of("w8a8", m), m, _INTERMEDIATE, _HIDDEN, us, peer_us)

    return map(row, tracked(TOKENS, "Timing", len(TOKENS), progress))

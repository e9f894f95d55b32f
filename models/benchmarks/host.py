"""The host time of a plugin's `enqueue`, beside that of one call of torch.mm."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial

import numpy as np
import torch
from onnx import TensorProto

from mixq_onnx.models.benchmarks.plugin_host import arguments, configured, reloaded
from mixq_onnx.models.benchmarks.report import Row
from mixq_onnx.ops import FUSED, SCHEMES
from mixq_onnx.ops.attention import Attention
from mixq_onnx.ops.fused import Fusion
from mixq_onnx.ops.prologues import RMS_NORM
from mixq_onnx.plugins.launch.attention_node import AttentionNode
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec
from mixq_onnx.plugins.launch.cases import random_case
from mixq_onnx.plugins.launch.driver import Stream
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.node import Node
from mixq_onnx.plugins.launch.resident import Resident
from mixq_onnx.plugins.launch.targets import Targets
from mixq_onnx.plugins.tensorrt import library
from mixq_onnx.progress import Progress, counted

_WIDTH, _HEADS, _TOKENS = 1024, 16, (1, 256)
_CALLS, _ROUNDS = 100, 15  # few enough for the driver's queue, so that no call waits for the GPU


def _cases(m: int) -> Iterator[tuple[str, Node, dict[str, np.ndarray]]]:
    for name, op in {"linear": SCHEMES["w8a8"], "fused": FUSED["w8a8", Fusion(RMS_NORM, True, "sum")]}.items():
        case = random_case(op, _WIDTH, _WIDTH, 128)
        yield name, LinearNode.packed(op, case.packed), {**case.packed.arrays, **case.feed(1, m)}
    spec = AttentionSpec(Attention("packed").name, TensorProto.FLOAT16, _HEADS, _HEADS, _WIDTH // _HEADS, 0.125, 0)
    yield "attention", AttentionNode(spec), {"qkv": np.ones((1, m, spec.packed_width), np.float16)}


def _microseconds(call: Callable[[], object], calls: int, rounds: int) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append(1e6 * (time.perf_counter() - start) / calls)
        torch.cuda.synchronize()
    return statistics.median(times)


def rows(progress: Progress) -> Iterator[Row]:
    library.load_plugins()
    from mixq_onnx.plugins.tensorrt.plugin import building

    stream, weight = Stream(), torch.ones(_WIDTH, _WIDTH, device="cuda", dtype=torch.half)
    for m in counted(_TOKENS, "Timing", len(_TOKENS), progress):
        peer_us = _microseconds(partial(torch.mm, weight[:m], weight), _CALLS, _ROUNDS)
        for name, node, inputs in _cases(m):
            shapes, placed = [inputs[name].shape for name in node.op.inputs], Resident(node, {}).place(inputs)
            with building(Targets(tune=False)):
                plugin = reloaded(configured(node.op.name, asdict(node.spec), shapes)[0])
            enqueue = partial(plugin.enqueue, *arguments(placed, shapes, stream.handle))
            first = {"first_call": _microseconds(enqueue, 1, 1)}
            yield Row(f"enqueue/{name}", m, _WIDTH, _WIDTH, _microseconds(enqueue, _CALLS, _ROUNDS), peer_us, first)

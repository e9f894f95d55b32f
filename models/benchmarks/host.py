"""The host time of the native core and of the Python plugin's `enqueue`, beside that of one call of torch.mm."""

import logging
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import TensorProto

from mixq_onnx.models.benchmarks.plugin_host import arguments, configured, reloaded
from mixq_onnx.models.benchmarks.report import Row
from mixq_onnx.ops import Linear
from mixq_onnx.ops.attention import Attention
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.prologues import RMS_NORM
from mixq_onnx.plugins.launch.attention_node import AttentionNode
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec
from mixq_onnx.plugins.launch.cases import random_case
from mixq_onnx.plugins.launch.core import check
from mixq_onnx.plugins.launch.driver import Buffer, Stream, current_gpu
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.node import Node
from mixq_onnx.plugins.launch.program import Program, default_tactic
from mixq_onnx.plugins.launch.resident import Placed, Resident
from mixq_onnx.plugins.launch.targets import Targets
from mixq_onnx.plugins.tensorrt import library
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.progress import Progress, tracked

_WIDTH, _HEADS, _TOKENS = 1024, 16, (1, 256)
_CALLS, _ROUNDS = 100, 15  # few enough for the driver's queue, so that no call waits for the GPU
_ALIGNMENT = 256


def _cases(m: int) -> Iterator[tuple[str, Node, dict[str, np.ndarray]]]:
    for name, op in {"linear": Linear("w8a8"), "fused": Linear("w8a8", Fusion(RMS_NORM, True, "sum"))}.items():
        case = random_case(op, _WIDTH, _WIDTH, 128)
        yield name, LinearNode.packed(op, case.packed), {**case.packed.arrays, **case.feed(1, m)}
    spec = AttentionSpec(Attention("packed").name, TensorProto.FLOAT16, _HEADS, _HEADS, _WIDTH // _HEADS, 0.125, 0)
    yield "attention", AttentionNode(spec), {"qkv": np.ones((1, m, spec.packed_width), np.float16)}


def _microseconds(rounds: Sequence[Sequence[Callable[[], Any]]]) -> float:
    times = []
    for calls in rounds:
        start = time.perf_counter()
        for call in calls:
            call()
        times.append(1e6 * (time.perf_counter() - start) / len(calls))
        torch.cuda.synchronize()
    return statistics.median(times)


def _repeated(call: Callable[[], Any]) -> float:
    return _microseconds([[call] * _CALLS] * _ROUNDS)


def _core_times(node: Node, placed: Placed, stream: Stream) -> tuple[float, float]:
    """Time a call that is repeated, and calls whose addresses, and lengths where there is room, all differ."""
    program, tokens = Program.for_rows(node, placed.rows), placed.shapes[node.varying[0]][1]
    addresses = [buffer.address for buffer in placed.buffers.values()]
    # Every call has an output and a workspace at its own offset in these.
    spare = _ALIGNMENT * _CALLS * _ROUNDS
    output, workspace = (Buffer(buffer.size + spare) for buffer in (placed.buffers["y"], placed.workspace))

    def call(number: int) -> Callable[[], Any]:
        length, offset = tokens - number % max(tokens // 2, 1), number * _ALIGNMENT
        shapes = {name: (1, length, placed.shapes[name][2]) for name in node.varying}
        addresses[len(node.op.inputs)] = output.address + offset
        return program.call(shapes, addresses, workspace.address + offset, stream.handle)

    check(call(0)())
    check(call(_CALLS - 1)())
    rounds = [[call(start + number) for number in range(_CALLS)] for start in range(0, _CALLS * _ROUNDS, _CALLS)]
    return _repeated(call(0)), _microseconds(rounds)


def _enqueue_times(node: Node, placed: Placed, stream: Stream) -> tuple[float, float]:
    """Time a call that is repeated, and the first one."""
    from mixq_onnx.plugins.tensorrt.plugin import building

    shapes = [placed.shapes[name] for name in node.op.inputs]
    with building(Targets(tune=False)):
        plugin = reloaded(configured(node.op.name, asdict(node.spec), shapes)[0])
    enqueue = partial(plugin.enqueue, *arguments(placed, shapes, stream.handle))
    first = _microseconds([[enqueue]])
    return _repeated(enqueue), first


def rows(progress: Progress) -> Iterator[Row]:
    callers = {"core": _core_times}
    try:
        library.load_plugins()
        callers["enqueue"] = _enqueue_times
    except MixQError as error:
        logging.getLogger("mixq_onnx").warning("The TensorRT plugin is not timed: %s", error)
    stream, weight = Stream(), torch.ones(_WIDTH, _WIDTH, device="cuda", dtype=torch.half)
    for m in tracked(_TOKENS, "Timing", len(_TOKENS), progress):
        peer_us = _repeated(partial(torch.mm, weight[:m], weight))
        for name, node, inputs in _cases(m):
            placed = Resident(node, {}).place(inputs)
            details = {"launches": len(node.launches(default_tactic(node, placed.rows, current_gpu())))}
            for caller, times in callers.items():
                us, first_us = times(node, placed, stream)
                yield Row(f"{caller}/{name}", m, _WIDTH, _WIDTH, us, peer_us, {"first_call": first_us}, details)

"""A user's source model and its quantized form, each timed whole on ONNX Runtime's CUDA provider."""

import gc
import json
import logging
import multiprocessing
import os
import statistics
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import onnxruntime as ort
from onnx import TensorProto

from mixq_onnx.data import Feed
from mixq_onnx.execution.cpu import runtime_errors
from mixq_onnx.execution.cuda import measured_session
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.quantized import mixq_nodes
from mixq_onnx.graph.temporary import as_file
from mixq_onnx.models.benchmarks.sessions import TimedModel, bound
from mixq_onnx.passes.fp16.convert import to_16_bits
from mixq_onnx.passes.linear.find import find_layers
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.order import cleaned
from mixq_onnx.plugins.launch.driver import used_bytes

_PROFILED_RUNS = 5


@dataclass(frozen=True)
class Measurement:
    """Times are means over the feeds."""

    us: float
    graph_us: float | None
    why_no_graph: str | None
    gpu_bytes: int
    """What freeing the session gives back: its weights, activations and workspace."""


def convert_to_fp16(source: Model) -> Model | None:
    """Return a float model with fp32 layers in fp16, as anyone would run it on a GPU. Return None for any other."""
    model = cleaned(prepare(source))
    types = {layer.dtype.name for layer in find_layers(model) if isinstance(layer, Layer)}
    return to_16_bits(model, TensorProto.FLOAT16, {}) if "float32" in types and not any(mixq_nodes(model)) else None


def measure(model: Model, feeds: Sequence[Feed]) -> Measurement:
    timed = TimedModel(model)
    times = [(timing.us, timing.graph_us or 0) for timing in map(timed.time, feeds)]
    us, graph_us = map(statistics.fmean, zip(*times, strict=True))
    held, why_no_graph = used_bytes(), timed.why_no_graph
    del timed
    gc.collect()
    return Measurement(us, graph_us or None, why_no_graph, held - used_bytes())


def time_by_op_type(model: Model, feeds: Sequence[Feed]) -> dict[str, float]:
    """Return the microseconds of a call that each op type takes, the largest first.

    ONNX Runtime's profiler times the host. So this runs in a process of its own, where every launch waits for its end.
    """
    with as_file(model) as path, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_profiled, path, list(feeds)).result()


def _profiled(path: Path, feeds: Sequence[Feed]) -> dict[str, float]:
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    logging.disable(logging.WARNING)  # Timing the model has given them already.
    with TemporaryDirectory(prefix="mixq-") as folder, runtime_errors(f"{path} can't be profiled"):
        options = ort.SessionOptions()
        options.log_severity_level, options.enable_profiling = 4, True
        options.profile_file_prefix = os.path.join(folder, "profile")
        session = measured_session(load_model(path), options, node_by_node=True)
        for feed in feeds:
            binding = bound(session, feed, {})
            for _ in range(1 + _PROFILED_RUNS):
                session.run_with_iobinding(binding)
        return summed_by_op_type(json.loads(Path(session.end_profiling()).read_bytes()), 1 + _PROFILED_RUNS)


def summed_by_op_type(events: Sequence[dict], runs_per_feed: int) -> dict[str, float]:
    """Average a profile's events over its runs, but for the first run of each feed, which warms up."""
    totals: Counter[str] = Counter()
    run = counted_runs = 0
    for event in events:  # A run's own event follows those of its nodes.
        warm = run % runs_per_feed > 0
        if event["name"] == "model_run":
            run, counted_runs = run + 1, counted_runs + warm
        elif warm and event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in ("If", "Loop", "Scan"):
            totals[event["args"]["op_name"]] += event["dur"]
    return {op_type: total / counted_runs for op_type, total in totals.most_common()}

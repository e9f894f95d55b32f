"""A checkpoint in fp16 under `torch.compile`, timed as the ONNX models are. Importing this module loads PyTorch."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from transformers.utils import import_utils

from mixq_onnx.data import Feed
from mixq_onnx.models.benchmarks.pair import Measurement
from mixq_onnx.models.benchmarks.sessions import latency_us
from mixq_onnx.sources.examples import Tensors
from mixq_onnx.sources.exporting import explain, quiet
from mixq_onnx.sources.loading import loaded
from mixq_onnx.sources.locate import Source
from mixq_onnx.sources.pytorch import describe_graphs
from mixq_onnx.sources.tasks import infer_task, task_named
from mixq_onnx.sources.tracing import Function
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.progress import Progress, tracked

_MASK = "attention_mask"
_MOST_COMPILATIONS = 10_000  # PyTorch stops at 8 by default, and would then run the later shapes uncompiled.


def measure_checkpoint(source: Source, feeds: Sequence[Feed], progress: Progress) -> Measurement:
    """Time what a checkpoint's one graph computes, on feeds for that graph."""
    try:
        with quiet():
            function = load_function(source)
            torch.cuda.reset_peak_memory_stats()
            with compiled(function, "cuda"):
                steps = tracked(feeds, "Timing torch.compile", len(feeds), progress)
                times, graph_times = zip(*(_time(function, feed) for feed in steps), strict=True)
    except (ModuleNotFoundError, MemoryError):
        raise
    except Exception as error:  # This runs the model's own code and a compiler, which may raise anything.
        raise MixQError(explain(error)) from error
    graph_us = None if None in graph_times else statistics.fmean(graph_times)
    why_no_graph = None if graph_us else "PyTorch can't capture the model's code"
    return Measurement(statistics.fmean(times), graph_us, why_no_graph, torch.cuda.max_memory_reserved())


def load_function(source: Source) -> Function:
    """Load the PyTorch function that a source's one graph was exported from."""
    if (checkpoint := source.checkpoint) is None:
        raise MixQError(f"{source.name} is no PyTorch checkpoint")
    if checkpoint.is_diffusion:
        from mixq_onnx.sources.diffusion import describe_step

        return describe_step(checkpoint)
    task = task_named(source.task) if source.task else infer_task(checkpoint)[0]
    with loaded(checkpoint, task) as model, torch.no_grad():
        (function,) = describe_graphs(model, task, checkpoint.settings).values()
    return function


@contextmanager
def compiled(function: Function, device: str, backend: str | Callable[..., Any] = "inductor") -> Iterator[None]:
    """Put a function's model on a device in fp16, with its blocks compiled for each shape that they will meet.

    Equal blocks share their code, so this is much quicker than compiling the whole model.
    """
    for block in _find_blocks(function.model.half().to(device)):
        block.compile(dynamic=False, backend=backend)
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), _MOST_COMPILATIONS)
    with torch._dynamo.config.patch(limits), torch.no_grad(), torch.device(device):
        yield


def _find_blocks(module: Any) -> Iterator[Any]:
    """Yield the members of the outermost lists of modules, which is where a model keeps its blocks."""
    for child in module.children():
        if isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList):
            yield child
        else:
            yield from _find_blocks(child)


def calls_for(function: Function, feed: Feed) -> list[Callable[[], Sequence[Any]]]:
    """Return the ways to run a feed, the fastest first. A mask that hides nothing keeps PyTorch from FlashAttention."""
    tensors = {name: torch.tensor(feed[name]) for name in function.inputs.axes}
    tensors = {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}

    def call(given: Tensors) -> Sequence[Any]:
        return function.call(function.model, dict(given))

    def call_without_mask() -> Sequence[Any]:
        # During a capture, transformers would make up a mask, since it then can't look at one to see if it is needed.
        with patch.object(import_utils, "is_cuda_stream_capturing", lambda: False):
            return call({name: tensor for name, tensor in tensors.items() if name != _MASK})

    as_given = partial(call, tensors)
    return [call_without_mask, as_given] if _MASK in tensors and feed[_MASK].all() else [as_given]


def _time(function: Function, feed: Feed) -> tuple[float, float | None]:
    """Return the microseconds of a call, and of its replay if it can be a CUDA graph."""
    calls = calls_for(function, feed)
    us = latency_us(calls[0], torch.cuda.synchronize)
    for call in calls:  # Some models can be captured only with a mask.
        if graph := _capture(call):
            return us, latency_us(graph.replay, torch.cuda.synchronize)
    return us, None


def _capture(call: Callable[[], object]) -> Any:
    """Return a call as a CUDA graph, or None if it does what a graph can't, such as waiting for the GPU."""
    graph = torch.cuda.CUDAGraph()
    # Nothing can be compiled during a capture, so a first call takes the path that transformers takes in one.
    with patch.object(import_utils, "is_cuda_stream_capturing", lambda: True):
        call()
    try:
        # A failed capture leaves its own stream current, so the outer context puts ours back.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
            call()
    except RuntimeError:
        return None
    return graph

"""A checkpoint in fp16 under `torch.compile`, timed as the ONNX models are. Importing this module loads PyTorch."""

import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from transformers import PreTrainedModel, masking_utils
from transformers.utils import import_utils

from mixq_onnx.data import Feed
from mixq_onnx.models.benchmarks.pair import Measurement
from mixq_onnx.models.benchmarks.sessions import Calls
from mixq_onnx.sources.examples import Tensors
from mixq_onnx.sources.exporting import explain, quiet
from mixq_onnx.sources.loading import loaded
from mixq_onnx.sources.locate import Source
from mixq_onnx.sources.pytorch import describe_graphs
from mixq_onnx.sources.tasks import infer_task, task_named
from mixq_onnx.sources.tracing import Function
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.progress import Progress, tracked

NO_CAPTURE = "PyTorch can't capture the model's code"
_MASK = "attention_mask"
_RUNS_BEFORE_CAPTURE = 2  # Nothing can be compiled or tuned during a capture.
_MOST_COMPILATIONS = 10_000  # PyTorch stops at 8 by default, and would then run the later shapes uncompiled.


def measure_checkpoint(source: Source, feeds: Sequence[Feed], progress: Progress) -> Measurement:
    """Time what a checkpoint's one graph computes, on feeds for that graph."""
    try:
        with quiet():
            function = load_function(source)
            torch.cuda.reset_peak_memory_stats()
            with compiled(function, "cuda"):
                steps = tracked(feeds, "Timing torch.compile", len(feeds), progress)
                timings = [warm_up(function, feed).time() for feed in steps]
    except (ModuleNotFoundError, MemoryError):
        raise
    except Exception as error:  # This runs the model's own code and a compiler, which may raise anything.
        raise MixQError(explain(error)) from error
    graph_times = [timing.graph_us for timing in timings if timing.graph_us]
    graph_us = statistics.fmean(graph_times) if len(graph_times) == len(timings) else None
    us = statistics.fmean(timing.us for timing in timings)
    return Measurement(us, graph_us, None if graph_us else NO_CAPTURE, torch.cuda.max_memory_reserved())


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
    model, options = _in_fp16(function.model.to(device)), {"dynamic": False, "backend": backend}
    for block in _find_blocks(model):
        block.compile(**options)
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), _MOST_COMPILATIONS)
    with torch._dynamo.config.patch(limits), torch.no_grad(), torch.device(device), ExitStack() as patches:
        # Under a default device the compiler can't trace this method, and would cut Flux's blocks into pieces.
        patches.enter_context(patch.object(torch.Tensor, "unflatten", _unflatten))
        # TorchScript makes its constants on the CPU, and a CUDA graph can't copy them from there.
        module = sys.modules[type(model).__module__]
        for name, value in list(vars(module).items()):
            if isinstance(value, torch.jit.ScriptFunction):
                patches.enter_context(patch.object(module, name, torch.compile(value._torchdynamo_inline, **options)))
        yield


def _unflatten(x: Any, dim: int, sizes: Sequence[int]) -> Any:
    return torch.unflatten(x, dim, sizes)


def _in_fp16(model: Any) -> Any:
    """Convert a model as loading it in fp16 would have, which leaves RoPE's frequencies in fp32."""
    buffers = [(part, name, x) for part in model.modules() for name, x in part.named_buffers(recurse=False)]
    model.half()
    for part, name, buffer in buffers:
        if name.endswith("inv_freq"):
            setattr(part, name, buffer)
    return model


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
        with _without_waiting(_MASK in given):
            return function.call(function.model, dict(given))

    without_mask = {name: tensor for name, tensor in tensors.items() if name != _MASK}
    ways = [without_mask, tensors] if _MASK in tensors and feed[_MASK].all() else [tensors]
    return [partial(call, given) for given in ways]


@contextmanager
def _without_waiting(has_mask: bool) -> Iterator[None]:
    """Keep transformers from reading its inputs on the CPU, which no CUDA graph can, and from making up a mask."""
    with (
        patch.object(import_utils, "is_cuda_stream_capturing", lambda: has_mask),
        patch.object(masking_utils, "find_packed_sequence_indices", lambda *_: None),
        patch.object(PreTrainedModel, "warn_if_padding_and_no_attention_mask", lambda *_: None),
    ):
        yield


def warm_up(function: Function, feed: Feed) -> Calls:
    """Compile a function for a feed, and capture it as a CUDA graph if it can be one."""
    calls = calls_for(function, feed)
    captured = next(filter(None, map(_capture, calls)), None)  # Some models can be captured only with a mask.
    replay, outputs = captured or (None, calls[0]())
    return Calls(calls[0], replay, torch.cuda.synchronize, lambda: outputs[0].cpu().numpy())


def _capture(call: Callable[[], Sequence[Any]]) -> tuple[Callable[[], object], Sequence[Any]] | None:
    """Return a call's replay and its outputs, or None if it does what a graph can't, such as waiting for the GPU."""
    graph = torch.cuda.CUDAGraph()
    for _ in range(_RUNS_BEFORE_CAPTURE):
        call()
    try:
        # A failed capture leaves its own stream current, so the outer context puts ours back.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
            outputs = call()
    except RuntimeError:
        return None

    def replay(_holding_its_inputs: object = call) -> None:
        graph.replay()

    return replay, outputs

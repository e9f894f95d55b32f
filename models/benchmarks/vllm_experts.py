"""vLLM's fused experts with FP8 weights and activations, as a peer in the experts suite."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
import torch
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

from mixq_onnx.models.benchmarks.sessions import Calls

_BLOCK, _LARGEST = 128, 448

Mix = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""It goes from the tokens and the router's logits to the result."""


def forms(up: np.ndarray, down: np.ndarray, experts: int, top_k: int, *, clamped: bool) -> Iterator[Mix]:
    """Yield the mixture with a scale for each expert, and if it can, with one for each block of weights.

    vLLM is tuned for one form or the other, depending on the shape. `up` has all gates first, and each expert's `down`
    is rolled by its number.
    """
    if clamped:  # That activation takes gates and what they multiply in alternate rows.
        up = np.stack(np.split(up, 2), 1).reshape(up.shape)
    scales = [float(np.abs(weight).max()) / _LARGEST for weight in (up, down)]
    first, second = (
        torch.from_numpy(weight / scale).cuda().to(torch.float8_e4m3fn).view(torch.uint8)
        for weight, scale in zip((up, down), scales, strict=True)
    )
    stacks = [first.repeat(experts, 1, 1), torch.stack([second.roll(number, 0) for number in range(experts)])]
    activation = fused_moe.MoEActivation.SWIGLUOAI if clamped else fused_moe.MoEActivation.SILU

    def mix(config: object, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        shares, ids, _ = fused_moe.fused_topk(x, logits, top_k, renormalize=True)
        weights = (stack.view(torch.float8_e4m3fn) for stack in stacks)
        return fused_moe.fused_experts(x, *weights, shares, ids, activation, quant_config=config)

    for block in (None, [_BLOCK, _BLOCK])[: 1 + all(size % _BLOCK == 0 for size in down.shape)]:
        shapes = [(experts, *(size // _BLOCK for size in stack.shape[1:] if block)) for stack in stacks]
        tensors = (torch.full(shape, scale, device="cuda") for shape, scale in zip(shapes, scales, strict=True))
        yield partial(mix, fp8_w8a8_moe_quant_config(*tensors, block_shape=block))


def warm_up(mix: Mix, feed: Mapping[str, np.ndarray]) -> Calls:
    """Return the calls that run the mixture once for each of a feed's logits."""
    x, *logits = (torch.from_numpy(array).cuda() for array in feed.values())

    def run() -> list[torch.Tensor]:
        return [mix(x, each) for each in logits]

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        first, *_ = run()
    return Calls(run, graph.replay, torch.cuda.synchronize, lambda: first.cpu().numpy())

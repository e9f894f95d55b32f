"""The one way in which everything here is timed."""

import statistics
import time
from collections.abc import Callable

import torch

_ROTATED_WEIGHTS = 200_000_000  # four times an H100's L2, even at a byte each
_MOST_COPIES = 256
_REPLAYS = 7
_REST_S = 0.05


def copies_for(weights: int) -> int:
    return min(max(2, _ROTATED_WEIGHTS // weights), _MOST_COPIES)


def microseconds(run: Callable[[int], object], copies: int) -> float:
    """The median time of `run(copy)`, from replays of a CUDA graph that goes through every copy of the weights."""
    calls, graph = max(copies, 8), torch.cuda.CUDAGraph()
    for copy in range(copies):
        run(copy)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        for call in range(calls):
            run(call % copies)
    time.sleep(_REST_S)  # so that no contender inherits the last one's power limit
    times = []
    for _ in range(_REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / calls)
    return statistics.median(times)

"""Showing how fast a quantized model is beside its source."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from mixq_onnx.cli import display
from mixq_onnx.cli.summary import size

if TYPE_CHECKING:
    from mixq_onnx.models.benchmarks.crew import Results
    from mixq_onnx.models.benchmarks.pair import Measurement
    from mixq_onnx.models.benchmarks.report import Row


def show_speed(peers: Mapping[str, "Measurement"], quantized: "Measurement", device: str) -> None:
    every = {**peers, "quantized": quantized}
    rows = ([name, _ms(each.us), _ms(each.graph_us), size(each.gpu_bytes)] for name, each in every.items())
    display.show_table(["model", "latency, ms", "as a CUDA graph", "GPU memory"], rows)
    for name, each in every.items():
        if each.why_no_graph:
            display.say(f"No CUDA graph for '{name}': {each.why_no_graph}.")
    for name, peer in peers.items():
        as_graph = ""
        if peer.graph_us and quantized.graph_us:
            as_graph = f", and {peer.graph_us / quantized.graph_us:.2f}x as a CUDA graph"
        display.say(f"Speed-up on {device} over {name}: {peer.us / quantized.us:.2f}x{as_graph}", "bold")


def show_profile(source: Mapping[str, float], quantized: Mapping[str, float]) -> None:
    def cells(times: Mapping[str, float], op_type: str) -> list[str]:
        return [_ms(times[op_type]), f"{times[op_type] / sum(times.values()):.0%}"] if op_type in times else ["", ""]

    op_types = sorted({*source, *quantized}, key=lambda name: (-max(source.get(name, 0), quantized.get(name, 0)), name))
    rows = ([op_type, *cells(source, op_type), *cells(quantized, op_type)] for op_type in op_types)
    display.show_table(["op type", "source, ms", "share", "quantized, ms", "share"], rows)
    display.say("Each node was timed alone, with its launches, so the sums are more than the latency.", "dim")


def show_models(results: "Results", device: str) -> None:
    def cells(row: "Row") -> list[object]:
        found = row.findings
        times = row.peer_us, row.us, *map(row.others.get, ("session_run", "session_run_new_shapes"))
        return [row.band, *map(_ms, times), found.get("launches", ""), found["least_cosine"], f"{row.speed:.2f}"]

    for row in results.rows:
        if kernels := row.findings.get("kernels"):
            costliest = ([kernel["name"], kernel["launches"], _ms(kernel["us"])] for kernel in kernels)
            display.show_table([row.band, "launches", "ms"], costliest)
    timed = "torch.compile", "MixQ", "session.run", "with new shapes"
    headings = ["model and case", *timed, "launches", "least cosine", "speed"]
    display.show_table(headings, map(cells, results.rows))
    display.say(f"Times are milliseconds on {device}. Speed is a multiple of torch.compile's, both as CUDA graphs.")
    for row in results.rows:
        for key, who in (("why_no_graph", "MixQ"), ("peer_why_no_graph", "torch.compile")):
            if reason := row.findings.get(key):
                display.warn(f"{row.band}: {who} was timed without a CUDA graph, as {reason}.")


def show_generation(rows: "Sequence[Row]", device: str) -> None:
    peers = {"fp16": "GenAI fp16", "int4": "GenAI INT4", "vllm_fp8": "vLLM FP8"}

    def cells(row: "Row") -> list[object]:
        peer = row.findings["peer"]
        return [row.band, *map(_ms, (*map(row.others.get, peers), row.us)), f"{row.speed:.2f}", peers.get(peer, peer)]

    display.show_table(["model, form and case", *peers.values(), "MixQ", "speed", "over"], map(cells, rows))
    display.say(f"Times are milliseconds on {device}: of a step, of a prompt, or for each token of mixed requests.")
    if not find_spec("vllm"):
        display.say("vLLM is not installed. It would be the peer for llama-8b.")


def _ms(us: float | None) -> str:
    return "" if us is None else f"{us / 1000:.3f}"

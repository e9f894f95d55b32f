"""Real architectures through `quantize` and `session`, beside fp16 under `torch.compile`, both as CUDA graphs.

Preparing a model takes minutes of the CPU and timing it a second of the GPU. So every contender has a process, all of
them prepare side by side, and when the last is ready they take turns.
"""

import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mixq_onnx.models.architectures import ARCHITECTURES, Architecture, Case
from mixq_onnx.models.benchmarks import decoder
from mixq_onnx.models.benchmarks.contenders import Compiled, Contender, Quantized, Times
from mixq_onnx.models.benchmarks.crew import Crew, Results
from mixq_onnx.models.benchmarks.report import Row, least_cosine
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.parallel import count_cores
from mixq_onnx.support.progress import Progress

DEFAULT, UNPADDED, PEER, FLEX = "default", "remove-padding", "torch.compile", "torch.compile with FlexAttention"
_LEAST_COSINE = 0.95
_HOST_BYTES, _GPU_BYTES = 10 << 30, 6 << 30  # what one model's contenders take together
_LONGEST_TURN_S = 30

Measured = Mapping[str, Mapping[Case, Times]]
"""One model's times, by contender."""


def choose(only: Sequence[str], layers: int | None) -> dict[str, Architecture]:
    """Return the named architectures, or all of them, with no more than so many layers."""
    if unknown := [name for name in only if name not in (*ARCHITECTURES, decoder.NAME)]:
        raise MixQError(f"the model suite has {', '.join(ARCHITECTURES)} and {decoder.NAME}, but no {unknown[0]}")
    chosen = {name: ARCHITECTURES[name] for name in only or ARCHITECTURES if name != decoder.NAME}
    return {name: each.with_layers(layers) if layers else each for name, each in chosen.items()}


def time_models(
    models: Mapping[str, Architecture], timeout: float | None, profile: bool, progress: Progress
) -> Results:
    """Time as many models at once as the machine has room for. Each such group has `timeout` seconds to prepare."""
    results, names, size = Results(), list(models), _count_room()
    for start in range(0, len(names), size):
        with TemporaryDirectory(prefix="mixq-") as folder:
            group = {name: contenders_for(models[name], Path(folder, name)) for name in names[start : start + size]}
            _time_group(group, timeout, profile, progress, results)
    return results


def _count_room() -> int:
    import torch

    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    gpu = torch.cuda.get_device_properties(0).total_memory
    return max(min(count_cores(), host // _HOST_BYTES, gpu // _GPU_BYTES), 1)


def contenders_for(model: Architecture, folder: Path) -> dict[str, Contender]:
    contenders = {PEER: Compiled(model, folder, model.cases), DEFAULT: Quantized(model, folder, model.cases)}
    if uneven := tuple(case for case in model.cases if case.uneven and not model.keeps_padding):
        contenders[UNPADDED] = Quantized(model, folder, uneven, {"right_padded": True, "remove_padding": True})
    if model.windowed_cases:
        contenders[FLEX] = Compiled(model, folder, model.windowed_cases, "flex_attention")
    return contenders


def _time_group(
    group: Mapping[str, Mapping[str, Contender]],
    timeout: float | None,
    profile: bool,
    progress: Progress,
    results: Results,
) -> None:
    deadline = None if timeout is None else time.monotonic() + timeout
    everyone = {(name, who): contender for name in group for who, contender in group[name].items()}

    with Crew(everyone, results, progress) as crew:
        ready, start = {}, partial(crew.start, deadline=deadline)
        for name, contenders in group.items():
            saved, imported = start((name, PEER), ["save"]), start((name, DEFAULT), ["import_exporter"])
            exported = start((name, DEFAULT), ["export"], imported, saved)
            for who, contender in contenders.items():
                steps, after = (["quantize"], exported) if isinstance(contender, Quantized) else ([], saved)
                ready[name, who] = start((name, who), [*steps, "warm_up"], after)
        times = crew.take_turns("Timing", "time", crew.wait_for("Preparing", ready), _LONGEST_TURN_S)
        ours = [key for key in times if profile and isinstance(everyone[key], Quantized)]
        soon = time.monotonic() + _LONGEST_TURN_S
        loaded = crew.wait_for(
            "Loading the profiler", {key: start(key, ["load_profiler"], deadline=soon) for key in ours}
        )
        profiles = crew.take_turns("Profiling", "profile", loaded, _LONGEST_TURN_S)
    for name, contenders in group.items():
        measured, profiled = (
            {who: x for (model, who), x in each.items() if model == name} for each in (times, profiles)
        )
        add_rows(results, name, contenders[PEER].architecture, measured, profiled)


def add_rows(
    results: Results, name: str, model: Architecture, measured: Measured, profiles: Mapping[str, Mapping[Case, Any]]
) -> None:
    """Add a row for each of our times, beside the fastest peer's. A wrong answer is a failure too."""
    for who in (DEFAULT, UNPADDED):
        for case, ours in measured.get(who, {}).items():
            band = f"{name}/{case}" + ("" if who == DEFAULT else f"/{who}")
            peers = {peer: measured[peer][case] for peer in (PEER, FLEX) if case in measured.get(peer, {})}
            if not peers:
                results.failures[band] = f"it took {ours.us:.0f} µs, but has no peer"
                continue
            peer_name, peer = min(peers.items(), key=lambda item: item[1].us)
            mask = model.feed(case).get("attention_mask")
            real = slice(None) if mask is None else mask == 1
            cosine = least_cosine(ours.timing.first_output[real], peer.timing.first_output[real])
            if cosine < _LEAST_COSINE:
                results.failures[band] = f"its answer is wrong: one token has a cosine of {cosine:.4f} with PyTorch's"
            others = {"no_graph": ours.timing.us, "peer_no_graph": peer.timing.us}
            if ours.session_run_us:
                others["session_run"] = ours.session_run_us
            if ours.new_shapes_us:
                others["session_run_new_shapes"] = ours.new_shapes_us
            findings = {
                **{"peer": peer_name, "least_cosine": round(cosine, 5)},
                **{"why_no_graph": ours.why_no_graph, "peer_why_no_graph": peer.why_no_graph},
                **profiles.get(who, {}).get(case, {}),
            }
            shape = case.batch * case.tokens, model.width, model.width
            details = {"batch": case.batch, "tokens": case.tokens}
            results.rows.append(Row(band, *shape, ours.us, peer.us, others, details, findings))

"""Language models generating end to end in ONNX Runtime GenAI on our kernels, beside GenAI's own forms and vLLM."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from mixq_onnx.models.architectures import LANGUAGE_MODELS, Architecture
from mixq_onnx.models.benchmarks.crew import Crew, Key, Results
from mixq_onnx.models.benchmarks.generators import (
    BATCH,
    MIXED,
    ONE,
    PROMPT,
    Case,
    FromCheckpoint,
    GenAi,
    Generator,
    Vllm,
)
from mixq_onnx.models.benchmarks.report import Row, least_cosine
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.progress import Progress

FP16, INT4, VLLM, CHECKPOINT = "fp16", "int4", "vllm_fp8", "checkpoint"
_PEERS = FP16, INT4, VLLM
_LEAST_COSINES = {"w8a8": 0.99, "w4a16": 0.8}
_LONGEST_TURN_S = 60


@dataclass(frozen=True)
class Contest:
    architecture: Architecture
    peers: Mapping[str, str]
    """By each of our forms, the one that it is held against."""
    cases: tuple[Case, ...]
    gpu_bytes: int
    """What its contenders take together."""


_SMALL = {"w8a8": FP16, "w4a16": INT4}
CONTESTS = {
    "llama-8b": Contest(LANGUAGE_MODELS["llama-8b"], {"w8a8": VLLM, "w4a16": VLLM}, (ONE, BATCH, PROMPT), 70 << 30),
    "llama-8b-paged": Contest(LANGUAGE_MODELS["llama-8b"], {"w8a8": VLLM}, (MIXED,), 60 << 30),
    "llama-1b": Contest(LANGUAGE_MODELS["llama-1b"], _SMALL | {CHECKPOINT: "w8a8"}, (ONE, PROMPT), 14 << 30),
    "qwen3-0.6b": Contest(LANGUAGE_MODELS["qwen3-0.6b"], _SMALL, (ONE, PROMPT), 8 << 30),
}


def time_generation(only: Sequence[str], timeout: float | None, gpu_bytes: int, progress: Progress) -> Results:
    """Time as many contests at once as the GPU has room for. Each such group has `timeout` seconds to prepare."""
    if unknown := [name for name in only if name not in CONTESTS]:
        raise MixQError(f"the generation suite has {', '.join(CONTESTS)}, but no {unknown[0]}")
    if not find_spec("onnxruntime_genai"):
        raise MixQError("the generation suite needs ONNX Runtime GenAI: pip install onnxruntime-genai-cuda")
    results = Results()
    for group in _groups({name: CONTESTS[name] for name in only or CONTESTS}, gpu_bytes):
        with TemporaryDirectory(prefix="mixq-") as folder:
            time_group(group, Path(folder), timeout, progress, results)
    return results


def _groups(contests: Mapping[str, Contest], gpu_bytes: int) -> list[dict[str, Contest]]:
    groups: list[dict[str, Contest]] = []
    for name, contest in contests.items():
        if roomy := [x for x in groups if sum(each.gpu_bytes for each in (contest, *x.values())) <= gpu_bytes]:
            roomy[0][name] = contest
        else:
            groups.append({name: contest})
    return groups


def contenders_for(contest: Contest, folder: Path) -> Iterator[tuple[str, Generator]]:
    """vLLM is left out where it isn't installed. ONNX Runtime's own attention takes no batch under CUDA graphs."""
    for form in dict.fromkeys([FP16, *contest.peers.values(), *contest.peers]):
        cases = tuple(case for case in contest.cases if case != BATCH or form not in (FP16, INT4))
        if form != VLLM:
            yield form, (FromCheckpoint if form == CHECKPOINT else GenAi)(contest.architecture, folder, cases, form)
        elif find_spec("vllm"):
            yield form, Vllm(contest.architecture, folder, cases)


def time_group(
    group: Mapping[str, Contest], folder: Path, timeout: float | None, progress: Progress, results: Results
) -> None:
    deadline = None if timeout is None else time.monotonic() + timeout
    everyone = {(name, form): x for name in group for form, x in contenders_for(group[name], folder / name)}
    with Crew(everyone, results, progress) as crew:
        ready = {}
        for name, contest in group.items():
            saved = crew.start((name, FP16), ["save"], deadline=deadline)
            exported = crew.start((name, FP16), ["export"], saved, deadline=deadline)
            schemes = [form for form in contest.peers if form != CHECKPOINT]
            quantized = {x: crew.start((name, x), ["quantize"], exported, deadline=deadline) for x in schemes}
            steps = {form: (["build"], [future]) for form, future in quantized.items()}
            steps |= {FP16: (["deepen"], [*quantized.values()]), INT4: (["export", "deepen"], [saved])}
            steps |= {CHECKPOINT: (["build"], []), VLLM: ([], [])}
            for form, (own, after) in steps.items():
                if (name, form) in everyone:
                    ready[name, form] = crew.start((name, form), [*own, "warm_up"], *after, deadline=deadline)
        times = crew.take_turns("Timing", "time", crew.wait_for("Preparing", ready), _LONGEST_TURN_S)
        alike = [key for key in times if key[1] in (FP16, *_LEAST_COSINES) and ONE in times[key]]
        logits = crew.take_turns("Checking", "first_logits", alike, _LONGEST_TURN_S)
    for name, contest in group.items():
        add_rows(results, name, contest, times, logits)


def add_rows(
    results: Results,
    name: str,
    contest: Contest,
    times: Mapping[Key, Mapping[Case, float]],
    logits: Mapping[Key, np.ndarray],
) -> None:
    """Add a row for each of our times. Without vLLM its peer is fp16. A wrong answer is a failure too."""
    for form, wanted in contest.peers.items():
        findings = {}
        if (name, form) in logits and (name, FP16) in logits:
            findings["least_cosine"] = cosine = round(least_cosine(logits[name, form], logits[name, FP16]), 5)
            if cosine < _LEAST_COSINES[form]:
                results.failures[f"{name}, {form}"] = f"its logits have a cosine of {cosine:.4f} with those of fp16"
        for case, us in times.get((name, form), {}).items():
            others = {x: times[name, x][case] for x in (*_PEERS, wanted) if case in times.get((name, x), {})}
            if peer := next((x for x in (wanted, FP16) if x in others), None):
                shape = case.batch, contest.architecture.width, contest.architecture.width
                found = {"peer": peer, **findings}
                results.rows.append(Row(f"{name}/{form}/{case}", *shape, us, others[peer], others, {}, found))

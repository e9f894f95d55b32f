"""The contenders of the generation suite: folders in ONNX Runtime GenAI, ours among them, and vLLM.

Each lives in a `Worker`. Its steps up to `warm_up` run beside those of the others, and it has the GPU alone for `time`.
"""

import json
import logging
import os
import statistics
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import mixq_onnx
from mixq_onnx.data.companions import GENAI_CONFIG
from mixq_onnx.execution.serving import Generating
from mixq_onnx.models.architectures import ORDINARY_IDS, Architecture
from mixq_onnx.models.deepening import deepen
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.extras import needing_extra

_UNTIMED_STEPS, _STEPS, _REPEATS = 8, 128, 3
_REST_S = 0.4  # so that no case inherits the last one's power limit
_REQUESTS, _AT_ONCE, _PROMPTS, _ANSWERS = 64, 32, (64, 1024), (32, 256)
_LONGEST, _PAGE_ROWS, _TOKENS_A_STEP = 2304, 256, 8192
_WORDS = [f"w{number}" for number in range(64)]
_EXPORT_OPTIONS = "enable_cuda_graph=true", "prune_lm_head=true", "hf_token=false"
_FOR_INT4 = "block_size=32", "enable_cuda_fpa_intb_gemm=true"  # Its fast kernels need both.
_FOR_PAGES = (
    *("use_paged_attention=true", f"paged_block_size={_PAGE_ROWS}", f"max_batch_size={_AT_ONCE}"),
    *(f"num_blocks={_AT_ONCE * (_PROMPTS[1] + _ANSWERS[1]) // _PAGE_ROWS}", f"max_scheduled_tokens={_TOKENS_A_STEP}"),
)


class Case(NamedTuple):
    """A case is a step after a batch of prompts, a prompt itself, or requests of mixed lengths."""

    kind: str
    batch: int
    tokens: int

    def __str__(self) -> str:
        return f"{self.batch}+{self.tokens}" if self.kind == "step" else self.kind

    def requests(self, steps: int) -> tuple[list[np.ndarray], list[int]]:
        """Return the prompts, and how many tokens follow each."""
        random = np.random.default_rng(0)
        lengths, counts = [self.tokens] * self.batch, [steps] * self.batch
        if self.kind == "mixed":
            lengths, counts = (random.integers(*ends, self.batch).tolist() for ends in (_PROMPTS, _ANSWERS))
        return [random.integers(*ORDINARY_IDS, length) for length in lengths], counts


ONE, BATCH, PROMPT = Case("step", 1, 512), Case("step", 32, 1024), Case("prompt", 1, 2048)
MIXED = Case("mixed", _REQUESTS, _PROMPTS[1])


@dataclass
class Generator(ABC):
    architecture: Architecture
    folder: Path
    """A model's contenders share it."""
    cases: tuple[Case, ...]

    def time(self) -> dict[Case, float]:
        """Return the microseconds of a step, of a prompt, or for each token that mixed requests get."""
        times = {}
        for case in self.cases:
            time.sleep(_REST_S)
            if case.kind == "step":
                times[case] = self._step_seconds(case)
            elif case.kind == "prompt":
                times[case] = statistics.median(self._seconds(*case.requests(1)) for _ in range(2 * _REPEATS + 1))
            else:
                prompts, counts = case.requests(0)
                times[case] = self._seconds(prompts, counts) / sum(counts)
        return {case: 1e6 * seconds for case, seconds in times.items()}

    def warm_up(self) -> None:
        self._load()
        for case in self.cases:
            self._seconds(*case.requests(_UNTIMED_STEPS))

    def _step_seconds(self, case: Case) -> float:
        short, long = (case.requests(steps) for steps in (_UNTIMED_STEPS, _UNTIMED_STEPS + _STEPS))
        return statistics.median(self._seconds(*long) - self._seconds(*short) for _ in range(_REPEATS)) / _STEPS

    @abstractmethod
    def _load(self) -> None:
        """Put the model on the GPU."""

    @abstractmethod
    def _seconds(self, prompts: list[np.ndarray], counts: list[int]) -> float:
        """Return how long it takes to answer these prompts with so many tokens."""


@dataclass
class GenAi(Generator):
    """A folder from GenAI's builder in `fp16` or `int4`, or that of `fp16` quantized in a scheme and built."""

    form: str
    _loaded: Generating = field(init=False)

    @property
    def layers(self) -> int:
        return int(self.architecture.settings["num_hidden_layers"])

    def save(self) -> None:
        """Write a checkpoint of two layers, which all that start from the builder's export share."""
        self._save(self.architecture.with_layers(2), self.folder / "shallow")

    def export(self) -> None:
        builder = Path(str(getattr(find_spec("onnxruntime_genai"), "origin", ""))).parent / "models/builder.py"
        options = *_EXPORT_OPTIONS, *_FOR_INT4 * (self.form == "int4"), *_FOR_PAGES * (MIXED in self.cases)
        paths = "-i", self.folder / "shallow", "-o", self.folder / self.form, "-c", self.folder / "cache"
        command = sys.executable, builder, *paths, "-p", self.form, "-e", "cuda", "--extra_options", *options
        if (run := subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)).returncode:
            raise MixQError(f"GenAI's builder failed: {run.stderr[-1000:]}")

    def deepen(self) -> None:
        deepen(self.folder / self.form, self.layers)

    def quantize(self) -> None:
        self._quantize(self.folder / "fp16", self.form)

    def build(self) -> None:
        deepen(self._quantized, self.layers)
        self._build()

    def first_logits(self) -> np.ndarray:
        prompts, _ = ONE.requests(1)
        return np.array(self._loaded.start(np.stack(prompts), 1).get_logits())

    @property
    def _quantized(self) -> Path:
        return self.folder / f"quantized-{self.form}"

    def _save(self, architecture: Architecture, checkpoint: Path) -> None:
        with needing_extra("export", "the generation suite"):
            import torch
            from tokenizers import Tokenizer, models, pre_tokenizers
            from transformers import PreTrainedTokenizerFast

            from mixq_onnx.sources.exporting import quiet
        words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(_WORDS)}, _WORDS[0]))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        with quiet():
            architecture.save(checkpoint, "cuda" if torch.cuda.is_available() else "cpu")
            PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(checkpoint)
        torch.cuda.empty_cache()

    def _quantize(self, source: Path, scheme: str) -> None:
        logging.getLogger("mixq_onnx").setLevel(logging.ERROR)
        (text := self.folder / f"{self.form}.txt").write_text(" ".join(_WORDS))
        mixq_onnx.quantize(source, f"{self._quantized}/", calib=text, scheme=scheme)

    def _build(self) -> None:
        mixq_onnx.build(self._quantized, self.folder / self.form, runtime="onnxruntime", genai=True, tune=False)

    def _load(self) -> None:
        config = json.loads((self.folder / self.form / GENAI_CONFIG).read_bytes())
        self._loaded = Generating(self.folder / self.form, config["model"]["decoder"], exact=True)

    def _step_seconds(self, case: Case) -> float:
        """GenAI shows its steps, so they are timed without the prompt."""

        def once() -> float:
            times = [time.perf_counter() for _ in self._loaded.tokens(*case.requests(_UNTIMED_STEPS + _STEPS))]
            return (times[-1] - times[-1 - _STEPS]) / _STEPS

        return statistics.median(once() for _ in range(2 * _REPEATS - 1 if case.batch == 1 else 1))

    def _seconds(self, prompts: list[np.ndarray], counts: list[int]) -> float:
        start, made = time.perf_counter(), 0
        for tokens in self._loaded.tokens(prompts, counts):
            end, made = time.perf_counter(), made + len(tokens)
        if made != sum(counts):
            raise MixQError(f"GenAI gave {made} tokens in place of {sum(counts)}")
        return end - start


@dataclass
class FromCheckpoint(GenAi):
    """The whole checkpoint through `quantize` and `build`, with no flag that changes the result."""

    def build(self) -> None:
        os.environ["MIXQ_CACHE_DIR"] = str(self.folder / "cache")  # An export of random weights is not worth keeping.
        self._save(self.architecture, self.folder / "whole")
        self._quantize(self.folder / "whole", "w8a8")
        self._build()


@dataclass
class Vllm(Generator):
    """vLLM with FP8 weights and activations, and weights of its own making."""

    _engine: Any = field(init=False)

    def _load(self) -> None:
        os.environ |= {
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_LOGGING_LEVEL": "ERROR",
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        }
        from vllm import LLM

        (checkpoint := self.folder / "vllm").mkdir(parents=True)
        self.architecture.save_configuration(checkpoint)
        settings = self.architecture.settings
        token_bytes = 4 * settings["num_hidden_layers"] * settings["num_key_value_heads"] * settings["head_dim"]
        batches = [1, 2, 4, 8, 16, 24, _AT_ONCE] if MIXED in self.cases else [1, BATCH.batch, PROMPT.tokens]
        self._engine = LLM(
            str(checkpoint),
            **{"load_format": "dummy", "dtype": "bfloat16", "quantization": "fp8", "skip_tokenizer_init": True},
            **{"max_model_len": _LONGEST, "max_num_seqs": _AT_ONCE, "max_num_batched_tokens": _TOKENS_A_STEP},
            kv_cache_memory_bytes=_AT_ONCE * (_PROMPTS[1] + _ANSWERS[1]) * token_bytes,
            gpu_memory_utilization=0.05,  # It only has to be free. The line above decides.
            enable_prefix_caching=False,  # Every call repeats its prompts.
            compilation_config={"cudagraph_capture_sizes": batches},
        )

    def _seconds(self, prompts: list[np.ndarray], counts: list[int]) -> float:
        from vllm import SamplingParams

        given = [{"prompt_token_ids": prompt.tolist()} for prompt in prompts]
        wanted = [
            SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False) for count in counts
        ]
        start = time.perf_counter()
        self._engine.generate(given, wanted, use_tqdm=False)
        return time.perf_counter() - start

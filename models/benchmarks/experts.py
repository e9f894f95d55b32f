"""Mixtures of experts of real sizes on the CUDA provider, beside ONNX Runtime's MoE in fp16 and its QMoE at 4 bits.

Every contender starts from the router's logits. A model has several nodes that share their weights but not their
logits, so that the weights come from memory and not from L2.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from itertools import product

import numpy as np
from onnx import TensorProto, helper

from mixq_onnx.graph.functions import define_ops
from mixq_onnx.graph.model import Model, Weights
from mixq_onnx.models.benchmarks.report import Row, least_cosine
from mixq_onnx.models.benchmarks.sessions import Calls, TimedModel, Timing
from mixq_onnx.models.benchmarks.worker import Worker
from mixq_onnx.ops import Experts
from mixq_onnx.ops.builder import MICROSOFT, Builder
from mixq_onnx.ops.experts import DOWN, UP
from mixq_onnx.ops.int4 import pack_nibbles
from mixq_onnx.quantization.planning.choice import Choice
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.progress import Progress, tracked

TOKENS = 1, 32, 256, 4096
_NODES, _OUTLIERS, _OPSET = 4, 16, 21
_PEERS = {"w8a8": "moe", "w8a16": "moe", "w4a16": "qmoe", "w4a8": "qmoe"}
_VLLM = "vllm_fp8"
# QMoE also takes its kernel for single tokens where its grouped product is faster. Each process reads this once.
_WITHOUT_GEMV = {"ORT_DISABLE_MOE_GEMV": "1"}
_LEAST_COSINE = {"moe": 0.995, "qmoe": 0.9, _VLLM: 0.98}  # with fp16, for the contenders that have each peer

_Arrays = Mapping[str, Mapping[str, np.ndarray]]
"""One expert's tensors, by side and by role."""


@dataclass(frozen=True)
class Mixture:
    experts: int
    top_k: int
    hidden: int
    inner: int
    clamp: tuple[float, float, float] | None = None

    @cached_property
    def weights(self) -> dict[str, np.ndarray]:
        """One expert's, with all gates first."""
        random, shapes = np.random.default_rng(0), {UP: (2 * self.inner, self.hidden), DOWN: (self.hidden, self.inner)}
        return {side: random.standard_normal(dims, np.float32) / dims[1] ** 0.5 for side, dims in shapes.items()}

    def feed(self, tokens: int) -> dict[str, np.ndarray]:
        """No two logits of a token are equal, so that every contender chooses the same experts."""
        random = np.random.default_rng(tokens)
        ranks = np.argsort(random.random((_NODES, tokens, self.experts))) / 16
        arrays = {"x": random.standard_normal((tokens, self.hidden)), **{f"logits{i}": x for i, x in enumerate(ranks)}}
        return {name: array.astype(np.float16) for name, array in arrays.items()}

    def model(self, contender: str) -> Model:
        """Return the model for "moe", "qmoe" or one of our schemes."""
        return self._theirs(quantized=contender == "qmoe") if contender in _PEERS.values() else self._ours(contender)

    def _ours(self, scheme: str) -> Model:
        choice = Choice(scheme, rotate=scheme.startswith("w8"))
        op = Experts(scheme, "ClampedSwiGlu" if self.clamp else "SwiGlu", rotated=choice.rotate)
        options = choice.grid_options(min(self.hidden, self.inner))
        pack = partial(op.layer.pack, bias=None, outliers=np.arange(_OUTLIERS), dtype=np.dtype(np.float16))
        arrays = {side: pack(weight, grid_options=options).arrays for side, weight in self.weights.items()}
        clamp = dict(zip(op.prologue.options, self.clamp or (), strict=True))
        given = op.attributes({"top_k": self.top_k, **options, **clamp}, np.dtype(np.float16))

        def add(b: Builder, logits: str) -> str:
            chosen, ids = b.several(2, "TopK", logits, [self.top_k])
            return b(op.name, "x", ids, b("Softmax", chosen), *op.stored, **given)

        return self._model(scheme, arrays, op.layer.per_channel, add)

    def _theirs(self, *, quantized: bool) -> Model:
        """Their fastest form has gates and what they multiply in alternate rows, and one scale for each row."""
        weights = self.weights | {UP: np.stack(np.split(self.weights[UP], 2), 1).reshape(-1, self.hidden)}
        arrays = {side: _in_4_bits(x) if quantized else {"weight": x.astype(np.float16)} for side, x in weights.items()}
        inputs = [name for side in arrays for name in (*(f"{side}_{role}" for role in arrays[side]), "")]
        options: dict = {"k": self.top_k, "normalize_routing_weights": 1, "activation_type": "swiglu"}
        options |= {"expert_weight_bits": 4, "weights_prepacked": 0} if quantized else {}
        options |= zip(("activation_alpha", "activation_beta", "swiglu_limit"), self.clamp or (), strict=False)
        op_type = "QMoE" if quantized else "MoE"

        def add(b: Builder, logits: str) -> str:
            return b(op_type, "x", logits, *inputs, domain=MICROSOFT, swiglu_fusion=1, **options)

        return self._model(op_type, arrays, ("weight", "scales"), add)

    def _model(
        self, name: str, arrays: _Arrays, by_channel: Sequence[str], add: Callable[[Builder, str], str]
    ) -> Model:
        """Each expert has the same weights, but its output channels are rolled by its number. So a wrong one shows."""
        weights, b, stacks = Weights(), Builder(_OPSET), []
        for side, role, array in ((own, *item) for own in arrays for item in arrays[own].items()):
            read = partial(_rolled, array, side == DOWN and role in by_channel)
            dims, element_type = (self.experts, *array.shape), helper.np_dtype_to_tensor_dtype(array.dtype)
            stacks.append(weights.stacked(f"{side}_{role}", dims, element_type, read))
        widths = {name: array.shape[1] for name, array in self.feed(1).items()}
        results = {add(b, logits): self.hidden for logits in widths if logits != "x"}
        inputs, outputs = (
            [helper.make_tensor_value_info(value, TensorProto.FLOAT16, ["tokens", width]) for value, width in x.items()]
            for x in (widths, results)
        )
        opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(MICROSOFT, 1)]
        graph = helper.make_graph(b.nodes, name, inputs, outputs, stacks)
        define_ops(proto := helper.make_model(graph, opset_imports=opsets, ir_version=10))
        return Model(proto, weights, name)


MIXTURES = {
    "qwen3-30b-a3b": Mixture(128, 8, 2048, 768),
    "gpt-oss-20b": Mixture(32, 4, 2880, 2880, (1.702, 1.0, 7.0)),
    "mixtral-8x7b": Mixture(8, 2, 4096, 14336),
}


def rows(only: Sequence[str], progress: Progress) -> Iterator[Row]:
    """Yield the rows of the mixtures and schemes that `only` names. Naming none of a kind means all."""
    if unknown := [name for name in only if name not in (*MIXTURES, *_PEERS)]:
        raise MixQError(f"the experts suite has {', '.join([*MIXTURES, *_PEERS])}, but no {unknown[0]}")
    names, schemes = ([name for name in known if name in only] or list(known) for known in (MIXTURES, _PEERS))
    contenders = list(dict.fromkeys(["moe", *map(_PEERS.__getitem__, schemes), *schemes]))
    contenders += [_VLLM] if find_spec("vllm") else []
    for name in names:
        mixture = MIXTURES[name]
        timings = {x: _timings(mixture, x) for x in tracked(contenders, f"Timing {name}", len(contenders), progress)}
        _check(name, timings)
        details = {"experts": mixture.experts, "top_k": mixture.top_k}
        for (number, tokens), scheme in product(enumerate(TOKENS), schemes):
            us = {contender: (each[number].graph_us or 0) / _NODES for contender, each in timings.items()}
            sizes, peer_us = (tokens, mixture.inner, mixture.hidden), us[_PEERS[scheme]]
            others = {"fp16": us["moe"]} | ({_VLLM: us[_VLLM]} if _VLLM in us else {})
            yield Row(f"{scheme}/{tokens:04}", *sizes, us[scheme], peer_us, others, details)


def _timings(mixture: Mixture, contender: str) -> list[Timing]:
    """Return the time for each number of tokens, in the contender's fastest form."""
    forms = _time_forms(mixture, contender)
    if contender == "qmoe":
        with closing(Worker(partial(_time_forms, mixture, contender), _WITHOUT_GEMV)) as worker:
            forms += worker.call("__call__")
    return [min(timings, key=lambda timing: timing.graph_us or 0) for timings in zip(*forms, strict=True)]


def _time_forms(mixture: Mixture, contender: str) -> list[list[Timing]]:
    return [[calls.time() for calls in form] for form in _warm_up(mixture, contender)]


def _warm_up(mixture: Mixture, contender: str) -> list[list[Calls]]:
    feeds = [*map(mixture.feed, TOKENS)]
    if contender == _VLLM:
        from mixq_onnx.models.benchmarks.vllm_experts import forms, warm_up

        up, down = mixture.weights[UP], mixture.weights[DOWN]
        mixes = forms(up, down, mixture.experts, mixture.top_k, clamped=bool(mixture.clamp))
        return [[warm_up(mix, feed) for feed in feeds] for mix in mixes]
    model = TimedModel(mixture.model(contender))
    if model.why_no_graph:
        raise MixQError(f"{contender} can't be a CUDA graph: {model.why_no_graph}")
    return [model.warm_up(feeds)]


def _check(name: str, timings: Mapping[str, Sequence[Timing]]) -> None:
    for contender, own in timings.items():
        for tokens, timing, exact in zip(TOKENS, own, timings["moe"], strict=True):
            cosine = least_cosine(timing.first_output, exact.first_output)
            if cosine < _LEAST_COSINE[_PEERS.get(contender, contender)]:
                raise MixQError(f"{contender} is wrong for {name} at M={tokens}: a token's cosine is {cosine:.4f}")


def _rolled(array: np.ndarray, rolls: bool, expert: int) -> np.ndarray:
    return np.roll(array, expert, 0) if rolls else array


def _in_4_bits(weight: np.ndarray) -> dict[str, np.ndarray]:
    scales = (np.abs(weight).max(1, keepdims=True) / 7).astype(np.float16)
    codes = np.clip(np.rint(weight / scales), -8, 7) + 8
    return {"weight": pack_nibbles(codes).view(np.uint8), "scales": scales[:, 0]}

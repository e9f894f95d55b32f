"""This module checks a decoder that was given GenAI's interface, by generating with it as GenAI does."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mixq_onnx.data.feeds import Feed
from mixq_onnx.data.filling import FILLERS, Batch, CacheSize, with_cache_sizes
from mixq_onnx.data.inputs import Input, conform
from mixq_onnx.data.roles import Role, role_of
from mixq_onnx.execution.cpu import open_session, runtime_errors
from mixq_onnx.execution.verification.float_form import FloatForms
from mixq_onnx.graph.model import Model
from mixq_onnx.ops.cached_attention import GROUPED
from mixq_onnx.passes.generation.last_token import LOGITS
from mixq_onnx.passes.generation.long_rope import switch_limits

_PROMPTS, _STEPS, _VOCABULARY = np.array([7, 3]), 2, 8
_TOLERANCE = 0.02  # of the logits' norm. It covers RoPE's tables, which are rounded to the model's type.


def find_generating_fault(source: Model, converted: Model, sizes: Mapping[str, CacheSize]) -> str | None:
    """Say how the logits after uneven prompts and single tokens differ from those of the source on each text alone.

    A paged model gets only the prompts, since nothing but its head is changed.
    """
    # Keys in a cache keep their RoPE, so the texts must not pass a length at which that changes.
    prompts = _PROMPTS + max((x for x in switch_limits(converted) if x < _PROMPTS.max() + _STEPS), default=0)
    forms, sequences = FloatForms(source, source), np.arange(len(prompts))
    texts = np.random.default_rng(0).integers(_VOCABULARY, size=(len(prompts), prompts.max() + _STEPS))
    whole, stepwise, caches = _Thin(forms.source(), sizes), _Thin(forms.result(converted, {}), sizes), Feed()
    nodes = [node for node in converted.proto.graph.node if node.op_type == GROUPED]
    presents = {past: present for node in nodes for past, present in zip(node.input[3:5], node.output[1:], strict=True)}
    for step in range(_STEPS + 1 if presents else 1):
        last = prompts + step - 1
        ids = texts[sequences, last, None] if step else texts[:, : prompts.max()]
        given = {Role.POSITIONS: last[:, None]} if step else {Role.LOGIT_ROWS: prompts.cumsum() - 1}
        outputs = stepwise.run(ids, np.arange(last.max() + 1) <= last[:, None], given, caches)
        caches = {past: outputs[present] for past, present in presents.items()}
        wanted = np.stack([whole.next_logits(text[: end + 1]) for text, end in zip(texts, last, strict=True)])
        error = np.linalg.norm(outputs[LOGITS].reshape(wanted.shape) - wanted) / np.linalg.norm(wanted)
        if not error <= _TOLERANCE:
            return f"its logits are off by {error:.2g} after {'a single token' if step else 'uneven prompts'}"
    return None


class _Thin:
    def __init__(self, model: Model, sizes: Mapping[str, CacheSize]) -> None:
        self._name, self._session = model.name, open_session(model)
        self._inputs = with_cache_sizes([*map(Input.of, model.inputs)], sizes)

    def run(self, ids: np.ndarray, mask: np.ndarray, given: Mapping[Any, np.ndarray], caches: Feed) -> Feed:
        batch, feed = Batch(ids, mask, np.zeros_like(ids)), Feed()
        for spec in self._inputs:
            feed[spec.name] = given[role] if (role := role_of(spec.name)) in given else FILLERS[role](batch, spec)
        with runtime_errors(f"{self._name} fails on a probe"):
            outputs = self._session.run(None, conform(feed | caches, self._inputs, self._name))
        return dict(zip((output.name for output in self._session.get_outputs()), outputs, strict=True))

    def next_logits(self, text: np.ndarray) -> np.ndarray:
        logits = self.run(text[None], np.ones((1, len(text)), bool), {}, {})[LOGITS]
        return np.asarray(logits.reshape(-1, logits.shape[-1])[-1])

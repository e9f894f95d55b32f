"""This module checks a decoder that was given GenAI's interface, by generating with it as GenAI does."""

import numpy as np

from mixq_onnx.data.feeds import Feed
from mixq_onnx.data.filling import FILLERS, Batch
from mixq_onnx.data.inputs import Input, conform
from mixq_onnx.data.roles import Role, role_of
from mixq_onnx.execution.cpu import open_session, runtime_errors
from mixq_onnx.execution.verification.float_form import FloatForms
from mixq_onnx.graph.model import Model
from mixq_onnx.passes.generation.convert import LOGITS

_PROMPTS, _STEPS, _VOCABULARY = np.array([7, 3]), 2, 8
_TOLERANCE = 0.02  # of the logits' norm. It covers RoPE's tables, which are rounded to the model's type.


def find_generating_fault(source: Model, converted: Model, presents: dict[str, str]) -> str | None:
    """Say how the logits after uneven prompts and single tokens differ from those of the source on each whole text.

    `presents` names the output that follows each cache.
    """
    forms, sequences = FloatForms(source, source), np.arange(len(_PROMPTS))
    texts = np.random.default_rng(0).integers(_VOCABULARY, size=(len(_PROMPTS), _PROMPTS.max() + _STEPS))
    whole, stepwise, caches = _Thin(forms.source()), _Thin(forms.result(converted, {})), Feed()
    expected = whole.run(texts, np.ones(texts.shape, bool), {})[LOGITS]
    for step in range(_STEPS + 1):
        last = _PROMPTS + step - 1
        ids = texts[sequences, last, None] if step else texts[:, : _PROMPTS.max()]
        given = caches | (dict.fromkeys(stepwise.positions, last[:, None]) if step else {})
        outputs = stepwise.run(ids, np.arange(last.max() + 1) <= last[:, None], given)
        caches, wanted = {past: outputs[present] for past, present in presents.items()}, expected[sequences, last]
        if not (error := np.linalg.norm(outputs[LOGITS][:, 0] - wanted) / np.linalg.norm(wanted)) <= _TOLERANCE:
            return f"its logits are off by {error:.2g} after {'a single token' if step else 'uneven prompts'}"
    return None


class _Thin:
    def __init__(self, model: Model) -> None:
        self._name, self._session, self._inputs = model.name, open_session(model), [*map(Input.of, model.inputs)]
        self.positions = [spec.name for spec in self._inputs if role_of(spec.name) is Role.POSITIONS]

    def run(self, ids: np.ndarray, mask: np.ndarray, given: Feed) -> Feed:
        batch = Batch(ids, mask, np.zeros_like(ids))
        feed = {spec.name: FILLERS[role_of(spec.name)](batch, spec) for spec in self._inputs} | given
        with runtime_errors(f"{self._name} fails on a probe"):
            outputs = self._session.run(None, conform(feed, self._inputs, self._name))
        return dict(zip((output.name for output in self._session.get_outputs()), outputs, strict=True))

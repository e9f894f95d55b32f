"""This module checks the rewrites that a quantized model undergoes on its way to a runtime."""

import hashlib
import logging
from collections.abc import Mapping, Sequence

import numpy as np

from mixq_onnx.execution.verification.verifier import FAILED, UNCHECKED, Verdict, Verifier
from mixq_onnx.graph.branches import constant_switches, take_branches
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.recorded_shapes import drop_wrong_shapes
from mixq_onnx.passes.attention.report import AttentionBlock
from mixq_onnx.passes.base import Match, Outcome, Rewrite
from mixq_onnx.passes.normalize import expand
from mixq_onnx.plugins.launch import disk_cache
from mixq_onnx.support.errors import MixQError

_log = logging.getLogger("mixq_onnx")


def rewrite_checked(model: Model, rewrites: Mapping[str, Rewrite]) -> Outcome[Match]:
    """Apply rewrites to a prepared model in order, and leave out with a warning any that fails the check.

    Each has a name for that warning. They are checked together, and one at a time only if that fails. A pair of
    graphs that has passed is remembered, so that a server doesn't wait for the check on every start.
    """
    whole = _apply(Outcome(model), list(rewrites.values()))
    if whole.model is model:
        return whole
    if disk_cache.read(entry := _cache_entry(model, whole.model)) is not None:
        return whole
    verifier = Verifier(model)
    if not (verdict := _judge(verifier, whole)).fault:
        if verdict.probes:
            disk_cache.write(entry, b"")
        return whole
    kept = Outcome[Match](model)
    for name, rewrite in rewrites.items():
        tried = _apply(kept, [rewrite])
        if tried.model is not kept.model and (fault := _judge(verifier, tried).fault):
            _log.warning("%s: %s is left out, since %s: %s", model.name, name, FAILED, fault)
        else:
            kept = tried
    return kept


def for_tensorrt(model: Model, branches: Mapping[str, bool] | None = None) -> Model:
    """Return a prepared model without ONNX Runtime's ops, or refuse it if that form computes anything else.

    What is checked is the graph that the engine gets, with these `branches` taken. The result still has them all.
    """
    source = drop_wrong_shapes(model)
    expanded = expand.for_tensorrt(source)
    taken = {**constant_switches(expanded), **(branches or {})}
    if (last := take_branches(expanded, taken)) is source:
        return expanded
    if fault := _judge(Verifier(_with_switches_set(source, taken), expanded), Outcome(last)).fault:
        raise MixQError(
            f"{model.name} doesn't match its form for TensorRT, so nothing was built: {fault}\n"
            "`mixq build --runtime onnxruntime` takes the model as it is."
        )
    return expanded


def _cache_entry(*models: Model) -> str:
    """Return a name for these graphs. Their large weights play no part, since the rewrites don't read them."""
    digests = (hashlib.sha256(model.proto.SerializeToString(deterministic=True)).digest() for model in models)
    return f"checked/{hashlib.sha256(b''.join(digests)).hexdigest()}"


def _apply(start: Outcome[Match], rewrites: Sequence[Rewrite]) -> Outcome[Match]:
    for rewrite in rewrites:
        model, matches, _ = rewrite(start.model)
        start = Outcome(model, start.matches + matches)
    return start


def _judge(verifier: Verifier, rewritten: Outcome[Match]) -> Verdict:
    blocks = [match for match in rewritten.matches if isinstance(match, AttentionBlock)]
    if (verdict := verifier.verdict(rewritten.model, {}, blocks)).obstacle:
        _log.warning("%s: %s", rewritten.model.name, UNCHECKED.format(verdict.obstacle))
    return verdict


def _with_switches_set(model: Model, values: Mapping[str, bool]) -> Model:
    """Return a model that keeps its Ifs, but in which nodes read a constant for each of these switches."""
    editor = Editor(model)
    for name, value in values.items():
        editor.reroute(name, editor.store(name, np.full((1,) * (editor.shapes.rank(name) or 0), value, bool)))
    return editor.settle()

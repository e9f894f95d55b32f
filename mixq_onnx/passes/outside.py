"""This module says why nodes between our kernels stay outside them, and what would cure that.

A stored model doesn't record what was declined. So the passes are tried once more, but only if there is a gap.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from mixq_onnx.data.roles import has_cache
from mixq_onnx.graph.gaps import Gap, Outside, find_gaps
from mixq_onnx.graph.model import Model
from mixq_onnx.ops import Linear
from mixq_onnx.passes import order
from mixq_onnx.passes.attention.options import AttentionOptions
from mixq_onnx.passes.base import Match
from mixq_onnx.passes.fusion.merge import MergeLayers
from mixq_onnx.passes.linear.find import NO_WEIGHT, find_layers
from mixq_onnx.passes.linear.layer import Layer, Skipped
from mixq_onnx.passes.rule import key_of
from mixq_onnx.support.errors import MixQError


class _Cause(NamedTuple):
    reason: str
    cure: str | None = None


_UNKNOWN = _Cause("no kernel of ours does this")
_AT_ATTENTION = _Cause("they work on attention's inputs in a way that its kernels don't")
_AT_A_CACHE = _Cause("they apply RoPE or copy the cache", "build it for ONNX Runtime, without --no-genai")
_NOT_FUSED = _Cause("they can be fused, but weren't", "quantize again with this release, without --no-fuse")
_NOT_IN_THE_FILE = _Cause("attention isn't fused in the file", "quantize with --fuse-attention")
_AFTER_A_LAYER = {rule.kind for rule in order.FUSION if getattr(rule, "after", None)}


def outside_on_gpu(model: Model, skipped: Iterable[Skipped] = ()) -> tuple[Outside, ...]:
    """Return what stays outside once ONNX Runtime has a prepared model on a Hopper GPU."""
    model, rewrites = order.plan_loading(model, on_hopper=True)
    for rewrite in rewrites.values():
        with suppress(MixQError):  # Loading will say what is wrong.
            model = rewrite(model).model
    return find_outside(model, skipped)


def find_outside(model: Model, skipped: Iterable[Skipped] = ()) -> tuple[Outside, ...]:
    """Return what stays outside in a model as it is, the most nodes first. `skipped` tells why layers are float."""
    causes, by_cause = _Causes(model, {layer.key: layer.reason for layer in skipped}), defaultdict(list)
    for gap in find_gaps(model):
        by_cause[next(causes.of(gap))].append(gap)
    if len(by_cause.get(_UNKNOWN, ())) == 1:  # That is in no block, but for instance in a classifier's head.
        del by_cause[_UNKNOWN]
    groups = [_sum_up(gaps, cause) for cause, gaps in by_cause.items()]
    return tuple(sorted(groups, key=lambda group: -sum(group.ops.values())))


def _sum_up(gaps: Sequence[Gap], cause: _Cause) -> Outside:
    ops = Counter(node.op_type for gap in gaps for node in gap.nodes)
    places = tuple(key_of(gap.nodes[0]) for gap in gaps)
    return Outside(places=places, ops=dict(ops.most_common()), reason=cause.reason, cure=cause.cure)


class _Causes:
    def __init__(self, model: Model, skipped: Mapping[str, str]) -> None:
        self._model, self._skipped = model, skipped

    def of(self, gap: Gap) -> Iterator[_Cause]:
        """Yield a gap's causes, the weightiest first."""
        keys = [key_of(node) for node in gap.nodes]
        if any(node.op_type == "Softmax" or "Attention" in node.op_type for node in gap.nodes):
            yield from (self._attention[key] for key in keys if key in self._attention)
        yield from (self._float_layers[key] for key in keys if key in self._float_layers)
        before = (match for match in self._fusions[key_of(gap.before)] if match.kind not in _AFTER_A_LAYER)
        after = (match for node in gap.after for match in self._fusions[key_of(node)] if match.kind in _AFTER_A_LAYER)
        inside = (match for key in keys for match in self._fusions[key])
        yield from (_declined(match) if match.reason else _NOT_FUSED for match in (*before, *after, *inside))
        generates = has_cache(value.name for value in self._model.inputs)
        yield _UNKNOWN if Linear.named(gap.before.op_type) else _AT_A_CACHE if generates else _AT_ATTENTION

    @cached_property
    def _attention(self) -> dict[str, _Cause]:
        causes = {}
        with suppress(MixQError):
            for block in order.fuse_attention(self._model, AttentionOptions(fuse=True)).matches:
                cure = "export it in one of the forms that docs/attention.md lists"
                causes[block.key] = _declined(block, cure) if block.reason else _NOT_IN_THE_FILE
        cached = order.fuse_cached_attention(self._model).matches
        return causes | {match.key: _declined(match) for match in cached if match.reason}

    @cached_property
    def _float_layers(self) -> dict[str, _Cause]:
        causes = {}
        for layer in find_layers(self._model):
            if isinstance(layer, Layer):
                reason = f" ({self._skipped[layer.key]})" if layer.key in self._skipped else ""
                causes[layer.key] = _Cause(f"a layer is left in float{reason}", "quantize that layer too")
            elif layer.reason != NO_WEIGHT:
                causes[layer.key] = _Cause(f"a product can't be quantized ({layer.reason})")
        return causes

    @cached_property
    def _fusions(self) -> Mapping[str, list[Match]]:
        """Layers that aren't merged leave no node between them, so those matches are left out."""
        matches = defaultdict(list)
        for match in order.fuse(self._model).matches:
            if match.kind != MergeLayers.kind:
                matches[match.key].append(match)
        return matches


def _declined(match: Match, cure: str | None = None) -> _Cause:
    return _Cause(f"the {match.kind} isn't fused, as {match.reason}", match.cure or cure)

"""This module measures the scales of an INT8 cache: one for each column of each head's keys and values."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import ValueInfoProto

from mixq_onnx.data import Feeds
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.schemas import element_types
from mixq_onnx.ops.heads import pairing
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.generation.convert import with_grouped_queries
from mixq_onnx.passes.generation.int8_cache import Scales
from mixq_onnx.passes.normalize.call import Call
from mixq_onnx.passes.normalize.grouped_query import GroupedQuery, has_grouped_query
from mixq_onnx.quantization.calibration.runner import StagedRun
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.progress import Progress

_LEAST_SHARE = 1e-3  # of the largest scale in a cache. No column is taken to be all zeros.
_MARGIN = 1.08  # Other texts go a little beyond the samples, and clipping costs more than coarser steps do.


class Cache(NamedTuple):
    past: str
    present: str
    head_size: int
    is_paged: bool
    partners: np.ndarray
    """For each of the first columns, the one with which RoPE mixes it."""


def find_caches(source: Model) -> list[Cache]:
    """Return a prepared decoder's caches, or refuse a model that can't have them in INT8."""
    try:
        is_grouped = any(map(has_grouped_query, source.proto.graph.node))
        return list(_caches(source if is_grouped else with_grouped_queries(source, most_tokens=1)))
    except Declined as reason:
        raise MixQError(f"{source.name} can't have --cache int8: {reason}") from reason


def _caches(model: Model) -> Iterator[Cache]:
    editor = Editor(model)
    types, inputs = element_types(model, editor.types), {value.name for value in model.inputs}
    for node in filter(has_grouped_query, editor.graph.node):
        op = GroupedQuery.parse(call := Call(node, editor.shapes, types))
        if op.cache_scales:
            raise Declined("its cache is quantized already")
        if not {op.past_key, op.past_value} <= inputs or not {*node.output[1:3]} <= editor.flow.graph_outputs:
            raise Declined(f"the cache of '{node.name}' is not among its inputs and outputs")
        rotary_size = 2 * call.width(op.rotary_tables[0]) if op.rotary_tables else 0
        sizes = op.head_size, bool(op.page_table)
        yield Cache(op.past_key, node.output[1], *sizes, pairing(rotary_size, op.interleaved)[0])
        yield Cache(op.past_value, node.output[2], *sizes, np.arange(0))


def measure_scales(source: Model, caches: list[Cache], feeds: Feeds, folder: Path | None, progress: Progress) -> Scales:
    """Return the scales with which nothing that the samples put into the caches is clipped, at any position.

    RoPE turns each pair of a key's columns by an angle that grows with the position. So both get the pair's length,
    which is the most that either can be in a text longer than the samples.
    """
    editor, outputs = Editor(source), {}
    for cache in caches:
        b, turned = editor.builder("cache"), len(cache.partners)
        squares = b("Pow", b.fp32(cache.present), 2.0)
        if turned:
            partners = np.concatenate([cache.partners, np.arange(turned, cache.head_size)])
            is_turned = (np.arange(cache.head_size) < turned).astype(np.float32)
            squares = b("Add", squares, b("Mul", b("Gather", squares, partners, axis=3), is_turned))
        by_sequence = b.reduce("ReduceMax", squares, 1 if cache.is_paged else 2, keepdims=False)
        outputs[cache.past] = b.reduce("ReduceMax", by_sequence, 0, keepdims=False)
        editor.insert(editor.flow.producer[cache.present], b.nodes)
    del editor.graph.output[:]
    editor.graph.output.extend(ValueInfoProto(name=name) for name in outputs.values())
    watched = editor.settle()
    run = StagedRun(watched, feeds, keep=len(feeds), folder=folder, progress=progress, title="Watching the cache")
    seen, scales = [*map(run.run().outputs, range(len(feeds)))], {}
    for past, name in outputs.items():
        peaks = np.sqrt(np.max([sample[name] for sample in seen], axis=0))[:, None]
        if not np.isfinite(peaks).all() or not peaks.any():
            raise MixQError(f"{source.name} can't have --cache int8: '{past}' gets only zeros, NaN or infinity")
        scales[past] = (np.maximum(peaks, _LEAST_SHARE * peaks.max()) * _MARGIN / 127).astype(np.float32)
    return scales

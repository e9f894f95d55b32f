"""Feeds from text: cutting records into sequences of tokens, and those into samples."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mixq_onnx.data.chats import ChatTemplate, chat_template
from mixq_onnx.data.dataset import Dataset
from mixq_onnx.data.feeds import Feed, Record, Sample, spaced
from mixq_onnx.data.filling import FILLERS, Batch, is_cross_cache, length_axis, with_cache_sizes
from mixq_onnx.data.inputs import Input
from mixq_onnx.data.parked import Records
from mixq_onnx.data.roles import Role, role_of
from mixq_onnx.data.tokens import DEFAULT_MOST_LINES, Encoded, Tokenizer
from mixq_onnx.support.choices import announce
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import listed

LONGEST_LINE = 256
"""In tokens. Every common model has at least this many positions."""
_LONGEST_RECORD = 2048
_MOST_CHATS = 2048  # A template is slow, and these are ample to choose the samples from.


def text_samples(
    data: Dataset,
    found: Iterable[Record],
    inputs: Sequence[Input],
    source: str | os.PathLike[str],
    count: int | None,
    window: int | None,
) -> list[Sample]:
    path = Path(data)
    inputs = [spec for spec in with_cache_sizes(inputs, data.cache_sizes) if _is_filled(spec, inputs)]
    roles = text_roles(inputs, path)
    ids = next(spec for spec in inputs if roles[spec] is Role.IDS)
    batch, length = ids.fixed(0) or 1, ids.fixed(1)
    if length and window and window > length:
        raise MixQError(f"a window of {window} tokens is longer than the model's fixed length of {length}")
    if length and Role.MASK not in roles.values():
        window = length  # Without a mask, padding would count as text.
    tokenizer, rows, parked = Tokenizer(source), count and count * batch, Records(found)
    if not parked:
        raise MixQError(f"{path}: no samples. The file has no text.")
    records: Sequence[Record] = parked
    are_whole = not window and (parked.has_answers or len(records[0].texts) > 1)
    if window and (len(records[0].texts) > 1 or data.columns.label or data.columns.group):
        cause = "--window" if window != length else "a model of fixed length with no mask"
        raise MixQError(f"{path}: {cause} joins the rows, so it can't take pairs, labels or groups")
    if are_whole:
        records = _with_whole_groups(records, rows or (None if parked.has_answers else DEFAULT_MOST_LINES))
    if parked.has_chats:
        records = records if are_whole else spaced(records, max(rows or 0, _MOST_CHATS))
        records = _through_template(data, records, tokenizer, chat_template(data.settings, source))
    if window:
        if not (sequences := tokenizer.windows(records, window, rows)):
            raise MixQError(f"{path}: no samples. The text is shorter than one window of {window} tokens.")
    elif are_whole:
        longest = length or min(data.settings.most_tokens() or LONGEST_LINE, _LONGEST_RECORD)
        sequences = tokenizer.whole(records, longest)
        if cut := sum(sequence.is_cut for sequence in sequences):
            announce(f"{path}: rows of more than {longest} tokens are cut off there: {cut:,} of {len(sequences):,}.")
    else:
        sequences = tokenizer.lines(
            records, length or min(data.settings.most_tokens() or LONGEST_LINE, LONGEST_LINE), rows
        )

    def read(first: int) -> Feed:
        tokens = padded([sequences[(first + row) % len(sequences)] for row in range(batch)], length, tokenizer.pad_id)
        return {spec.name: FILLERS[roles[spec]](tokens, spec) for spec in inputs}

    return [
        Sample(
            f"{path}, sample {index}", partial(read, first), tuple(x.record for x in sequences[first : first + batch])
        )
        for index, first in enumerate(range(0, len(sequences), batch))
    ]


def _through_template(
    data: Dataset, records: Sequence[Record], tokenizer: Tokenizer, template: ChatTemplate | None
) -> Sequence[Record]:
    """Return the records with each chat's text as the model is given it."""
    if template is None:
        announce(f"{data.path}: the model has no chat template, so each turn is read as a line 'role: content'.")
        return records
    return [
        replace(record, texts=(tokenizer.unframed(template.render(record.turns, record.origin)),))
        if record.turns
        else record
        for record in records
    ]


def _with_whole_groups(records: Sequence[Record], count: int | None) -> list[Record]:
    """Return about `count` evenly spaced records. A group is taken whole or not at all."""
    if count is None or records[0].group is None:
        return spaced(records, count)
    groups = list(dict.fromkeys(record.group for record in records))
    chosen = set(spaced(groups, max(1, count * len(groups) // len(records))))
    return [record for record in records if record.group in chosen]


def padded(sequences: Sequence[Encoded], length: int | None, pad_id: int, *, left: bool = False) -> Batch:
    lengths = np.array([len(sequence.ids) for sequence in sequences])
    mask = np.arange(length or lengths.max()) < lengths[:, None]
    mask = mask[:, ::-1] if left else mask
    ids, types = np.full(mask.shape, pad_id, np.int64), np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate([sequence.ids for sequence in sequences])
    types[mask] = np.concatenate([np.broadcast_to(sequence.types, len(sequence.ids)) for sequence in sequences])
    return Batch(ids, mask, types, pad_id)


def _is_filled(spec: Input, inputs: Sequence[Input]) -> bool:
    """Return whether text fills an input. It fills some with a default, as a mask's can't fit every length."""
    if not spec.optional:
        return True
    like_the_ids = any(role_of(other.name) is Role.IDS and other.shape == spec.shape for other in inputs)
    is_dynamic = any(isinstance(size, str) for size in spec.shape or ())
    return role_of(spec.name) not in (None, Role.CACHE) and (like_the_ids or is_dynamic)


def text_roles(inputs: Sequence[Input], path: object) -> dict[Input, Role | None]:
    """Return what each input is filled with, or raise if text can't fill it."""
    roles = {spec: role_of(spec.name) for spec in inputs}
    unknown = [spec for spec in inputs if roles[spec] is None]
    if Role.IDS not in roles.values() and len(unknown) == 1 and unknown[0].dtype.kind in "iu":
        roles[unknown.pop()] = Role.IDS
    unknown += [spec for spec in inputs if is_cross_cache(spec.name)]
    advice = "Give the samples as .npz files or from a load_data script."
    if any("encoder" in spec.name or is_cross_cache(spec.name) for spec in unknown):
        advice = f"It comes from an encoder: name the folder that has all the model's graphs. Or {advice.lower()}"
    elif unclear := [spec for spec in inputs if roles[spec] is Role.CACHE and length_axis(spec) is None]:
        advice = f"Nothing tells which axis of {list(unclear[0].shape or ())} is the cache's length. {advice}"
        unknown += unclear
    if unknown or Role.IDS not in roles.values():
        names = listed([spec.name for spec in unknown or inputs])
        raise MixQError(f"{path}: text can't fill the model's input {names}. {advice}")
    return roles

"""Made-up inputs for an export: one feed to trace it with, and others, of other sizes, to check it with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Axes = tuple[str | int, ...]
"""A shape: a name for each dynamic dimension and a size for each fixed one."""
Tensors = dict[str, Any]

# All different and above 1, so that tracing neither fixes a dimension nor takes two for the same.
_TRACED = {"batch": 2, "sequence": 7, "target": 5, "past": 3, "samples": 16_000}
_CHECKED = (
    {"batch": 3, "sequence": 9, "target": 2, "past": 4, "samples": 12_345},
    {"batch": 1, "sequence": 140, "target": 1, "past": 0, "samples": 20_000},  # beyond a small attention window
)
_NEXT_TOKEN = {"batch": 1, "sequence": 1, "target": 1, "past": 6}
_MOST_IDS = 1000


@dataclass(frozen=True)
class Inputs:
    axes: Mapping[str, Axes]
    feeds: Sequence[Tensors]
    """The first is for tracing."""

    def first_rows(self) -> "Inputs":
        """Return these inputs with a fixed batch of one."""
        feeds = [{name: tensor[:1] for name, tensor in feed.items()} for feed in self.feeds]
        return Inputs({name: (1, *shape[1:]) for name, shape in self.axes.items()}, feeds)

    def only(self, names: Sequence[str]) -> "Inputs":
        feeds = [{name: feed[name] for name in names} for feed in self.feeds]
        return Inputs({name: self.axes[name] for name in names}, feeds)


def make_inputs(axes: Mapping[str, Axes], model: Any) -> Inputs:
    """Make up tokens, masks, caches and plain arrays for a model of `transformers`."""
    config, is_cached = model.config.get_text_config(), any("total" in shape for shape in axes.values())
    positions = max(getattr(config, "max_position_embeddings", None) or 0, 0)
    feeds = []
    for sizes in (_TRACED, *_CHECKED, *([_NEXT_TOKEN] if is_cached else [])):
        length = min(sizes["sequence"], positions - 2) if positions else sizes["sequence"]  # RoBERTa skips two.
        sizes = sizes | {"sequence": length, "total": sizes["past"] + length}
        shapes = {name: sized(shape, sizes) for name, shape in axes.items()}
        feed = {name: _fill(name, shape, sizes["past"], config) for name, shape in shapes.items()}
        feeds.append({name: x.to(model.dtype) if x.is_floating_point() else x for name, x in feed.items()})
    return Inputs(axes, feeds)


def sized(axes: Axes, sizes: Mapping[str, int]) -> list[int]:
    return [sizes[axis] if isinstance(axis, str) else axis for axis in axes]


def noise(shape: Sequence[int]) -> Any:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def padded_mask(shape: Sequence[int]) -> Any:
    """Return a mask whose first row ends in padding. Traced on a mask of all ones, a model may drop its masking."""
    mask = torch.ones(shape, dtype=torch.int64)
    if shape[0] > 1 and shape[-1] > 1:
        mask[0, ..., -max(shape[-1] // 8, 1) :] = 0
    return mask


def _fill(name: str, shape: Sequence[int], past: int, config: Any) -> Any:
    if name.endswith("_mask"):
        return padded_mask(shape)
    if name == "position_ids":
        return torch.arange(past, past + shape[1]).repeat(shape[0], 1)
    if name == "token_type_ids":
        return (noise(shape) > 0).long()
    return _tokens(shape, config) if name.endswith("_ids") else noise(shape)


def _tokens(shape: Sequence[int], config: Any) -> Any:
    """Return ordinary tokens, with an end token and padding as in `padded_mask`. Some heads look for those."""
    pad, end = (getattr(config, f"{kind}_token_id", None) for kind in ("pad", "eos"))
    vocabulary = range(getattr(config, "vocab_size", _MOST_IDS))
    ordinary = torch.tensor([token for token in vocabulary[:_MOST_IDS] if token not in (pad, end)])
    ids = ordinary[torch.randint(len(ordinary), tuple(shape), generator=torch.Generator().manual_seed(0))]
    mask = padded_mask(shape)
    if isinstance(end, int) and end in vocabulary:
        ids[torch.arange(shape[0]), mask.sum(1) - 1] = end
    return ids.where(mask == 1, pad) if isinstance(pad, int) and pad in vocabulary else ids

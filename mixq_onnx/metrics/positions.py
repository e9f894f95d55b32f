"""This module says which positions of an output are real tokens, and which token follows each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mixq_onnx.data.filling import is_cross_cache
from mixq_onnx.data.roles import Role, role_of
from mixq_onnx.metrics.masks import real_tokens


@dataclass(frozen=True)
class Tokens:
    """This describes the sequence that an output runs along."""

    ids: np.ndarray | None  # [batch, length]
    mask: np.ndarray | None  # [batch, cached + length], true where real
    batch: int | None

    @classmethod
    def of(cls, feed: Mapping[str, np.ndarray], output: str, *, proved_masks: bool = False) -> "Tokens":
        """Find an output's sequence in a feed. With `proved_masks`, a mask means what its name says."""
        found = {_role(name): name for name, array in feed.items() if array.ndim == 2}
        unnamed = [name for name, array in feed.items() if _role(name) is None and array.dtype.kind in "iu"]
        if Role.IDS not in found and len(unnamed) == 1 and feed[unnamed[0]].ndim == 2:
            found[Role.IDS] = unnamed[0]
        is_decoder = "encoder_attention_mask" in feed  # A decoder on its own: that mask is of the other sequence.
        if "encoder" in output:
            ids, mask = None if is_decoder else found.get(Role.IDS), found.get(Role.MASK)
        elif Role.DECODER_IDS in found:
            ids, mask = found[Role.DECODER_IDS], found.get(Role.DECODER_MASK)
        elif is_decoder:
            ids = found.get(Role.IDS)
            mask = "attention_mask" if "attention_mask" in feed else found.get(Role.DECODER_MASK)
        else:
            ids, mask = found.get(Role.IDS), found.get(Role.MASK)
        tokens, real = feed[ids] if ids else None, None
        if mask and feed[mask].ndim == 2 and not _is_of_a_fixed_cache(feed, feed[mask], tokens):
            content = _features(feed, feed[mask]) if tokens is None else tokens
            real = real_tokens(mask, feed[mask], content, proved=proved_masks)
        batch = next((len(array) for array in feed.values() if array.ndim > 1), None)
        return cls(None if "encoder" in output else tokens, real, batch)

    def real(self, output: str, shape: tuple[int, ...], dynamic_width: bool) -> np.ndarray | None:
        """Return a mask over the leading axes of an output, or None if all of it counts. A sample never goes unseen."""
        real = self._along(output, shape, dynamic_width)
        return real if real is not None and real.any() else None

    def has_one_score_each(self, output: str, shape: tuple[int, ...], dynamic_width: bool) -> bool:
        """Tell [batch, tokens] from [batch, features], of which there may happen to be as many."""
        fits = any(known is not None and known.shape == shape for known in (self.ids, self.mask))
        return fits and (dynamic_width or bool(re.match("start|end|token", output)))

    def _along(self, output: str, shape: tuple[int, ...], dynamic_width: bool) -> np.ndarray | None:
        if self.mask is None or len(shape) < 2 or shape[0] != len(self.mask):
            return None
        total = self.mask.shape[1]
        if len(shape) == 4 and shape[2] == total:  # A cache or attention map: [batch, heads, tokens, ...]
            return np.broadcast_to(self.mask[:, None], shape[:3])
        if len(shape) == 2 and not self.has_one_score_each(output, shape, dynamic_width):
            return None
        if shape[1] == total or (self.ids is not None and shape[1] == self.ids.shape[1] < total):
            return self.mask[:, total - shape[1] :]
        return None

    def following(self, shape: tuple[int, ...], real: np.ndarray | None) -> np.ndarray | None:
        """Return the next token at each position of logits [batch, length, vocabulary], or -1 where there is none."""
        if self.ids is None or len(shape) != 3 or self.ids.shape != shape[:2] or self.ids.dtype.kind not in "iu":
            return None
        ids = self.ids.astype(np.int64) if real is None else np.where(real, self.ids.astype(np.int64), -1)
        if ids.max(initial=0) >= shape[2]:
            return None  # These logits score labels, not tokens.
        return np.pad(ids[:, 1:], [(0, 0), (0, 1)], constant_values=-1)


def _role(name: str) -> Role | None:
    """Return an input's role. Text can't fill a mask that is named after the padding, but it is a mask all the same."""
    return role_of(name) or (Role.MASK if re.fullmatch(r"(src_)?(key_)?pad(ding)?_mask", name, re.IGNORECASE) else None)


def _features(feed: Mapping[str, np.ndarray], mask: np.ndarray) -> np.ndarray | None:
    """Return the input that a mask covers in a model with no token ids, such as embeddings or sound."""
    return next((x for name, x in feed.items() if _role(name) is None and x.shape[:2] == mask.shape), None)


def _is_of_a_fixed_cache(feed: Mapping[str, np.ndarray], mask: np.ndarray, ids: np.ndarray | None) -> bool:
    """Return whether a mask spans a cache's whole room, so that its last columns needn't be the new tokens."""
    caches = (x for name, x in feed.items() if role_of(name) is Role.CACHE and not is_cross_cache(name) and x.ndim > 2)
    return ids is not None and ids.shape != mask.shape and any(x.shape[-2] == mask.shape[1] for x in caches)


def real_rows(feed: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    """Return which of a layer's input rows, [batch, tokens] flattened, are real tokens.

    Where an encoder's and a decoder's sequence both fit their number, a row counts only if it is real in both.
    """
    keep = np.ones(count, bool)
    for side in ("encoder", "decoder"):
        tokens = Tokens.of(feed, side)
        if tokens.mask is not None and tokens.mask.size and not count % len(tokens.mask):
            batch = len(tokens.mask)
            real = tokens.real(side, (batch, count // batch, 1), False)
            keep &= True if real is None else real.ravel()
    return keep

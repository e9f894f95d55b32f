"""This module says which positions of an output are real tokens, and which token follows each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mixq_onnx.data.roles import Role, role_of


@dataclass(frozen=True)
class Tokens:
    """This describes the sequence that an output runs along."""

    ids: np.ndarray | None  # [batch, length]
    mask: np.ndarray | None  # [batch, cached + length], true where real

    @classmethod
    def of(cls, feed: Mapping[str, np.ndarray], output: str) -> "Tokens":
        found = {role_of(name): array for name, array in feed.items() if array.ndim == 2}
        unnamed = [array for name, array in feed.items() if role_of(name) is None and array.dtype.kind in "iu"]
        if Role.IDS not in found and len(unnamed) == 1 and unnamed[0].ndim == 2:
            found[Role.IDS] = unnamed[0]
        if "encoder" in output:
            ids, mask = None, found.get(Role.MASK)
        elif Role.DECODER_IDS in found:
            ids, mask = found[Role.DECODER_IDS], found.get(Role.DECODER_MASK)
        elif "encoder_attention_mask" in feed:  # A decoder on its own: that mask is of the other sequence.
            ids, mask = found.get(Role.IDS), feed.get("attention_mask", found.get(Role.DECODER_MASK))
        else:
            ids, mask = found.get(Role.IDS), found.get(Role.MASK)
        if mask is not None:
            mask = mask == 0 if (mask < 0).any() else mask != 0  # An additive mask is negative where padded.
        return cls(ids, mask)

    def real(self, output: str, shape: tuple[int, ...], dynamic_width: bool) -> np.ndarray | None:
        """Return a mask over the leading axes of an output, or None if it has no token axis."""
        if self.mask is None or len(shape) < 2 or shape[0] != len(self.mask):
            return None
        total = self.mask.shape[1]
        if len(shape) == 4 and shape[2] == total:  # A cache or attention map: [batch, heads, tokens, ...]
            return np.broadcast_to(self.mask[:, None], shape[:3])
        if len(shape) == 2 and not (dynamic_width or re.match("start|end|token", output)):
            return None  # [batch, features], though there may happen to be as many features as tokens.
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

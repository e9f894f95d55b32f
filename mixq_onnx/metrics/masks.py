"""Reading a padding mask, whichever of its values marks the real tokens.

What is read as padding isn't judged, so a wrong reading would hide a broken model. A name alone therefore never
decides. Where the evidence doesn't either, there is no padding, and every position is judged.
"""

import numpy as np

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import model_nodes
from mixq_onnx.ops import Attention

_HIDING = -100  # An additive mask hides a token with this or less. Anything milder may be a bias.
_WEAK, _STRONG = 1, 2
_CONVINCING = 2


def real_tokens(name: str, mask: np.ndarray, content: np.ndarray | None, *, proved: bool = False) -> np.ndarray:
    """Return where a mask [batch, length] marks real tokens, which is everywhere if it can't be told.

    `content` is the input that it masks, [batch, length, ...]. `proved` says that the graph bears the name out.
    """
    values = mask.astype(np.float64)
    if (values < 0).any():
        return values > _HIDING
    marked, everything = values != 0, np.ones(mask.shape, bool)
    if marked.all() or not marked.any():  # No sample is all padding, so this one has none.
        return everything
    by_name = -1 if "pad" in name.lower() else 1
    if proved:
        return marked if by_name > 0 else ~marked
    lead = _WEAK * (by_name + int(np.sign(_tidiness(marked) - _tidiness(~marked))))
    lead += _STRONG * (_plausibility(marked, content) - _plausibility(~marked, content))
    return everything if abs(lead) < _CONVINCING else marked if lead > 0 else ~marked


def removes_padding(model: Model) -> bool:
    """Return whether a model packs its tokens, which it was made to only where the graph bore out the mask's name."""
    ops = (Attention.named(node.op_type) for node in model_nodes(model.proto))
    return any(op and op.layout == "varlen" for op in ops)


def _tidiness(real: np.ndarray) -> int:
    """Return 2 if padding only follows the tokens, 1 if it doesn't interrupt them, and otherwise 0."""
    starts = (real[:, 1:] & ~real[:, :-1]).sum(1)
    return 2 if not starts.any() else int((starts + real[:, 0] <= 1).all())


def _plausibility(real: np.ndarray, content: np.ndarray | None) -> int:
    """Count the signs of real padding: every sequence has a token, and one value fills all the rest."""
    signs = int(real.any(1).all())
    if content is not None and content.shape[:2] == real.shape:
        filling = content[~real]
        signs += int((filling == filling[0]).all())
    return signs

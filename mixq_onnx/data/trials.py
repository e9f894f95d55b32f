"""Trials: a user's text again, in the shapes that its samples lack. Those are padded batches and long rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from mixq_onnx.data.feeds import Feed, Record, Sample, spaced
from mixq_onnx.data.filling import FILLERS
from mixq_onnx.data.inputs import Input
from mixq_onnx.data.roles import Role
from mixq_onnx.data.settings import Settings
from mixq_onnx.data.text import padded, text_roles
from mixq_onnx.data.tokens import Tokenizer

_LENGTHS = (45, 22, 7)  # Of a padded batch's rows. None is a multiple of a kernel's tile.
_LONGEST, _LONGEST_IF_UNKNOWN = 2048, 512


@dataclass(frozen=True)
class Shapes:
    """These are the trials to make."""

    longest: int
    """The tokens in the long row, or 0 for none."""
    pads_left: bool


def longest_trial(settings: Settings) -> int:
    """Return as many tokens as a model takes, within reason."""
    most = settings.most_tokens() or settings.generation().get("context_length") or _LONGEST_IF_UNKNOWN
    return min(most - most % 8, _LONGEST)  # RoBERTa's 514 positions hold 512 tokens.


def text_trials(
    records: Sequence[Record], inputs: Sequence[Input], tokenizer: Tokenizer, shapes: Shapes
) -> list[Sample]:
    """Return the trials that a model's fixed sizes allow. The same `inputs` have been filled with text before."""
    roles = text_roles(inputs, "the trials")
    ids = next(spec for spec in inputs if roles[spec] is Role.IDS)
    batch, length = ids.fixed(0), ids.fixed(1)
    width = length or min(_LENGTHS[0], shapes.longest or _LENGTHS[0])

    def read(lengths: Sequence[int], width: int, left: bool) -> Feed:
        firsts = spaced(range(len(records)), len(lengths)) * len(lengths)
        rows = [tokenizer.stretched([*records[at:], *records[:at]], n) for at, n in zip(firsts, lengths, strict=False)]
        tokens = padded(rows, width, tokenizer.pad_id, left=left)
        return {spec.name: FILLERS[roles[spec]](tokens, spec) for spec in inputs}

    trials = []
    if Role.MASK in roles.values() or ids.is_paged:
        # A single row is a short one, or it would have no padding.
        uneven = [width, *(min(_LENGTHS[1 + row % 2], width - 1) for row in range((batch or len(_LENGTHS)) - 1))]
        uneven = uneven if len(uneven) > 1 else [min(_LENGTHS[2], width - 1)]
        for side in islice(("right", "left"), 1 + (shapes.pads_left and not ids.is_paged)):
            trials.append(Sample(f"a batch padded on the {side}", partial(read, uneven, width, side == "left")))
    elif batch is None:
        trials.append(Sample(f"a batch of {len(_LENGTHS)}", partial(read, [width] * len(_LENGTHS), width, False)))
    if longest := shapes.longest and (length or shapes.longest):
        trials.append(Sample(f"a text of {longest:,} tokens", partial(read, [longest] * (batch or 1), longest, False)))
    return trials

"""Greedy continuations of a few samples by both models, and where they part."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mixq_onnx.data import Feeds
from mixq_onnx.data.feeds import spaced
from mixq_onnx.execution.generation import Generator, Step
from mixq_onnx.support.progress import Progress, counted

_NEW_TOKENS, _LONGEST_PROMPT = 24, 32


@dataclass(frozen=True)
class Continuation:
    sample: str
    prompt: str
    """The text that was continued, or for an encoder-decoder what its encoder was given."""
    shared: str
    """What both models wrote before they parted. `source` and `quantized` are what each wrote from there on."""
    source: str
    quantized: str
    tokens: int
    """How many the source wrote."""
    same_tokens: int


def continuations(
    source: Callable[[], Generator],
    quantized: Callable[[], Generator],
    prompts: Feeds,
    count: int,
    decode: Callable[[Sequence[int]], str],
    progress: Progress,
) -> tuple[Continuation, ...]:
    """Generate with one model after the other, so that memory never holds both."""
    chosen = spaced(range(len(prompts)), count)

    def generated(generator: Generator, title: str) -> Iterator[tuple[list[int], list[int]]]:
        for index in counted(chosen, f"Generating with the {title} model", len(chosen), progress):
            start = next(generator.starts(prompts[index]))
            if not generator.has_encoder:
                start = replace(start, tokens=start.tokens[: min(max(len(start.tokens) // 2, 2), _LONGEST_PROMPT)])
                if title == "source" and index == chosen[0] and not _is_causal(generator, start):
                    return
            yield start.tokens, generator.generate(start, _NEW_TOKENS).tokens[len(start.tokens) :]

    if not (expected := list(generated(source(), "source"))):
        return ()
    found, generator = [], quantized()
    for index, (start, before), (_, after) in zip(chosen, expected, generated(generator, "quantized"), strict=True):
        same = next((at for at, (a, b) in enumerate(zip(before, after, strict=False)) if a != b), len(before))
        record = next(iter(prompts.samples[index].records), None)
        lead, prompt = (
            ([], " | ".join(record.texts if record else ())) if generator.has_encoder else (start, decode(start))
        )
        head = [*lead, *before[:same]]
        shared = decode(head).removeprefix(decode(lead))
        rests = [decode([*lead, *tokens]).removeprefix(decode(head)) for tokens in (before, after)]
        origin = record.origin if record else prompts.origin(index)
        found.append(Continuation(origin, prompt, shared, rests[0], rests[1], len(before), same))
    return tuple(found)


def _is_causal(generator: Generator, start: Step) -> bool:
    """Return whether a token's logits ignore what follows it. Those of a masked language model don't."""
    if generator.later:
        return True
    first, second = (generator.call(replace(start, tokens=[*start.tokens, token]))[0][:-1] for token in (0, 1))
    return bool(np.allclose(first, second, rtol=1e-3, atol=1e-3))

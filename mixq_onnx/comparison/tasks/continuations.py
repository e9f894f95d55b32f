"""Greedy continuations of a few samples by both models, and where they part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mixq_onnx.data import Feed, Feeds
from mixq_onnx.data.feeds import Record, spaced
from mixq_onnx.execution.generation import Generator, Step
from mixq_onnx.support.progress import Progress, tracked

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
    chosen, generator = spaced(range(len(prompts)), count), source()
    if not (generator.has_encoder or _is_causal(generator, _start(generator, prompts[0]))):
        return ()

    def written(generator: Generator, title: str) -> list[tuple[list[int], list[int]]]:
        indices = tracked(chosen, f"Generating with the {title} model", len(chosen), progress)
        starts = (_start(generator, prompts[index]) for index in indices)
        return [(start.tokens, generator.generate(start, _NEW_TOKENS).tokens) for start in starts]

    expected = written(generator, "source")
    found, generator = [], quantized()
    for index, (start, before), (_, after) in zip(chosen, expected, written(generator, "quantized"), strict=True):
        record = next(iter(prompts.samples[index].records), Record(prompts.origin(index)))
        prompt = " | ".join(record.texts) if generator.has_encoder else decode(start)
        same = next((at for at, (a, b) in enumerate(zip(before, after, strict=False)) if a != b), len(before))
        head = decode(before[:same])  # A token's text depends on those before it, so each text is decoded whole.
        shared = head.removeprefix(decode(start))
        first, second = (decode(tokens).removeprefix(head) for tokens in (before, after))
        found.append(
            Continuation(record.origin, prompt, shared, first, second, len(before) - len(start), same - len(start))
        )
    return tuple(found)


def _start(generator: Generator, prompt: Feed) -> Step:
    """Return the first step. A model with no encoder continues the first half of the text."""
    start = next(generator.starts(prompt))
    length = min(max(len(start.tokens) // 2, 2), _LONGEST_PROMPT)
    return start if generator.has_encoder else replace(start, tokens=start.tokens[:length])


def _is_causal(generator: Generator, start: Step) -> bool:
    """Return whether a token's logits ignore what follows it. Those of a masked language model don't."""
    if generator.later:
        return True
    first, second = (generator.call(replace(start, tokens=[*start.tokens, token]))[0][:-1] for token in (0, 1))
    return bool(np.allclose(first, second, rtol=1e-3, atol=1e-3))

"""Generating from a user's prompts, and keeping the steps as samples for a decoder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mixq_onnx.data import Feed, Feeds
from mixq_onnx.data.feeds import Sample, spaced
from mixq_onnx.data.filling import is_cross_cache
from mixq_onnx.data.inputs import Input
from mixq_onnx.execution.generation import Decoder, Generator, Step
from mixq_onnx.support.progress import Progress, tracked
from mixq_onnx.support.scratch import Scratch

_GENERATED_TOKENS, _FEWEST_STEPS, _MOST_STEPS = 1024, 4, 64  # in all, and for one sample
_CACHED_STEPS, _CACHED_SAMPLES = 256, 64


class Runs:
    """Making it generates from every prompt. A prompt is cut to leave room within `most_tokens`."""

    def __init__(self, generator: Generator, prompts: Feeds, most_tokens: int, progress: Progress) -> None:
        count = int(np.clip(_GENERATED_TOKENS // len(prompts), _FEWEST_STEPS, _MOST_STEPS))
        with_cache, scratch = set(spaced(range(len(prompts)), _CACHED_SAMPLES)), Scratch()
        self._runs: list[_Run] = []
        for index, prompt in enumerate(tracked(prompts, "Generating", len(prompts), progress)):
            for start in generator.starts(prompt):
                if not generator.has_encoder:  # The new tokens need positions too.
                    room = max(most_tokens, len(start.tokens)) - count
                    start = replace(start, tokens=start.tokens[: max(room, len(start.tokens) // 2, 1)])
                end = generator.generate(start, count)
                end = end if index in with_cache else replace(end, cache={})
                self._runs.append(_Run.parked(prompts.origin(index), len(start.tokens), end, scratch))
        self._cached = set(spaced([(run, n) for run in self._runs for n in run.cached_lengths], _CACHED_STEPS))

    def feeds(self, decoder: Decoder) -> Feeds:
        """Return the steps that this decoder takes."""
        steps = [step for run in self._runs for step in run.samples(decoder, self._cached)]
        return Feeds(steps, [*map(Input.of, decoder.model.inputs)])


@dataclass(frozen=True, eq=False)
class _Run:
    """One generated sequence, parked on disk. An earlier step's cache is the start of the last one's."""

    origin: str
    prompt_length: int
    tokens: list[int]
    context: Mapping[str, Callable[[], np.ndarray]]
    cache: Mapping[str, Callable[[], np.ndarray]]

    @classmethod
    def parked(cls, origin: str, prompt_length: int, end: Step, scratch: Scratch) -> "_Run":
        context, cache = ({name: scratch.keep(x) for name, x in feed.items()} for feed in (end.context, end.cache))
        return cls(origin, prompt_length, end.tokens, context, cache)

    @property
    def cached_lengths(self) -> range:
        """The number of tokens in each cached step."""
        return range(self.prompt_length + 1, len(self.tokens) + 1) if self.cache else range(0)

    def samples(self, decoder: Decoder, chosen: set[tuple["_Run", int]]) -> list[Sample]:
        """Return a first step on the whole sequence, and the chosen cached steps, as far as the graph takes them."""
        first = [Sample(self.origin, partial(self._feed, decoder, None))] if decoder.can_start else []
        lengths = [n for n in self.cached_lengths if decoder.caches and (self, n) in chosen]
        return first + [Sample(f"{self.origin}, token {n}", partial(self._feed, decoder, n)) for n in lengths]

    def _feed(self, decoder: Decoder, length: int | None) -> Feed:
        names = {spec.name for spec in decoder.inputs}
        context = {name: read() for name, read in self.context.items() if name in names}
        if length is None:
            return decoder.feed(Step(context, self.tokens[:-1], {}))
        cache = {
            name: read() if is_cross_cache(name) else read().take(range(length - 1), decoder.caches[name])
            for name, read in self.cache.items()
        }
        return decoder.feed(Step(context, self.tokens[:length], cache))

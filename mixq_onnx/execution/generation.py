"""Generating tokens greedily, as a model is used: its encoder, the decoder's first step, and then cached steps."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from mixq_onnx.data import Feed
from mixq_onnx.data.filling import (
    FILLERS,
    Batch,
    CacheSize,
    is_branch_switch,
    is_cross_cache,
    length_axis,
    with_cache_sizes,
)
from mixq_onnx.data.inputs import Input, conform
from mixq_onnx.data.roles import Role, role_of
from mixq_onnx.execution.cpu import runtime_errors
from mixq_onnx.execution.embedder import Embedder, embedded, token_inputs
from mixq_onnx.execution.runner import Opener, Runner, on_cpu
from mixq_onnx.graph.model import Model
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import listed

_HIDDEN, _ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
_OWN_TOKENS = {Role.DECODER_IDS: Role.IDS, Role.DECODER_MASK: Role.MASK}


@dataclass(frozen=True)
class Step:
    """All that a decoder is given in one call, for one sequence."""

    context: Feed
    """What stays the same in every step, such as the encoder's result."""
    tokens: list[int]
    cache: Feed
    """The keys and values of all tokens but the last, by input. The first step has none."""


class Decoder:
    """A graph that gives the next token's logits. It may hold the encoder too, or take its tokens from an embedder."""

    def __init__(self, model: Model, cache_sizes: Mapping[str, CacheSize], embedder: Embedder | None = None) -> None:
        self.model, self.embedder = model, embedder
        self.inputs = with_cache_sizes([*map(Input.of, token_inputs(model, embedder))], cache_sizes)
        names = [spec.name for spec in self.inputs]
        self.caches = {spec.name: length_axis(spec) for spec in self.inputs if role_of(spec.name) is Role.CACHE}
        self.is_merged = any(map(is_branch_switch, names))
        self.holds_encoder = Role.DECODER_IDS in map(role_of, names)
        self.needs_encoder = not self.holds_encoder and (_HIDDEN in names or any(map(is_cross_cache, names)))

    @property
    def can_start(self) -> bool:
        """Whether it takes a first step, which has no cache."""
        ids = [spec for spec in self.inputs if role_of(spec.name) is Role.IDS]
        takes_one_token = "with_past" in Path(self.model.name).name or any(spec.fixed(1) == 1 for spec in ids)
        is_later_step = takes_one_token or any(map(is_cross_cache, self.caches))
        return self.is_merged or not (self.caches and is_later_step)

    def feed(self, step: Step) -> Feed:
        ids = np.array([step.tokens[-1:] if step.cache else step.tokens])
        batch, given = Batch(ids, np.ones((1, len(step.tokens)), bool), np.zeros_like(ids)), step.context | step.cache
        feed = {}
        for spec in self.inputs:
            role = role_of(spec.name)
            if spec.is_paged and spec.name in step.cache:  # It gets more pages as the text grows.
                empty = FILLERS[Role.CACHE](batch, spec)
                feed[spec.name] = np.concatenate([given[spec.name], empty[len(given[spec.name]) :]])
            elif spec.name in given:
                feed[spec.name] = given[spec.name]
            elif role is None or (role is Role.CACHE and (step.cache or not self._can_be_empty(spec))):
                raise MixQError(f"{self.model.name}: generating text can't fill the input '{spec.name}'")
            else:
                feed[spec.name] = FILLERS[_OWN_TOKENS.get(role, role)](batch, spec)
        return embedded(conform(feed, self.inputs, self.model.name), self.model, self.embedder)

    def _can_be_empty(self, cache: Input) -> bool:
        return self.caches[cache.name] is not None or (self.is_merged and is_cross_cache(cache.name))


class Generator:
    """`settings` are those of a generation_config.json. Sessions are opened when first needed."""

    def __init__(
        self,
        encoder: Model | None,
        decoders: Sequence[Decoder],
        settings: Mapping[str, Any],
        open_model: Opener = on_cpu,
    ) -> None:
        ranked = sorted(decoders, key=lambda decoder: (not decoder.is_merged, bool(decoder.caches)))
        first = next((decoder for decoder in ranked if decoder.can_start), None)
        if first is None or (first.needs_encoder and encoder is None):
            lacking = "decoder_model.onnx" if first is None else "encoder_model.onnx"
            raise MixQError(
                f"{decoders[0].model.name} is only part of a model, and text or sound reaches it through {lacking}. "
                "Name the folder that has all the graphs, or give the samples as .npz files."
            )
        self.first, self.later = first, next((decoder for decoder in ranked if decoder.caches), None)
        self.encoder = encoder if first.needs_encoder else None
        self._settings, self._open, self._runners = settings, open_model, dict[int, Runner]()

    @property
    def has_encoder(self) -> bool:
        return self.encoder is not None or self.first.holds_encoder

    @property
    def prompt_inputs(self) -> list[ValueInfoProto]:
        """The inputs that the user's data has to fill."""
        inputs = token_inputs(self.encoder or self.first.model, self.first.embedder)
        generated = (*_OWN_TOKENS, Role.CACHE, Role.SWITCH, Role.CACHE_POSITIONS)
        return [value for value in inputs if role_of(value.name) not in generated]

    def starts(self, prompt: Feed) -> Iterator[Step]:
        """Yield the first step for each row of a sample."""
        for row in range(len(next(iter(prompt.values())))):
            feed = {name: array[row : row + 1] for name, array in prompt.items()}
            by_role = {role_of(name): array for name, array in feed.items()}
            if not self.has_encoder:
                ids = by_role.get(Role.IDS, next(iter(feed.values())))
                yield Step({}, ids[by_role.get(Role.MASK, np.ones_like(ids)) != 0].tolist(), {})
                continue
            if self.encoder:
                hidden = self.encode(feed)
                feed = {_HIDDEN: hidden, _ENCODER_MASK: by_role.get(Role.MASK, np.ones(hidden.shape[:2], bool))}
            yield Step(feed, [self._start_token()], {})

    def encode(self, prompt: Feed) -> np.ndarray:
        """Return the encoder's hidden states. Call it only if there is an `encoder`."""
        assert self.encoder
        return next(iter(self._run(self.encoder, embedded(prompt, self.encoder, self.first.embedder)).values()))

    def generate(self, start: Step, count: int) -> Step:
        """Add up to `count` tokens, and return the step that would come next."""
        step, forced, ends = start, self._forced_tokens(), np.ravel(self._settings.get("eos_token_id", ()))
        for _ in range(count):
            logits, cache = self.call(step)
            token = forced.get(len(step.tokens), int(logits[-1].argmax()))
            step = replace(step, tokens=[*step.tokens, token], cache=cache)
            if token in ends:
                break
        return step

    def call(self, step: Step) -> tuple[np.ndarray, Feed]:
        """Return the logits of a step's new tokens, and the cache for the next step."""
        decoder = self.later if step.cache and self.later else self.first
        outputs = self._run(decoder.model, decoder.feed(step))
        logits = next((array for name, array in outputs.items() if "logit" in name), next(iter(outputs.values())))
        # A merged decoder gives empty stand-ins for the part of the cache that doesn't change.
        presents = {_cache_key(name): array for name, array in outputs.items() if array.size}
        known = {_cache_key(name): array for name, array in step.cache.items()} | presents
        wanted = self.later.caches if self.later else {}
        if missing := [name for name in wanted if _cache_key(name) not in known]:
            raise MixQError(f"{decoder.model.name} has no output that continues the cache {listed(missing)}")
        return logits.reshape(-1, logits.shape[-1]), {name: known[_cache_key(name)] for name in wanted}

    def _run(self, model: Model, feed: Feed) -> Feed:
        if id(model) not in self._runners:
            self._runners[id(model)] = self._open(model)
        with runtime_errors(f"{model.name} can't generate text"):
            return self._runners[id(model)].run(feed)

    def _start_token(self) -> int:
        if "decoder_start_token_id" not in self._settings:
            raise MixQError(
                f"{self.first.model.name}: no config.json or generation_config.json beside it gives the "
                "decoder_start_token_id, with which its decoder starts"
            )
        return int(self._settings["decoder_start_token_id"])

    def _forced_tokens(self) -> dict[int, int]:
        """Return the tokens that the configuration fixes by position, such as Whisper's task."""
        if not self.has_encoder:
            return {}
        get = self._settings.get
        if get("is_multilingual"):  # Whisper finds the language itself, at position 1.
            forced = {2: get("task_to_id", {}).get("transcribe"), 3: get("no_timestamps_token_id")}
        else:
            forced = {1: get("forced_bos_token_id", get("no_timestamps_token_id"))}
        forced |= dict(get("forced_decoder_ids", ()))
        return {position: token for position, token in forced.items() if token is not None}


def _cache_key(name: str) -> str:
    """Return what an output and the input that it continues have in common, as present.0.key and past.0.key do."""
    return re.sub(r"^(past|present|new)(_key_values?)?[._]?", "", name)

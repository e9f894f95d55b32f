"""The samples for each graph of a model. Those of a decoder's steps come from running the model as it is used."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from mixq_onnx.data import DataSource, Feed, Feeds, load_feeds
from mixq_onnx.data.caches import cache_sizes
from mixq_onnx.data.dataset import Columns, Dataset
from mixq_onnx.data.feeds import Sample
from mixq_onnx.data.filling import FILLERS, Batch, CacheSize, with_cache_sizes
from mixq_onnx.data.inputs import Input
from mixq_onnx.data.load import is_raw
from mixq_onnx.data.roles import Role, role_of
from mixq_onnx.data.text import LONGEST_LINE
from mixq_onnx.data.tokens import Tokenizer
from mixq_onnx.data.trials import Shapes, text_trials
from mixq_onnx.execution.embedder import Embedder, embedded, embeddings_input, ids_in, token_inputs
from mixq_onnx.execution.generation import Decoder, Generator
from mixq_onnx.execution.runner import Opener, on_cpu
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.model import Model
from mixq_onnx.sources.locate import Source
from mixq_onnx.sources.parts import ENCODERS, Data, Parts
from mixq_onnx.sources.runs import Runs
from mixq_onnx.sources.variants import EMBEDDER
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath
from mixq_onnx.support.progress import Progress

_TRIED_TOKENS = 8


@dataclass(frozen=True)
class Samples:
    """A user's data for a model."""

    source: Source
    given: Data
    columns: Columns
    tokenizer: StrPath | None
    count: int | None
    window: int | None
    progress: Progress

    @cached_property
    def models(self) -> dict[str, Model]:
        return {name: load_model(graph) for name, graph in self.source.graphs.items()}

    @cached_property
    def parts(self) -> Parts:
        return Parts.of(self.models)

    @property
    def data(self) -> DataSource | None:
        """The data of the graphs that generate text, or of the only graph."""
        return self._routes.get(self.parts.language[0])

    def reaches(self, graph: str) -> bool:
        """Return whether some of the data is for this graph."""
        return graph in self._routes

    def feeds(self, graph: str, model: Model, progress: Progress) -> Feeds:
        """Return the checked samples for one graph, of which `model` is any form."""
        read = partial(load_feeds, inputs=model.inputs, defaults=model.defaults, progress=progress)
        if graph in self.parts.separate:
            if self.data is None:  # The reader then refuses the options that are for text.
                return read(self._dataset(self._routes[graph], self.columns, {}), **self._options)
            return read(self._dataset(self._routes[graph], Columns(), {}), samples=self.count)
        if graph == self.parts.embedder and (embedder := self._embedder):
            return read(_mapped(self.prompts, lambda feed: embedder.own_feed(ids_in(feed)), model))
        if self.is_generated:
            return read(self._recorded[graph])
        sizes = cache_sizes(self.models[graph], self.source.settings) if is_raw(self.data) else {}
        data = self._dataset(self._routes[graph], self.columns, sizes)
        if not self._embedder:
            return read(data, **self._options)
        tokens = load_feeds(data, token_inputs(model, self._embedder), progress=progress, **self._options)
        return read(self._embedded(tokens, model))

    def trials(self, graph: str, feeds: Feeds, shapes: Shapes) -> list[Sample]:
        """Return a graph's samples of text in other shapes. Cached steps have none, nor has any other kind of data."""
        if graph not in self.parts.language:
            return []
        prompts = self.prompts if self.is_generated else feeds
        records = [record for sample in prompts.samples for record in sample.records if record.texts]
        if not (records and self.text_tokenizer):
            return []
        model = self.models[graph]
        sizes, generator = cache_sizes(model, self.source.settings), self.generator() if self.is_generated else None
        decoder = Decoder(model, sizes, self._embedder)
        if generator and not decoder.can_start:
            return []
        if generator and generator.encoder and decoder.needs_encoder:
            trials = text_trials(records, prompts.inputs, self.text_tokenizer, shapes)
            return [*filter(None, (_after_encoder(generator, Feeds([x], prompts.inputs), decoder) for x in trials))]
        if not self._embedder:
            return text_trials(records, with_cache_sizes(feeds.inputs, sizes), self.text_tokenizer, shapes)
        trials = text_trials(records, decoder.inputs, self.text_tokenizer, shapes)
        return [*self._embedded(Feeds(trials, decoder.inputs), model).samples]

    @cached_property
    def text_tokenizer(self) -> Tokenizer | None:
        """The tokenizer that reads and writes the model's text, if there is one."""
        source = self.tokenizer or self.source.settings.tokenizer_file()
        return Tokenizer(source) if source else None

    def generator(self, replacing: Mapping[str, Model] | None = None, open_model: Opener = on_cpu) -> Generator:
        """Return a generator of the model, or of one with these graphs in the place of its own."""
        originals = {**self._neighbours, **self.models}
        chosen = {**originals, **(replacing or {})}
        embedder = Embedder(chosen[name], open_model) if (name := self._embedder_name) else None
        models = {x: model for x, model in chosen.items() if x != self._embedder_name and x not in self.parts.separate}
        encoder = next((models[name] for name in ENCODERS if name in models and len(models) > 1), None)
        # The original graphs show the head sizes best.
        sizes = {name: cache_sizes(originals[name], self.source.settings) for name in models}
        decoders = [Decoder(model, sizes[name], embedder) for name, model in models.items() if model is not encoder]
        return Generator(encoder, decoders, self.source.settings.generation(), open_model)

    @cached_property
    def prompts(self) -> Feeds:
        """The samples of the model's first inputs, from which it generates."""
        data = self._dataset(self._routes[self.parts.language[0]], self.columns, {})
        return load_feeds(data, self.generator().prompt_inputs, progress=self.progress, **self._options)

    @property
    def _options(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer, "samples": self.count, "window": self.window}

    @cached_property
    def _routes(self) -> dict[str, DataSource]:
        return self.parts.route(self.given, self.models)

    def _dataset(self, data: DataSource, columns: Columns, sizes: Mapping[str, CacheSize]) -> DataSource:
        if isinstance(data, str | os.PathLike):
            kind = data.kind if isinstance(data, Dataset) else None
            return Dataset(os.fspath(data), columns, self.source.settings, sizes, kind)
        columns.refuse("the feeds")
        return data

    @cached_property
    def _embedder_name(self) -> str | None:
        return self.parts.embedder or (EMBEDDER if EMBEDDER in self._neighbours else None)

    @cached_property
    def _embedder(self) -> Embedder | None:
        return Embedder({**self._neighbours, **self.models}[name]) if (name := self._embedder_name) else None

    def _embedded(self, tokens: Feeds, taker: Model) -> Feeds:
        return _mapped(tokens, partial(embedded, taker=taker, embedder=self._embedder), taker)

    @cached_property
    def _own_decoder(self) -> Decoder:
        return Decoder(self.models[self.parts.language[0]], {})

    @cached_property
    def _neighbours(self) -> dict[str, Model]:
        """The graphs beside a single file that it can't generate without."""
        if len(self.models) > 1 or not is_raw(self.data):
            return {}
        decoder, found = self._own_decoder, self.source.neighbours()
        encoders = [name for name in ENCODERS if name in found and decoder.needs_encoder]
        firsts = [name for name in ("decoder_model.onnx", "decoder_model_merged.onnx") if name in found]
        embedders = [EMBEDDER] if EMBEDDER in found and embeddings_input(decoder.model) else []
        needed = [*embedders, *encoders[:1], *([] if decoder.can_start else firsts[:1])]
        return {name: load_model(found[name]) for name in needed}

    @cached_property
    def is_generated(self) -> bool:
        """Whether some input or branch can be reached only by running the model."""
        if self.data is None:
            return False
        if len(self.parts.language) > 1:
            return True
        if not is_raw(self.data):
            return self.parts.embedder is not None
        decoder = self._own_decoder
        roles = {role_of(spec.name) for spec in decoder.inputs}
        if decoder.holds_encoder:
            return Role.IDS not in roles  # Text can be given to both sides, and sound can't.
        has_cached_branch = decoder.is_merged and bool(decoder.caches)
        return decoder.needs_encoder or has_cached_branch or (not decoder.can_start and bool(self._neighbours))

    @cached_property
    def _recorded(self) -> dict[str, Feeds]:
        generator, prompts = self.generator(), self.prompts
        runs = Runs(generator, prompts, self.source.settings.most_tokens() or LONGEST_LINE, self.progress)
        feeds = {}
        for name in self.parts.language:
            if (model := self.models[name]) is generator.encoder:
                feeds[name] = self._embedded(prompts, model) if self._embedder else prompts
                continue
            decoder = Decoder(model, cache_sizes(model, self.source.settings), self._embedder)
            feeds[name] = runs.feeds(decoder)
        return feeds


def _mapped(feeds: Feeds, convert: Callable[[Feed], Feed], model: Model) -> Feeds:
    """Return the samples as feeds of `model`, each converted when it is read."""

    def read(index: int) -> Feed:
        return convert(feeds[index])

    samples = [replace(sample, read=partial(read, index)) for index, sample in enumerate(feeds.samples)]
    return Feeds(samples, [*map(Input.of, model.inputs)])


def _after_encoder(generator: Generator, trial: Feeds, decoder: Decoder) -> Sample | None:
    """Return a decoder's first step on the encoder's result for one trial, whose own first tokens it is given."""
    try:
        hidden = generator.encode(prompt := trial[0])
    except MixQError:
        return None  # The encoder's own trial reports this.
    by_role = {role_of(name): array for name, array in prompt.items()}
    mask = by_role.get(Role.MASK, np.ones(hidden.shape[:2], bool))
    ids = by_role.get(Role.IDS, next(iter(prompt.values())))
    tokens = np.stack([np.resize(row[real != 0], _TRIED_TOKENS) for row, real in zip(ids, mask, strict=True)])
    batch = Batch(tokens, np.ones(tokens.shape, bool), np.zeros_like(tokens))
    given = {"encoder_hidden_states": hidden, "encoder_attention_mask": mask}
    feed = {x.name: given[x.name] if x.name in given else FILLERS[role_of(x.name)](batch, x) for x in decoder.inputs}
    return Sample(trial.origin(0), partial(embedded, feed, decoder.model, decoder.embedder))

"""What each graph of a model is for, and which of the user's data goes to it. Their inputs tell, not their files."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from onnx import helper

from mixq_onnx.data import DataSource, load_feeds
from mixq_onnx.data.collection import PICTURES, SOUNDS, TEXTS
from mixq_onnx.data.dataset import Dataset
from mixq_onnx.data.load import data_files, is_raw, kinds_in
from mixq_onnx.data.roles import Role, role_of
from mixq_onnx.execution.embedder import embeddings_input
from mixq_onnx.graph.model import Model
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath
from mixq_onnx.support.wording import listed

ENCODERS = ("encoder_model.onnx", "encoder.onnx")
"""The names of the graph that a decoder attends to."""
_INPUT_NAMES = {PICTURES: r"pixel|image", SOUNDS: r"audio|speech|input_(features|values)"}

Data = DataSource | Sequence[StrPath]
"""One source of samples, or several paths for a model that takes several kinds."""


def sources_in(data: Data) -> list[Any]:
    is_list = isinstance(data, list | tuple) and data and all(isinstance(x, str | os.PathLike) for x in data)
    return [*data] if is_list else [data]  # type: ignore[misc]


def files_of(data: Data | None, tokenizer: StrPath | None) -> list[Path]:
    """List the files that samples may be read from, which no output may replace."""
    return [file for source in ([None] if data is None else sources_in(data)) for file in data_files(source, tokenizer)]


@dataclass(frozen=True)
class Parts:
    language: Sequence[str]
    """The graphs that generate text, with their encoder. A model of one graph has just that, whatever it takes."""
    embedder: str | None = None
    """The graph that turns tokens into the embeddings which they take."""
    separate: Mapping[str, str | None] = field(default_factory=dict)
    """The other graphs, such as a vision encoder, each with the kind of files that it takes if that is known."""

    @classmethod
    def of(cls, models: Mapping[str, Model]) -> "Parts":
        roles = {name: {role_of(value.name) for value in model.inputs} for name, model in models.items()}
        takers = [name for name, model in models.items() if embeddings_input(model)]
        of_text = [name for name in models if roles[name] & {Role.IDS, Role.DECODER_IDS, Role.CACHE}]
        embedders = [name for name in of_text if takers and name not in takers and _only_embeds(models[name])]
        embedder = next(iter(embedders), None)
        language = [name for name in models if name in (*takers, *of_text, *ENCODERS) and name not in embedders]
        others = [name for name in models if name not in (*language, embedder)] if language else []
        return cls(language or [*models], embedder, {name: _kind_of(models[name]) for name in others})

    def route(self, data: Data, models: Mapping[str, Model]) -> dict[str, DataSource]:
        """Return the data of each graph that has some. The language graphs share theirs, and with the embedder."""
        routes: dict[str, DataSource] = {}
        for source in sources_in(data):
            for graphs, own in self._takers(source, models):
                if taken := [graph for graph in graphs if graph in routes]:
                    raise MixQError(
                        f"{source} would be the second source of samples for '{taken[0]}'. "
                        "Give one file or folder for each kind of data that the model takes."
                    )
                routes |= dict.fromkeys(graphs, own)
        return routes

    def advice(self, graph: str, flag: str = "--calib") -> str:
        """Say how to give a graph its samples."""
        kind = self.separate.get(graph, "text")
        return f"Add a {flag} with {kind or 'its inputs as .npz files'}."

    def _takers(self, source: Any, models: Mapping[str, Model]) -> Iterator[tuple[Sequence[str], DataSource]]:
        language = [*self.language, *filter(None, [self.embedder])]
        if not self.separate:
            yield language, source
        elif is_raw(source):
            if not os.path.exists(source):
                raise MixQError(f"{source}: no such file or folder")
            kinds = kinds_in(source)
            takers = {kind: [name for name, own in self.separate.items() if own == kind] for kind in sorted(kinds)}
            if TEXTS in kinds:
                takers[TEXTS] = language
            if unused := [kind for kind, graphs in takers.items() if not graphs]:
                raise MixQError(f"{source} has {unused[0]}, which none of {listed([*models])} takes")
            yield from ((graphs, Dataset(os.fspath(source), kind=kind)) for kind, graphs in takers.items())
        else:
            probe = source
            if isinstance(source, Iterator):  # It can be read only once.
                source = chain(probe := [*islice(source, 1)], source)
            yield [name for name in self.separate if _has_inputs_of(probe, models[name])] or language, source


def _only_embeds(model: Model) -> bool:
    return not any(re.search("logit|present", value.name) for value in model.proto.graph.output)


def _kind_of(model: Model) -> str | None:
    """A graph that takes features, as a projector does, comes after another graph, and reads no files itself."""
    names = [value.name for value in model.inputs if not re.search("(image|audio)_features|hidden", value.name)]
    return next((kind for kind, word in _INPUT_NAMES.items() if any(re.search(word, name) for name in names)), None)


def _has_inputs_of(arrays: DataSource, model: Model) -> bool:
    """Shapes don't count here, so that a wrong one is reported for the graph that was meant."""
    inputs = [helper.make_tensor_value_info(x.name, x.type.tensor_type.elem_type, None) for x in model.inputs]
    with suppress(MixQError):
        return bool(load_feeds(arrays, inputs, samples=1))
    return False

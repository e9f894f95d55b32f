"""Running the graph that turns tokens into embeddings, for the graphs that take embeddings in the place of tokens."""

import re
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from mixq_onnx.data import Feed
from mixq_onnx.data.filling import FILLERS, Batch
from mixq_onnx.data.inputs import Input, conform
from mixq_onnx.data.roles import Role, role_of
from mixq_onnx.execution.cpu import runtime_errors
from mixq_onnx.execution.runner import Opener, Runner, on_cpu
from mixq_onnx.graph.model import Model

_IDS = "input_ids"


def embeddings_input(model: Model) -> ValueInfoProto | None:
    """Return the input by which a graph takes its tokens as embeddings, if it has one."""
    return next((value for value in model.inputs if re.fullmatch(r"inputs?_embed(ding)?s", value.name)), None)


def ids_in(feed: Feed) -> np.ndarray:
    return next(array for name, array in feed.items() if role_of(name) is Role.IDS)


class Embedder:
    """With it, a graph that takes embeddings is fed as if it took tokens. Its session is opened when first needed."""

    def __init__(self, model: Model, open_model: Opener = on_cpu) -> None:
        self.model, self._open = model, open_model

    def run(self, ids: np.ndarray) -> Feed:
        with runtime_errors(f"{self.model.name} can't embed text"):
            return self._runner.run(self.own_feed(ids))

    def own_feed(self, ids: np.ndarray) -> Feed:
        """Return the embedding graph's feed for text. Its inputs for the features of pictures or sound are empty."""
        batch, specs = Batch(ids, np.ones(ids.shape, bool), np.zeros_like(ids)), _specs(self.model.inputs)
        feed = {x.name: FILLERS.get(role_of(x.name), _empty)(batch, x) for x in specs}
        return conform(feed, specs, self.model.name)

    def outputs_for(self, taker: Model) -> dict[str, str]:
        """Return our output for each input that it fills: that of the same name, or for the embeddings our first."""
        ours, embeddings = [value.name for value in self.model.proto.graph.output], embeddings_input(taker)
        first = {embeddings.name: ours[0]} if embeddings else {}
        return first | {value.name: value.name for value in taker.inputs if value.name in ours}

    @cached_property
    def _runner(self) -> Runner:
        return self._open(self.model)


def token_inputs(taker: Model, embedder: Embedder | None) -> list[ValueInfoProto]:
    """Return a graph's inputs with the tokens in the place of all that the embedder makes of them."""
    if not (embedder and (embeddings := embeddings_input(taker))):
        return taker.inputs
    shape, made = (Input.of(embeddings).shape or ("batch", "length"))[:2], embedder.outputs_for(taker)
    others = [value for value in taker.inputs if value.name not in made and role_of(value.name) is not Role.IDS]
    like_ids = partial(helper.make_tensor_value_info, elem_type=TensorProto.INT64, shape=shape)
    return [like_ids(_IDS), *(like_ids(value.name) if _has_position_axes(value) else value for value in others)]


def embedded(feed: Feed, taker: Model, embedder: Embedder | None) -> Feed:
    """Turn a feed of a graph's `token_inputs` into a feed of the graph."""
    if not (embedder and embeddings_input(taker)):
        return feed
    outputs = embedder.run(feed[_IDS])
    made = {name: outputs[output] for name, output in embedder.outputs_for(taker).items()}
    for value in taker.inputs:
        if role_of(value.name) is Role.IDS:
            made[value.name] = feed[_IDS]
        elif _has_position_axes(value):  # A token of text has the same position on each.
            made[value.name] = np.stack([feed[value.name]] * (Input.of(value).fixed(0) or 3))
    specs = [spec for spec in _specs(taker.inputs) if spec.name in made]
    return {name: array for name, array in feed.items() if name != _IDS} | conform(made, specs, taker.name)


def _specs(inputs: Sequence[ValueInfoProto]) -> list[Input]:
    return [*map(Input.of, inputs)]


def _has_position_axes(value: ValueInfoProto) -> bool:
    """Return whether an input has positions in time, height and width, as multimodal RoPE takes: [3, batch, length]."""
    return role_of(value.name) is Role.POSITIONS and len(value.type.tensor_type.shape.dim) == 3


def _empty(batch: Batch, spec: Input) -> np.ndarray:
    return np.zeros([size if isinstance(size, int) else 0 for size in spec.shape or ()], spec.dtype)

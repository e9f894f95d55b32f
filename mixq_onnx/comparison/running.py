"""Running two models on the same samples under Polygraphy's comparator, one sample at a time."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata
from polygraphy.comparator import Comparator
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from mixq_onnx.data import Feed, Feeds
from mixq_onnx.data.inputs import Input
from mixq_onnx.execution.cpu import runtime_errors
from mixq_onnx.execution.runner import Opener, on_cpu, on_cuda
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.widen import widened
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.scratch import Scratch

Outputs = dict[str, np.ndarray] | MixQError
"""A model's outputs, or why it can't run the sample."""
Results = Iterator[tuple[Feed, list[Outputs]]]
"""Each feed with every model's outputs, which last only until the next step."""


class _ForPolygraphy(BaseRunner):
    """It shows Polygraphy one of our runners, which is open only while the samples run."""

    def __init__(self, model: Model, feeds: Feeds, opener: Opener) -> None:
        super().__init__(name=model.name)
        self._open, self._inputs = partial(opener, model), TensorMetadata()
        self.refusal: MixQError | None = None
        declared = {value.name: Input.of(value).dtype for value in model.inputs}
        first = {name: array.astype(declared.get(name, array.dtype)) for name, array in feeds[0].items()}
        for name, array in widened(first).items():  # Polygraphy casts to these types. The shapes are checked already.
            self._inputs.add(name, array.dtype, [-1] * array.ndim)

    def activate_impl(self) -> None:
        self._runner = self._open()

    def get_input_metadata_impl(self) -> TensorMetadata:
        return self._inputs

    def infer_impl(self, feed_dict: Feed) -> dict[str, Any]:
        self.inference_time = 0.0  # Polygraphy asks for one, but `mixq bench` is what measures speed.
        self.refusal = None
        try:
            with runtime_errors(self.name):
                return self._runner.run(feed_dict)
        except MixQError as error:  # Raising it would end Polygraphy's run, and later samples may still be wanted.
            self.refusal = error
            return {}

    def deactivate_impl(self) -> None:
        del self._runner


def _on_cpu(source: Model, quantized: Model, feeds: Feeds) -> Results:
    return _run_together(feeds, (source, on_cpu), (quantized, on_cpu))


def _on_cuda(source: Model, quantized: Model, feeds: Feeds) -> Results:
    """The models take turns, so that memory never holds both. The source's outputs wait on disk."""

    def results(model: Model) -> Results:
        return _run_together(feeds, (model, on_cuda))

    scratch = Scratch()
    parked = [_parked(outputs, scratch) for _, (outputs,) in results(source)]
    for read, (feed, (actual,)) in zip(parked, results(quantized), strict=True):
        yield feed, [read(), actual]


def session_opener(backend: str) -> Opener | None:
    """Return what opens a model for inputs of any shape. An engine is built for known ones, so TensorRT has none."""
    return {"ort": on_cpu, "cuda": on_cuda}.get(backend)


def _parked(value: Any, scratch: Scratch) -> Callable[[], Any]:
    if isinstance(value, dict):
        readers = {name: _parked(inner, scratch) for name, inner in value.items()}
        return lambda: {name: read() for name, read in readers.items()}
    return scratch.keep(value) if isinstance(value, np.ndarray) and not value.dtype.hasobject else lambda: value


def _in_tensorrt(source: Model, quantized: Model, feeds: Feeds) -> Results:
    from mixq_onnx.execution.engine_runner import EngineRunner

    return _run_together(feeds, (source, on_cpu), (quantized, partial(EngineRunner, feeds=feeds)))


BACKENDS: dict[str, Callable[[Model, Model, Feeds], Results]] = {"ort": _on_cpu, "cuda": _on_cuda, "trt": _in_tensorrt}


def _run_together(feeds: Feeds, *models: tuple[Model, Opener]) -> Results:
    runners = [_ForPolygraphy(model, feeds, opener) for model, opener in models]
    with closing(Comparator.run(runners, data_loader=map(widened, feeds), streaming=True)) as results:
        for index, feed in enumerate(feeds):
            with _quiet(f"{feeds.origin(index)}: the models can't run this sample"):
                outputs = [dict(iterations[0].items()) for iterations in next(results).values()]
            yield feed, [runner.refusal or found for runner, found in zip(runners, outputs, strict=True)]


@contextmanager
def _quiet(what: str) -> Iterator[None]:
    """Polygraphy logs every step, and prints an error as well as raising it."""
    try:
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1), runtime_errors(what):
            yield
    except PolygraphyException as error:
        raise MixQError(f"{what}: {error}") from error

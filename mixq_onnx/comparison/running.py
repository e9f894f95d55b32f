"""Running two models on the same samples under Polygraphy's comparator, one sample at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from polygraphy.backend.onnxrt import OnnxrtRunner
from polygraphy.comparator import Comparator
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from mixq_onnx.data import Feed, Feeds
from mixq_onnx.execution.cpu import open_session, runtime_errors
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.widen import widened
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.scratch import Scratch

Results = Iterator[tuple[Feed, list[dict[str, np.ndarray]]]]
"""Each feed with every model's outputs, which last only until the next step."""


class SessionRunner(OnnxrtRunner):
    """Polygraphy's ONNX Runtime runner on one of our sessions, which it holds only while it runs."""

    def __init__(self, model: Model, feeds: Feeds, open_model: Callable[[Model], Any] = open_session) -> None:
        super().__init__(lambda: open_model(model), name=model.name)
        self._ranks = {name: array.ndim for name, array in feeds[0].items()}

    def get_input_metadata_impl(self) -> Any:
        # The samples' shapes have been checked, and Polygraphy would take an unknown rank for a scalar.
        metadata = super().get_input_metadata_impl()
        for name, rank in self._ranks.items():
            metadata.add(name, metadata[name].dtype, [-1] * rank)
        return metadata


def _on_cpu(source: Model, quantized: Model, feeds: Feeds) -> Results:
    return run_together([SessionRunner(source, feeds), SessionRunner(quantized, feeds)], feeds)


def _on_cuda(source: Model, quantized: Model, feeds: Feeds) -> Results:
    """The models take turns, so that memory never holds both. The source's outputs wait on disk."""

    def results(model: Model) -> Results:
        return run_together([SessionRunner(model, feeds, _cuda_session)], feeds)

    scratch = Scratch()
    parked = [{name: _parked(array, scratch) for name, array in outputs.items()} for _, (outputs,) in results(source)]
    for readers, (feed, (actual,)) in zip(parked, results(quantized), strict=True):
        yield feed, [{name: read() for name, read in readers.items()}, actual]


def _cuda_session(model: Model) -> Any:
    from mixq_onnx.execution.cuda import measured_session

    return measured_session(model, provider_options={"use_tf32": 0})


def session_opener(backend: str) -> Callable[[Model], Any] | None:
    """Return what opens a model for inputs of any shape. An engine is built for known ones, so TensorRT has none."""
    return {"ort": open_session, "cuda": _cuda_session}.get(backend)


def _parked(value: Any, scratch: Scratch) -> Callable[[], Any]:
    return scratch.keep(value) if isinstance(value, np.ndarray) and not value.dtype.hasobject else lambda: value


def _in_tensorrt(source: Model, quantized: Model, feeds: Feeds) -> Results:
    from mixq_onnx.execution.engine_runner import EngineRunner

    return run_together([SessionRunner(source, feeds), EngineRunner(quantized, feeds)], feeds)


BACKENDS: dict[str, Callable[[Model, Model, Feeds], Results]] = {"ort": _on_cpu, "cuda": _on_cuda, "trt": _in_tensorrt}


def run_together(runners: Sequence[Any], feeds: Feeds) -> Results:
    with closing(Comparator.run(runners, data_loader=map(widened, feeds), streaming=True)) as results:
        for index, feed in enumerate(feeds):
            with _quiet(f"{feeds.origin(index)}: the models can't run this sample"):
                outputs = [dict(iterations[0].items()) for iterations in next(results).values()]
            yield feed, outputs


@contextmanager
def _quiet(what: str) -> Iterator[None]:
    """Polygraphy logs every step, and prints an error as well as raising it."""
    try:
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1), runtime_errors(what):
            yield
    except PolygraphyException as error:
        raise MixQError(f"{what}: {error}") from error

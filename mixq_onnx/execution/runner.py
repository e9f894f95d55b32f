"""The one way in which calibration, checks, comparisons and benchmarks run a model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import onnxruntime as ort

from mixq_onnx.execution.cpu import open_session
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.widen import widened


class Runner(Protocol):
    """A model that is ready to run, on the CPU, on ONNX Runtime's CUDA provider or in TensorRT."""

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """Return the named outputs, or all of them in the model's order. bf16 comes back as fp32."""


Opener = Callable[[Model], Runner]


class SessionRunner:
    """The runner of an ONNX Runtime session, on either provider."""

    def __init__(self, session: ort.InferenceSession, options: ort.RunOptions | None = None) -> None:
        self.session, self._options = session, options

    def run(self, feed: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, Any]:
        names = [output.name for output in self.session.get_outputs()] if outputs is None else list(outputs)
        return dict(zip(names, self.session.run(names, widened(feed), self._options), strict=True))


def on_cpu(model: Model) -> SessionRunner:
    return SessionRunner(open_session(model))


def on_cuda(model: Model) -> SessionRunner:
    """Open a model on the GPU, with our kernels if it is quantized, and with fp32 products in full precision."""
    from mixq_onnx.execution.cuda import measured_session

    return SessionRunner(measured_session(model, provider_options={"use_tf32": 0}))

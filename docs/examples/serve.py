"""Serve encoders with Triton Inference Server, which joins concurrent requests into batches.

mixq build reranker-mixq -o reranker-gpu --runtime onnxruntime --arch 90
pip install nvidia-pytriton 'onnxruntime-gpu[cuda,cudnn]'    # in an environment of its own: PyTriton needs NumPy 1
python serve.py reranker-gpu reranker-fp16

Each folder has a model.onnx, and is served under its own name. A built folder needs nothing of mixq-onnx installed.
serve_load.py sends requests.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig, TritonSecurityConfig

MOST_ROWS, MOST_DELAY_US = 128, 500
INSTANCES = 3  # They share one session. While one batch is on the GPU, the host gathers the next.
TYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}


def open_session(folder: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    if (library := folder / "libmixq_ops.so").exists():
        options.register_custom_ops_library(str(library.resolve()))
    session = ort.InferenceSession(folder / "model.onnx", options, ["CUDAExecutionProvider"], enable_fallback=0)
    if "CUDAExecutionProvider" not in session.get_providers():
        raise SystemExit("ONNX Runtime's CUDA provider didn't start")
    return session


def described(value: ort.NodeArg) -> Tensor:
    """Describe an input or an output to Triton, which adds the batch's axis itself."""
    if not value.shape or isinstance(value.shape[0], int):
        raise SystemExit(f"{value.name} can't be batched: its first axis must be dynamic")
    dtype = np.dtype(TYPES.get(value.type, value.type.removeprefix("tensor(").removesuffix(")")))
    shape = tuple(size if isinstance(size, int) else -1 for size in value.shape[1:])
    return Tensor(name=value.name, dtype=dtype.type, shape=shape)


def answer(session: ort.InferenceSession, requests: list) -> list[dict[str, np.ndarray]]:
    """Run the requests as one batch. Triton joins only those whose other axes agree."""
    feed = {name: np.concatenate([request[name] for request in requests]) for name in requests[0]}
    ends = np.cumsum([len(next(iter(request.values()))) for request in requests])
    names = [output.name for output in session.get_outputs()]
    parts = [np.split(output, ends[:-1]) for output in session.run(names, feed)]
    return [dict(zip(names, own, strict=True)) for own in zip(*parts, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--address", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8001, help="for gRPC")
    arguments = parser.parse_args()

    ort.preload_dlls()
    config = TritonConfig(
        grpc_address=arguments.address, grpc_port=arguments.port, allow_http=False, allow_metrics=False
    )
    batching = ModelConfig(max_batch_size=MOST_ROWS, batcher=DynamicBatcher(MOST_DELAY_US))
    # Anyone may read the statistics, as serve_load.py does. PyTriton's other defaults stay.
    security = TritonSecurityConfig(restricted_endpoints=["shared-memory", "model-repository", "trace", "logging"])
    with Triton(config=config, security_config=security) as triton:
        for folder in arguments.folders:
            session = open_session(folder)
            inputs, outputs = [*map(described, session.get_inputs())], [*map(described, session.get_outputs())]
            triton.bind(folder.resolve().name, [partial(answer, session)] * INSTANCES, inputs, outputs, config=batching)
        triton.serve()


if __name__ == "__main__":
    main()

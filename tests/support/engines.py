"""Whether this machine can execute a TensorRT engine."""

from mixq_onnx.plugins.launch.driver import current_gpu, why_no_gpu
from mixq_onnx.plugins.tensorrt import library


def why_no_engine_runs():
    if why_no_gpu():
        return why_no_gpu()
    refused = library.module().__name__ == "tensorrt_rtx" and 90 <= current_gpu().capability < 120
    return f"TensorRT-RTX doesn't run on sm_{current_gpu().capability}" if refused else None

"""This package writes ONNX Runtime's own ops as standard ones, which the other passes and TensorRT understand."""

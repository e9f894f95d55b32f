"""The MixQ ops for ONNX Runtime's CUDA provider."""

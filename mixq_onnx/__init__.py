"""Mixed-precision quantization of ONNX transformers."""

"""This package writes a quantized model with QuantizeLinear and DequantizeLinear, for TensorRT with no plugin."""

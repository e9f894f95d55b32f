"""A quantized model in standard ops, which TensorRT builds with no plugin."""

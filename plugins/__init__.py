"""GPU kernels, their launch plans, and the TensorRT plugin that runs them."""

"""Running a model: on the CPU, on CUDA with our kernels, or as a TensorRT engine."""

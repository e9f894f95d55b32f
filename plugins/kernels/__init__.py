"""The CUDA C++ sources. `plugins/launch` compiles them and describes their launches."""

"""This package reads, analyses, edits and writes ONNX graphs, with the weights left on disk."""

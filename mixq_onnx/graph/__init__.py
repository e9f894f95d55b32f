"""Reading, understanding, changing and writing ONNX graphs, with the weights left on disk."""

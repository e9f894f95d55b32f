"""Passes that give an exported decoder the interface with which ONNX Runtime GenAI generates."""

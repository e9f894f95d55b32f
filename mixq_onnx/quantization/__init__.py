"""This package decides how each layer is quantized, and rounds its weights."""

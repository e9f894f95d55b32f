"""Measuring a quantized model against its source."""

"""Choosing how each layer is quantized: its scheme, outlier columns, column gain and rounding."""

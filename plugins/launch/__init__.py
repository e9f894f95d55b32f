"""Choosing, compiling and tuning kernels, and describing their launches."""

"""Joining MixQ nodes with each other and with their neighbours, which TensorRT can't fuse across a plugin."""

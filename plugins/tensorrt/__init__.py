"""Building TensorRT engines, and the plugins that run MixQ nodes in them."""

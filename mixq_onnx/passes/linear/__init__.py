"""This package finds a model's linear layers, and puts MixQ nodes in their place."""

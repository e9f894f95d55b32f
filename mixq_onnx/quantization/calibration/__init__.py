"""This package runs a model on samples, one stage at a time, to learn what its layers read."""

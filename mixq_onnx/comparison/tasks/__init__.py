"""Metrics of what a model is used for: its classes, its rankings, its nearest neighbours and its generated text."""

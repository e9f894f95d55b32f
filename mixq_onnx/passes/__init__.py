"""This package holds the rewrites of a graph. None of them runs a model."""

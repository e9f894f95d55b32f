"""This package measures how far one model's outputs are from another's."""

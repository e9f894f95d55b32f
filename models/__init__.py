"""Fetching, exporting and generating example models."""

"""This package chooses each layer's scheme, outlier columns and gains."""

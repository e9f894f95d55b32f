"""This package runs an encoder on its real tokens alone. It builds on `attention/`, which knows nothing of it."""

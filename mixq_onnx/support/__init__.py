"""This package holds what every layer needs: errors, safe files, scratch space and progress."""

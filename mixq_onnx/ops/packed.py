"""What one linear node, or one mixture of experts, stores."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Packed:
    """docs/format.md gives the shapes and types."""

    arrays: Mapping[str, np.ndarray]
    """In the order of the node's inputs."""
    options: Mapping[str, float]
    """The attributes that only some ops have."""

    @property
    def dtype(self) -> np.dtype:
        """The type of the node's input and output."""
        return next(array.dtype for role, array in self.arrays.items() if role.endswith("column_gain"))

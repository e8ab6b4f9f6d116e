"""Scales and shortens embeddings."""

import numpy as np

from cortex.lib.errors import InputError
from cortex.lib.tensor.signature import Array


def normalised(vectors: Array) -> Array:
    """Return each row scaled to a length of 1. A row of zeros stays as it is."""
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12))


def require_dimensions(asked: int | None, width: int) -> None:
    """Raise InputError if a caller asks for more dimensions than the vectors have."""
    if asked and asked > width:
        raise InputError(f'"dimensions": expected at most {width}, got {asked}')

"""Other libraries' arrays as NumPy's, without importing those libraries."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from cortex.lib.tensor.signature import Array


def as_array(value: Any) -> Array:
    """Where one NumPy type would alter some cell, an array of objects, with None for a gap."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ma.MaskedArray):
        if not np.ma.is_masked(value):
            return np.asarray(value)
        cells = _with_gaps(np.asarray(value).flat, np.ma.getmaskarray(value).flat)
        return cells.reshape(value.shape)
    if hasattr(value, "isna"):
        return _from_pandas(value)
    if hasattr(value, "detach"):  # PyTorch
        value = value.detach().cpu()
        value = (value.float() if str(value.dtype).endswith("bfloat16") else value).numpy()
    return np.asarray(value)


def _from_pandas(value: Any) -> Array:
    """pandas itself makes floats of integers that lie beside a float or a gap."""
    if value.ndim == 1:
        if isinstance(value.dtype, np.dtype):
            return np.asarray(value)
        return _with_gaps(getattr(value, "array", value), value.isna())
    columns = [_from_pandas(column) for _, column in value.items()]
    if len({column.dtype for column in columns}) > 1:
        columns = [np.fromiter(column, object) for column in columns]
    return np.stack(columns, axis=1) if columns else np.asarray(value)


def _with_gaps(cells: Iterable[object], gaps: Iterable[object]) -> Array:
    return np.fromiter((None if gap else x for x, gap in zip(cells, gaps, strict=True)), object)

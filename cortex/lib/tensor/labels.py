"""Keeps the labels of a pandas result, which its form as an array would drop."""

from typing import Any

from cortex.lib.tensor.array_likes import as_array
from cortex.lib.tensor.records import by_name


def with_labels(value: Any) -> Any:
    """Return a pandas series as a dict and a frame as records, or as it is if it has no labels."""
    if _is_labelled(value.index):
        if value.ndim == 1 and value.index.nlevels == 1:
            return by_name(zip(map(_key, value.index), as_array(value), strict=True))
        value = value.reset_index(allow_duplicates=True)
    elif value.ndim == 1 or not _is_labelled(value.columns):
        return value
    columns = by_name((_key(name), as_array(column)) for name, column in value.items())
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _is_labelled(index: Any) -> bool:
    """Tell labels from the row numbers that pandas gives, and keeps through a filter or a sort."""
    return index.name is not None or index.dtype.kind not in "iu"


def _key(label: Any) -> object:
    return label.isoformat() if hasattr(label, "isoformat") else label

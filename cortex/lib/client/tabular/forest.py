"""Runs the trees of a scikit-learn forest, without the forest's own checks and task for each tree.

Those take 50 times as long as one row does. The trees are added up in the forest's own order, so
the result is the same to the last bit.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from cortex.lib.tensor.signature import Array

_MANY_ROWS = 1000  # from so many, sorting the rows pays, and so does a thread for them


def mean_of_trees(trees: list[Any], rows: Array, threads: int) -> Array:
    """Return the mean of the trees' values for contiguous float32 rows. A tree is a `tree_`."""
    if len(rows) < _MANY_ROWS:
        return _mean(trees, rows)
    # Rows that are alike take the same branches, which the processor then predicts better.
    order = trees[0].apply(rows).argsort()
    parts = np.array_split(rows[order], min(threads, len(rows) // _MANY_ROWS))
    with ThreadPoolExecutor(len(parts)) as pool:
        means = np.concatenate(list(pool.map(lambda part: _mean(trees, part), parts)))
    return np.asarray(means[order.argsort()])


def _mean(trees: list[Any], rows: Array) -> Array:
    total: Array = trees[0].predict(rows)
    for tree in trees[1:]:
        total += tree.predict(rows)
    return total / len(trees)

"""Whether two versions' outputs for one input would mean the same to a caller."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cortex.lib.spec.api_spec import RolloutSpec
from cortex.lib.tensor.signature import Array

_SUM_TOLERANCE = 1e-3


def compare(
    current: Mapping[str, Any], candidate: Mapping[str, Any], spec: RolloutSpec
) -> tuple[bool, float]:
    """Also gives the largest difference between two finite numbers. A new output does not count."""
    agrees, largest = True, 0.0
    for name, value in current.items():
        for pair in _arrays(value, candidate.get(name)):
            if pair is None:
                agrees = False
            elif "f" in (pair[0].dtype.kind, pair[1].dtype.kind):
                old, new = (each.astype(np.float64) for each in pair)
                with np.errstate(invalid="ignore", over="ignore"):
                    differences = np.abs(old - new)
                largest = max(largest, differences[np.isfinite(differences)].max(initial=0))
                agrees &= _floats_agree(old, new, spec)
            else:
                agrees &= np.array_equal(*pair)
    return bool(agrees), float(largest)


def _arrays(old: Any, new: Any) -> Iterator[tuple[Array, Array] | None]:
    """Of equal shapes, or None where there is no such pair. A map is an array of its values."""
    if isinstance(old, dict):
        if isinstance(new, dict) and old.keys() == new.keys():
            yield from _arrays(np.array(list(old.values())), np.array([new[key] for key in old]))
        else:
            yield None
    elif isinstance(old, list):
        if isinstance(new, list) and len(old) == len(new):
            for pair in zip(old, new, strict=True):
                yield from _arrays(*pair)
        else:
            yield None
    elif old is None or new is None or isinstance(new, dict | list):
        yield from () if old is new else [None]
    else:
        one, other = np.asarray(old), np.asarray(new)
        are_numbers = {one.dtype.kind in "biuf", other.dtype.kind in "biuf"}
        yield (one, other) if one.shape == other.shape and len(are_numbers) == 1 else None


def _floats_agree(old: Array, new: Array, spec: RolloutSpec) -> bool:
    if np.allclose(old, new, rtol=0, atol=spec.tolerance, equal_nan=True):
        return True
    if spec.compare == "values" or not old.ndim or old.shape[-1] < 2 or np.isnan(old + new).any():
        return False
    if spec.compare == "auto" and not (_are_probabilities(old) and _are_probabilities(new)):
        return False
    return np.array_equal(old.argmax(-1), new.argmax(-1))


def _are_probabilities(rows: Array) -> bool:
    return bool((rows >= 0).all() and (np.abs(rows.sum(-1) - 1) < _SUM_TOLERANCE).all())

"""Tells whether a scikit-learn estimator keeps its rows apart, so that they may be batched."""

import os
import pickle
from inspect import isroutine
from typing import Any

import numpy as np

from cortex.lib.wording import quote

# An estimator made only of objects from these packages has no custom code.
_KNOWN_PACKAGES = {"sklearn", "xgboost", "lightgbm", "_loss"}  # _loss is a part of scikit-learn
_KNOWN_PACKAGES |= {"numpy", "scipy", "pandas", "joblib", "builtins", "collections", "copyreg"}
# These steps draw a random number for each row in turn, or iterate over the whole table.
_MIXING_STEPS = {"DummyClassifier", "IterativeImputer", "MiniBatchNMF", "NMF"}
_USED_ONLY_TO_FIT = {"score_func", "scoring"}  # parameters whose functions never see a request


def find_obstacle(estimator: Any) -> str | None:
    """Return what may let an estimator's rows affect each other, or None if nothing can."""
    try:
        with open(os.devnull, "wb") as nowhere:
            _Inspector(nowhere, protocol=5).dump(estimator)
    except _MayMixRows as obstacle:
        return str(obstacle)
    except Exception as error:
        return f"its steps cannot be listed ({type(error).__name__})"
    return None


def is_custom(part: Any) -> bool:
    """Return whether an object, class or function comes from no library that we know."""
    named = part if isinstance(part, type) or isroutine(part) else type(part)
    package = (getattr(named, "__module__", None) or "builtins").partition(".")[0]
    return package not in _KNOWN_PACKAGES


class _MayMixRows(Exception):
    """A part of an estimator is not known to keep rows apart."""


class _Inspector(pickle.Pickler):
    """Checks every object that an estimator holds, however deeply, by pickling it again."""

    def reducer_override(self, part: Any) -> Any:
        """Check one object, and let pickle go on into it. Raises _MayMixRows."""
        if is_custom(part):
            name = getattr(part, "__name__", type(part).__name__)
            raise _MayMixRows(f"{quote(name)} is custom code, which may mix rows")
        if hasattr(part, "get_params") and not isinstance(part, type):
            _check_step(part)
        return NotImplemented


def _check_step(step: Any) -> None:
    name = type(step).__name__
    is_constant_dummy = getattr(step, "strategy", None) in ("prior", "most_frequent")
    if name in _MIXING_STEPS and not is_constant_dummy:
        raise _MayMixRows(f"the step {quote(name)} does not keep rows apart")
    for parameter, value in step.get_params(deep=False).items():
        if parameter not in _USED_ONLY_TO_FIT and _may_see_all_rows(value):
            function = getattr(value, "__name__", type(value).__name__)
            raise _MayMixRows(f"the step {quote(name)} calls {quote(function)}, which may mix rows")


def _may_see_all_rows(value: Any) -> bool:
    """Return whether a value is a function, other than a NumPy one that works cell by cell."""
    if isinstance(value, np.ufunc):
        return value.signature is not None
    return callable(value) and not isinstance(value, type) and not hasattr(value, "get_params")

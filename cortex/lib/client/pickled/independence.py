"""Works out whether an estimator gives each row the same answer with other rows as alone."""

import io
import pickle
from inspect import isroutine
from typing import Any

import numpy as np

from cortex.lib.wording import quote

# "_loss" is a compiled part of scikit-learn. The packages after it hold an estimator's data.
_PACKAGES = {"sklearn", "xgboost", "lightgbm", "_loss"}
_PACKAGES |= {"numpy", "scipy", "pandas", "joblib", "builtins", "collections", "copyreg"}
# These draw a random number for each row in turn, or iterate until the whole table converges.
_MIXING = {"DummyClassifier", "IterativeImputer", "MiniBatchNMF", "NMF"}
_USED_ONLY_TO_FIT = {"score_func", "scoring"}


class _Obstacle(Exception):
    """A part of the estimator is not known to keep rows apart."""


def find_obstacle(estimator: Any) -> str | None:
    """Return what may let an estimator's rows affect each other, or None if nothing can."""
    try:
        _Inspector(_Discarded(), protocol=5).dump(estimator)
    except _Obstacle as obstacle:
        return str(obstacle)
    except Exception as error:
        return f"its steps cannot be listed ({type(error).__name__})"
    return None


class _Discarded(io.BytesIO):
    """A file that keeps nothing."""

    def write(self, data: Any) -> int:
        return 0


class _Inspector(pickle.Pickler):
    """Checks every object that an estimator holds, however deeply, by pickling it again."""

    def reducer_override(self, part: Any) -> Any:
        named = part if isinstance(part, type) or isroutine(part) else type(part)
        package = (getattr(named, "__module__", None) or "builtins").partition(".")[0]
        if package not in _PACKAGES:
            raise _Obstacle(f"{quote(named.__name__)} is custom code, which may mix rows")
        if hasattr(part, "get_params") and not isinstance(part, type):
            _check_step(part)
        return NotImplemented


def _check_step(step: Any) -> None:
    name = type(step).__name__
    is_constant_dummy = getattr(step, "strategy", None) in ("prior", "most_frequent")
    if name in _MIXING and not is_constant_dummy:
        raise _Obstacle(f"the step {quote(name)} does not keep rows apart")
    for parameter, value in step.get_params(deep=False).items():
        if parameter not in _USED_ONLY_TO_FIT and _may_see_all_rows(value):
            function = getattr(value, "__name__", type(value).__name__)
            raise _Obstacle(f"the step {quote(name)} calls {quote(function)}, which may mix rows")


def _may_see_all_rows(value: Any) -> bool:
    """Return whether it is a function, other than one of NumPy's that works cell by cell."""
    if isinstance(value, np.ufunc):
        return value.signature is not None
    return callable(value) and not isinstance(value, type) and not hasattr(value, "get_params")

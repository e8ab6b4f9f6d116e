"""Finds NaN and infinity in a typed payload, where they would slip through every comparison."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any

Steps = tuple[object, ...]  # the fields, keys and indexes that lead to a value

_NEVER_FLOATS = frozenset((bool, int, str, bytes, type(None)))


def find_non_finite(made: Any, sent: Any, *, allows_nan: bool) -> tuple[Steps, float] | None:
    """Return where the caller put a number that is not finite, and that number, or None.

    `made` is the typed payload that was made from `sent`, which is plain JSON.
    """

    def is_refused(value: object) -> bool:
        if isinstance(value, Decimal):
            return value.is_infinite() or (value.is_nan() and not allows_nan)
        is_odd = isinstance(value, float) and not math.isfinite(value)
        return is_odd and not (allows_nan and value != value)

    found = _find(made, is_refused)
    # The predictor's own validators may make such numbers, for instance of a null.
    return found if found and _find(sent, _reads_as_non_finite) else None


def problem_with(number: float) -> str:
    """Say why a number that is not finite is refused, and how a NaN could be let in."""
    if Decimal(number).is_nan():
        return "expected a finite number, got NaN; send one, or set predictor.missing_values to nan"
    return "expected a finite number, got infinity"


def _reads_as_non_finite(value: Any) -> bool:
    try:
        return not math.isfinite(float(value))
    except OverflowError:
        return True
    except (TypeError, ValueError):
        return isinstance(value, str) and "nan" in value.lower()  # Decimal also reads "sNaN"


def _find(value: Any, is_wanted: Callable[[Any], bool]) -> tuple[Steps, Any] | None:
    if type(value) is float or type(value) in _NEVER_FLOATS or (members := _members(value)) is None:
        return ((), value) if is_wanted(value) else None
    for step, member in members:
        if type(member) is float and math.isfinite(member):
            continue
        if found := _find(member, is_wanted):
            return (step, *found[0]), found[1]
    return None


def _members(value: Any) -> Iterable[tuple[object, Any]] | None:
    """List what a container or a record holds, less its defaults. Return None for a scalar."""
    if isinstance(value, list | tuple | set | frozenset):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value):
        pairs = ((x, getattr(value, x.name, None)) for x in dataclasses.fields(value))
        return ((x.name, member) for x, member in pairs if member is not x.default)
    if hasattr(value, "model_fields_set"):
        given = value.model_fields_set
        return (x for x in value if x[0] in given and not _allows_inf_nan(type(value), x[0]))
    if hasattr(value, "__fields_set__"):  # Pydantic 1
        return (x for x in value if x[0] in value.__fields_set__)
    if hasattr(value, "__struct_fields__"):  # msgspec
        return ((name, getattr(value, name)) for name in value.__struct_fields__)
    return None


def _allows_inf_nan(model: Any, name: str) -> bool:
    """Tell whether a Pydantic model says outright that a field takes such numbers."""
    rules = getattr(model.model_fields.get(name), "metadata", ())
    said = (getattr(rule, "allow_inf_nan", False) for rule in rules)
    return bool(model.model_config.get("allow_inf_nan")) or any(said)

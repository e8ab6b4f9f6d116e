"""Finds NaN and infinity in a typed payload, where they would slip through every comparison."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

Steps = tuple[object, ...]  # the fields, keys and indexes that lead to a value

SCALARS = frozenset((bool, int, float, str, bytes, type(None)))
_DECIMAL_NAN = re.compile(r"(?i)\s*[-+]?s?nan\d*\s*")


def find_non_finite(made: Any, sent: Any, *, allows_nan: bool) -> tuple[Steps, float] | None:
    """Return where the caller put a number that is not finite, and that number, or None.

    `made` is the typed payload that was made from `sent`, which is plain JSON.
    """
    try:  # A flat record of finite numbers, the commonest payload, needs no search.
        if type(sent) is dict and math.isfinite(sum(sent.values())):
            return None
    except (TypeError, OverflowError):
        pass
    return _search(made, sent, allows_nan)


def _search(made: Any, sent: Any, allows_nan: bool) -> tuple[Steps, float] | None:
    def is_refused(value: object) -> bool:
        if isinstance(value, Decimal):
            return value.is_infinite() or (value.is_nan() and not allows_nan)
        is_odd = isinstance(value, float) and not math.isfinite(value)
        return is_odd and not (allows_nan and value != value)

    # The predictor's own validators may make such numbers, for instance of a null.
    cleared: set[int] = set()
    for steps, number in _find(made, is_refused):
        if id(source := _source_of(sent, steps)) not in cleared:
            if next(_find(source, _reads_as_non_finite), None):
                return steps, number
            cleared.add(id(source))
    return None


def _source_of(sent: Any, steps: Steps) -> Any:
    """Return the part of the JSON that the steps lead to, or the last part that they reach."""
    for step in steps:
        try:
            sent = sent if isinstance(sent, str) else sent[step]
        except (LookupError, TypeError):  # The field has an alias, or a validator has added it.
            break
    return sent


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
        return isinstance(value, str) and bool(_DECIMAL_NAN.fullmatch(value))


def _find(value: Any, is_wanted: Callable[[Any], bool]) -> Iterator[tuple[Steps, Any]]:
    """Yield each wanted scalar in a value, with the steps that lead to it."""
    if type(value) in SCALARS or (members := _members(value)) is None:
        if is_wanted(value):
            yield (), value
        return
    for step, member in members:
        if type(member) is not float or not math.isfinite(member):
            yield from (((step, *steps), found) for steps, found in _find(member, is_wanted))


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

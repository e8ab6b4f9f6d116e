"""Reads payloads that are annotated as dataclasses or Pydantic models.

NaN and infinity are refused, since they would slip through every comparison in the user's code.
"""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cache, partial
from typing import Any

import msgspec
import numpy as np

from cortex.core.context import Body
from cortex.core.payloads.annotations import (
    Column,
    is_pydantic_1,
    needs_pydantic,
    non_finite_problem,
)
from cortex.core.payloads.schemas import Schema, sample_value, schema_of
from cortex.lib.errors import HTTPError, InputError, PredictorError, UserCodeError
from cortex.lib.mappings import MultiValues
from cortex.lib.tensor.names import match_request_keys
from cortex.lib.tensor.signature import MAX_EXAMPLE_VALUES
from cortex.lib.wording import listing, one_line, quote, redact

Steps = tuple[object, ...]  # the fields, keys and indexes that lead to a value

_SCALARS = frozenset((bool, int, float, str, bytes, type(None)))
_DECIMAL_NAN = re.compile(r"(?i)\s*[-+]?s?nan\d*\s*")

_MAX_PROBLEMS = 10  # in one message
_MSGSPEC_PLACE = re.compile(r"(.*) - at `(?:key` in `)?\$\.?(.*)`", re.DOTALL)
_MSGSPEC_MISSING = re.compile(r"Object missing required field `(.*)`")


class RecordPayload:
    """Validates requests against an annotation. Raises UserCodeError if none could ever fit."""

    def __init__(self, annotation: Any, place: str, *, allows_nan: bool = False) -> None:
        self._allows_nan = allows_nan
        self._place = f"{place}: checking the payload"
        self._schema = schema = schema_of(annotation) or Schema({})
        self._takes_rows, self.columns = schema.is_list(), schema.columns()
        self._renaming: tuple[tuple[object, ...], dict[str, str]] = (), {}  # for the last keys seen
        self._list_fields = {name for name, x in self.columns.items() if x.types & {"array", "any"}}
        try:
            self._validate = _validator(annotation, self.columns)
        except Exception as error:
            problem = f"{place}: the annotation of the payload cannot be read from JSON: {error}"
            raise UserCodeError(problem) from None

    def read(self, body: Body) -> Any:
        return self._validated(self._with_field_names(self._as_json(body.payload())))

    def finish(self, read: Any) -> Any:
        return read

    def example(self) -> object | None:
        with suppress(HTTPError, TypeError, ValueError):
            text = json.dumps(sample_value(self._schema, self._schema.root))
            if text.count(",") < MAX_EXAMPLE_VALUES:
                self._validated(json.loads(text))
                return json.loads(text)  # type: ignore[no-any-return]
        return None

    def _validated(self, value: Any) -> Any:
        try:
            typed = self._validate(value)
            found = _find_non_finite(typed, value, allows_nan=self._allows_nan)
        except HTTPError:
            raise
        except RecursionError:
            raise InputError("the payload is nested too deeply") from None
        except Exception as error:  # raised by the user's validator
            raise PredictorError(self._place, error) from None
        if found:
            raise InputError(_field_error(_path(found[0]), non_finite_problem(found[1])))
        return typed

    def _with_field_names(self, value: Any) -> Any:
        """Rename each key of a record that spells a field in another way, such as `Petal Width`."""
        if type(value) is list and self._takes_rows:
            return [self._with_field_names(x) if type(x) is dict else x for x in value]
        if type(value) is not dict or value.keys() >= self.columns.keys():
            return value
        keys, fields = self._renaming
        if keys != (given := tuple(value)):
            fields = {
                key: name for key, name in fields_by_key(given, self.columns).items() if key != name
            }
            self._renaming = given, fields
        return {fields.get(key, key): x for key, x in value.items()} if fields else value

    def _as_json(self, payload: Any) -> Any:
        """Convert a form, or a protocol's tensors, to the values that JSON would have given."""
        if type(payload) is MultiValues:
            return {name: self._form_field(name, _form_values(payload, name)) for name in payload}
        if isinstance(payload, np.ndarray):
            return payload.tolist()
        if type(payload) is not dict or not isinstance(next(iter(payload.values()), 0), np.ndarray):
            return payload
        if not self._takes_rows:
            return {name: self._tensor_field(name, array) for name, array in payload.items()}
        if len(counts := {x.shape[:1] for x in payload.values()}) > 1 or () in counts:
            raise InputError("the inputs are columns, and must all have the same number of rows")
        return [
            {name: self._tensor_field(name, array[row, ...]) for name, array in payload.items()}
            for row in range(*counts.pop())
        ]

    def _tensor_field(self, name: str, array: Any) -> Any:
        """Return a tensor's values. One element is a scalar, unless the field is a list."""
        return array.item() if array.size == 1 and name not in self._list_fields else array.tolist()

    def _form_field(self, name: str, values: list[Any]) -> Any:
        """Return a form's values for one field. A blank is None, unless the field takes text."""
        if len(values) != 1 or name in self._list_fields:
            return values
        is_blank = values == [""] and name in self.columns
        return None if is_blank and "string" not in self.columns[name].types else values[0]


def fields_by_key(keys: Iterable[object], fields: Collection[str]) -> dict[str, str]:
    """Return the field that each key fills, if any. Raises InputError if that is unclear."""
    return {key: name for name, key in match_request_keys(keys, fields).items()}


def _form_values(form: MultiValues[Any], name: str) -> list[Any]:
    return [each if isinstance(each, str) else each.file.getvalue() for each in form.getlist(name)]


def _validator(annotation: Any, columns: Mapping[str, Column]) -> Callable[[Any], Any]:
    if is_pydantic_1(annotation):
        from pydantic import v1  # optional

        return partial(_validate_pydantic, partial(v1.parse_obj_as, annotation), v1.ValidationError)
    if needs_pydantic(annotation):
        from pydantic import TypeAdapter, ValidationError  # optional

        return partial(_validate_pydantic, TypeAdapter(annotation).validate_python, ValidationError)
    msgspec.json.schema(annotation, schema_hook=_no_json_form)
    return partial(_validate_msgspec, annotation, columns)


def _no_json_form(cls: Any) -> dict[str, Any]:
    raise TypeError(f"it holds {getattr(cls, '__name__', cls)}; use lists, numbers and text")


def _validate_msgspec(annotation: Any, columns: Mapping[str, Column], value: Any) -> Any:
    try:
        typed = msgspec.convert(value, annotation, strict=False)
    except msgspec.ValidationError as error:
        match = _MSGSPEC_PLACE.fullmatch(str(error))
        problem, field = match.groups() if match else (str(error), "")
        if missing := _MSGSPEC_MISSING.fullmatch(problem):
            problem, field = "it is required", f"{field}.{missing[1]}".lstrip(".")
        if problem.startswith("Invalid enum") and (column := columns.get(field.split("].")[-1])):
            problem += f"; expected one of {listing(column.choices)}" if column.choices else ""
        raise InputError(_field_error(field, problem.replace("`", ""))) from None
    _order_fields((typed,))
    return typed


def _order_fields(values: Collection[Any]) -> None:
    """Put each dataclass's attributes in the order of its fields, defaults included.

    msgspec sets them in the request's order, so a row that is made from `vars(payload)` would have
    its columns mixed up.
    """
    for value in values:
        kind: Any = type(value)
        if names := _field_names(kind):
            fields = getattr(value, "__dict__", None)
            if fields is None or tuple(fields) != names:
                known = {name: getattr(value, name) for name in names if hasattr(value, name)}
                if fields is not None:
                    object.__setattr__(value, "__dict__", known | fields)
                fields = known
            members: Collection[Any] = fields.values()
        elif issubclass(kind, list | tuple | set | frozenset | dict):
            members = value.values() if isinstance(value, dict) else value
        else:
            continue
        if not _SCALARS.issuperset(map(type, members)):
            _order_fields(members)


@cache
def _field_names(kind: Any) -> tuple[str, ...]:
    """Return the names of a dataclass's fields. Any other type has none."""
    is_dataclass = dataclasses.is_dataclass(kind)
    return tuple(field.name for field in dataclasses.fields(kind)) if is_dataclass else ()


def _validate_pydantic(validate: Callable[[Any], Any], failure: Any, value: Any) -> Any:
    try:
        return validate(value)
    except failure as error:
        found: Sequence[Mapping[str, Any]] = error.errors()
        problems = [_field_error(_path(each["loc"]), each["msg"]) for each in found[:_MAX_PROBLEMS]]
        if len(found) > _MAX_PROBLEMS:
            problems.append(f"and {len(found) - _MAX_PROBLEMS:,} more")
        raise InputError("; ".join(problems)) from None


def _path(steps: Sequence[object]) -> str:
    written = (f"[{x}]" if isinstance(x, int) else f".{x}" for x in steps if x != "__root__")
    return "".join(written).removeprefix(".")


def _field_error(field: str, problem: str) -> str:
    problem = one_line(redact(problem)).removeprefix("Value error, ")
    problem = problem[:1].lower() + problem[1:] if problem[1:2].islower() else problem
    return f"{f'field {quote(field)}' if field else 'the payload'}: {problem}"


def _find_non_finite(typed: Any, sent: Any, *, allows_nan: bool) -> tuple[Steps, float] | None:
    """Return where the caller put a number that is not finite, and that number, or None.

    `typed` is the payload that was made from `sent`, which is plain JSON.
    """
    try:  # A flat record of finite numbers, the commonest payload, needs no search.
        if type(sent) is dict and math.isfinite(sum(sent.values())):
            return None
    except (TypeError, OverflowError):
        pass

    def is_refused(value: object) -> bool:
        if isinstance(value, Decimal):
            return value.is_infinite() or (value.is_nan() and not allows_nan)
        is_non_finite = isinstance(value, float) and not math.isfinite(value)
        return is_non_finite and not (allows_nan and value != value)

    # A number is refused only if the JSON has one there too. The predictor's own validators are
    # free to make one, for instance from a null.
    checked: set[int] = set()
    for steps, number in _find(typed, is_refused):
        if id(source := _source_of(sent, steps)) not in checked:
            if next(_find(source, _reads_as_non_finite), None):
                return steps, number
            checked.add(id(source))
    return None


def _source_of(sent: Any, steps: Steps) -> Any:
    """Return the part of the JSON that the steps lead to, or the last part that they reach."""
    for step in steps:
        try:
            sent = sent if isinstance(sent, str) else sent[step]
        except (LookupError, TypeError):  # The field has an alias, or a validator has added it.
            break
    return sent


def _reads_as_non_finite(value: Any) -> bool:
    try:
        return not math.isfinite(float(value))
    except OverflowError:
        return True
    except (TypeError, ValueError):
        return isinstance(value, str) and bool(_DECIMAL_NAN.fullmatch(value))


def _find(value: Any, is_wanted: Callable[[Any], bool]) -> Iterator[tuple[Steps, Any]]:
    """Yield each wanted scalar in a value, with the steps that lead to it."""
    if type(value) in _SCALARS or (members := _members(value)) is None:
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

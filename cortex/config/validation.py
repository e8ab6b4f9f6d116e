"""Reads a parsed file into the sections of the configuration tree, and explains any mistake."""

from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from cortex.config.keys import Section, keys_of
from cortex.config.predictor_spec import PredictorSpec
from cortex.config.spec import ApiSpec
from cortex.lib.document import Document, KeyPath
from cortex.lib.errors import SpecError
from cortex.lib.wording import listing, quote, suggest

S = TypeVar("S", bound=Section)

# Cortex records these at the top of a stored spec, and no server reads them.
_RECORD_KEYS = ("last_updated", "project_id", "spec_id", "predictor_key")
_TYPE_NAMES: dict[type[inspect.Type], str] = {
    inspect.BoolType: "true or false",
    inspect.IntType: "a whole number",
    inspect.StrType: "text",
    inspect.DictType: "a mapping",
    inspect.ListType: "a list",
    inspect.StructType: "a mapping",
}


def normal_key(key: object) -> str:
    """Return a key in lower case, with "_" for "-"."""
    return str(key).strip().lower().replace("-", "_")


def normal_keys(value: object) -> dict[str, Any]:
    """Return a mapping with normal keys and no null values, or {} if the value is no mapping."""
    items = value.items() if isinstance(value, dict) else ()
    return {normal_key(key): item for key, item in items if item is not None}


class KeyValidator:
    """Reads sections from one document. With `lenient`, it ignores unknown keys and empty text."""

    def __init__(self, document: Document, *, lenient: bool) -> None:
        self._document = document
        self._lenient = lenient
        self.ignored_keys: list[str] = []  # the cluster's keys that it has met so far

    def section(self, cls: type[S], value: object, path: KeyPath) -> S:
        """Return the mapping at `path` as an instance of `cls`. Raises SpecError."""
        if not isinstance(value, dict):
            raise self._error(path, f"expected a mapping of keys, got {quote(value)}")
        keys = keys_of(cls)
        found: dict[str, object] = {}
        for written, item in value.items():
            name, place = normal_key(written), (*path, written)
            if name in found:
                raise self._document.error(place, f"the key {quote(name)} is given twice")
            if name not in keys:
                self._check_unknown_key(cls, place, item)
            elif item is not None and not (self._lenient and item == ""):
                found[name] = self._value(keys[name].type, item, place)
        for name, key in keys.items():
            if key.required and name not in found:
                raise self._error(path, f"the key {quote(name)} is required")
        return cls(**{keys[name].attribute: item for name, item in found.items()})

    def _check_unknown_key(self, cls: type[Section], path: KeyPath, value: object) -> None:
        """Raise SpecError, with a hint, unless the key is one that a server may ignore."""
        name, parent = normal_key(path[-1]), self._dotted(path[:-1])
        if name in cls.CLUSTER_KEYS or cls.ACCEPTS_ANY_KEY:
            if value:
                self.ignored_keys.append(f"{parent}.{name}" if parent else name)
            return
        if self._lenient or (cls is ApiSpec and name in _RECORD_KEYS):
            return
        if cls is ApiSpec and name in keys_of(PredictorSpec):
            hint = 'it belongs under "predictor"'
        elif cls is PredictorSpec and name in keys_of(ApiSpec):
            hint = 'it belongs beside "predictor"'
        else:
            hint = suggest(name, [*keys_of(cls), *cls.CLUSTER_KEYS])
        where = f" in {parent}" if parent else ""
        raise self._document.error(path, f"unknown key {quote(path[-1])}{where}; {hint}")

    def _value(self, annotation: Any, value: object, path: KeyPath) -> object:
        """Return a value in its key's type.

        Sections are read here and not by msgspec, so that an error can name its line.
        """
        info = inspect.type_info(annotation)
        forms = _alternatives(info)
        for form in forms:
            match form, value:
                case inspect.BoolType(), bool():
                    return value
                case inspect.ListType(item_type=inspect.StructType(cls=cls)), list(items):
                    return [self._value(cls, x, (*path, at)) for at, x in enumerate(items)]
        section: Any = next((x.cls for x in forms if isinstance(x, inspect.StructType)), None)
        has_choices = any(isinstance(form, inspect.LiteralType) for form in forms)
        if section and (isinstance(value, dict) or not has_choices):
            return self.section(section, value, path)
        try:
            return msgspec.convert(
                self._coerce(forms, value, path),
                annotation,
                strict=False,
                dec_hook=lambda unit, text: unit.parse(text),
            )
        except msgspec.ValidationError as error:
            expected = _describe_type(info)
            if expected is None or " - at `" in str(error):  # the fault is inside the value
                problem = str(error).replace("`", "").replace("Expected", "expected")
            else:
                problem = f"expected {expected}"
            raise self._error(
                path, f"{problem}, got {quote(value)}{_spelling_hint(forms, value)}"
            ) from None

    def _coerce(self, forms: list[inspect.Type], value: object, path: KeyPath) -> object:
        """Forgive a value's form: unquoted text such as 1.10, letter case, an item for a list."""
        for form in forms:
            if isinstance(form, inspect.StrType) and isinstance(value, bool | int | float):
                return self._document.spelling(path) or str(value)
            if isinstance(form, inspect.LiteralType) and isinstance(value, str):
                spellings = {str(each).lower(): each for each in form.values}
                return spellings.get(value.strip().lower(), value)
            if isinstance(form, inspect.ListType) and isinstance(value, list | str | dict):
                items = value if isinstance(value, list) else [value]
                inner = _alternatives(form.item_type)
                return [self._coerce(inner, item, (*path, at)) for at, item in enumerate(items)]
            if isinstance(form, inspect.DictType) and isinstance(value, dict):
                inner = _alternatives(form.value_type)
                if all(isinstance(each, inspect.StrType) for each in inner):
                    value = {key: item for key, item in value.items() if item is not None}
                return {key: self._coerce(inner, item, (*path, key)) for key, item in value.items()}
        return value

    def _error(self, path: KeyPath, problem: str) -> SpecError:
        place = self._dotted(path)
        return self._document.error(path, f"{place}: {problem}" if place else problem)

    def _dotted(self, path: KeyPath) -> str:
        """Return a path such as "predictor.models", counted from the API's entry."""
        steps = path[2:] if self._lenient and path[:1] == ("apis",) else path
        return ".".join(normal_key(step) for step in steps if isinstance(step, str))


def _alternatives(info: inspect.Type) -> list[inspect.Type]:
    """Return the types that a value may have, with unions and metadata unwrapped."""
    if isinstance(info, inspect.Metadata):
        return _alternatives(info.type)
    if isinstance(info, inspect.UnionType):
        return [form for each in info.types for form in _alternatives(each)]
    return [info]


def _describe_type(info: inspect.Type) -> str | None:
    """Return the words for a type that complete "expected ...", if it has any."""
    if isinstance(info, inspect.Metadata) and info.extra_json_schema:
        return str(info.extra_json_schema["description"])
    if isinstance(info, inspect.UnionType):
        return " or ".join(filter(None, map(_describe_type, info.types))) or None
    if isinstance(info, inspect.LiteralType):
        return f"one of {listing(info.values)}"
    return _TYPE_NAMES.get(type(info))


def _spelling_hint(forms: list[inspect.Type], value: object) -> str:
    """Return "; did you mean ...?" for a value that is close to one of the choices."""
    for form in forms:
        if isinstance(form, inspect.LiteralType):
            hint = suggest(value, [str(each) for each in form.values])
            return f"; {hint}" if hint.endswith("?") else ""
    return ""

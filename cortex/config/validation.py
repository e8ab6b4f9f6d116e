"""Checks a document against the schema, and says where and how it departs from it."""

from collections.abc import Collection
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from cortex.config import schema
from cortex.config.document import Document, KeyPath
from cortex.lib.errors import SpecError
from cortex.lib.wording import listing, quote, suggest

S = TypeVar("S", bound=schema.Section)

_KINDS: dict[type[inspect.Type], str] = {
    inspect.BoolType: "true or false",
    inspect.IntType: "a whole number",
    inspect.StrType: "text",
    inspect.DictType: "a mapping",
    inspect.ListType: "a list",
    inspect.StructType: "a mapping",
}


def normal_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def normal_keys(value: object) -> dict[str, Any]:
    """The entries that are set, if this is a mapping."""
    items = value.items() if isinstance(value, dict) else ()
    return {normal_key(key): item for key, item in items if item is not None}


class Validator:
    """Reads one API's entry. `lenient` passes over unknown keys, for specs that Cortex stored."""

    def __init__(self, document: Document, *, lenient: bool) -> None:
        self._document = document
        self._lenient = lenient
        self.ignored_keys: list[str] = []

    def section(self, cls: type[S], value: object, path: KeyPath) -> S:
        if not isinstance(value, dict):
            raise self._error(path, f"expected a mapping of keys, got {quote(value)}")
        fields = {field.encode_name: field for field in msgspec.structs.fields(cls)}
        found: dict[str, object] = {}
        for key, item in value.items():
            name = normal_key(key)
            if name in found:
                raise self._document.error((*path, key), f"the key {quote(name)} is given twice")
            if name not in fields:
                self._other_key(cls, fields, (*path, key), item)
            elif item is not None and not (self._lenient and item == ""):
                found[name] = self._value(fields[name].type, item, (*path, key))
        for name, field in fields.items():
            if field.required and name not in found:
                raise self._error(path, f"the key {quote(name)} is required")
        return cls(**{fields[name].name: item for name, item in found.items()})

    def _other_key(
        self, cls: type[schema.Section], known: Collection[str], path: KeyPath, value: object
    ) -> None:
        name, parent = normal_key(path[-1]), self._dotted(path[:-1])
        ignored = schema.IGNORED_KEYS.get(cls, set())
        if name in ignored or cls in schema.CLUSTER_SECTIONS:
            if value:
                self.ignored_keys.append(f"{parent}.{name}" if parent else name)
        elif not self._lenient and name not in schema.RECORD_KEYS.get(cls, ()):
            hint = suggest(name, [*known, *sorted(ignored)])
            if cls is schema.Entry and name in schema.Predictor.__struct_fields__:
                hint = 'it belongs under "predictor"'
            elif cls is schema.Predictor and name in schema.Entry.__struct_fields__:
                hint = "it belongs at the top level"
            where = f" in {parent}" if parent else ""
            raise self._document.error(path, f"unknown key {quote(path[-1])}{where}; {hint}")

    def _value(self, annotation: Any, value: object, path: KeyPath) -> object:
        forms = _forms(inspect.type_info(annotation))
        for form in forms:
            if isinstance(form, inspect.ListType) and isinstance(value, list):
                if isinstance(inner := form.item_type, inspect.StructType):
                    return [self._value(inner.cls, x, (*path, at)) for at, x in enumerate(value)]
            elif isinstance(form, inspect.BoolType) and isinstance(value, bool):
                return value
        for form in forms:
            has_words = any(isinstance(each, inspect.LiteralType) for each in forms)
            if isinstance(form, inspect.StructType) and (isinstance(value, dict) or not has_words):
                return self.section(form.cls, value, path)  # type: ignore[type-var]
        try:
            return msgspec.convert(
                self._tidy(forms, value, path),
                annotation,
                strict=False,
                dec_hook=lambda unit, text: unit.parse(text),
            )
        except msgspec.ValidationError as error:
            expected = _expectation(inspect.type_info(annotation))
            if expected is None or " - at `" in str(error):
                problem = str(error).replace("`", "").replace("Expected", "expected")
            else:
                problem = f"expected {expected}"
            raise self._error(path, f"{problem}, got {quote(value)}{_hint(forms, value)}") from None

    def _tidy(self, forms: list[inspect.Type], value: object, path: KeyPath) -> object:
        """Undo what YAML made of unquoted text, and forgive letter case and a missing list."""
        for form in forms:
            if isinstance(form, inspect.StrType) and isinstance(value, bool | int | float):
                return self._document.spelling(path) or str(value)
            if isinstance(form, inspect.LiteralType) and isinstance(value, str):
                spellings = {str(each).lower(): each for each in form.values}
                return spellings.get(value.strip().lower(), value)
            if isinstance(form, inspect.ListType) and isinstance(value, list | str | dict):
                items = value if isinstance(value, list) else [value]
                inner = _forms(form.item_type)
                return [self._tidy(inner, item, (*path, at)) for at, item in enumerate(items)]
            if isinstance(form, inspect.DictType) and isinstance(value, dict):
                inner = _forms(form.value_type)
                if all(isinstance(each, inspect.StrType) for each in inner):
                    value = {key: item for key, item in value.items() if item is not None}
                return {key: self._tidy(inner, item, (*path, key)) for key, item in value.items()}
        return value

    def _error(self, path: KeyPath, problem: str) -> SpecError:
        place = self._dotted(path)
        return self._document.error(path, f"{place}: {problem}" if place else problem)

    def _dotted(self, path: KeyPath) -> str:
        steps = path[2:] if self._lenient and path[:1] == ("apis",) else path  # as in a context
        return ".".join(normal_key(step) for step in steps if isinstance(step, str))


def _forms(info: inspect.Type) -> list[inspect.Type]:
    """The plain types that a value may have."""
    if isinstance(info, inspect.Metadata):
        return _forms(info.type)
    if isinstance(info, inspect.UnionType):
        return [form for each in info.types for form in _forms(each)]
    return [info]


def _expectation(info: inspect.Type) -> str | None:
    if isinstance(info, inspect.Metadata) and info.extra_json_schema:
        return str(info.extra_json_schema["description"])
    if isinstance(info, inspect.UnionType):
        return " or ".join(filter(None, map(_expectation, info.types))) or None
    if isinstance(info, inspect.LiteralType):
        return f"one of {listing(info.values)}"
    return _KINDS.get(type(info))


def _hint(forms: list[inspect.Type], value: object) -> str:
    for form in forms:
        if isinstance(form, inspect.LiteralType):
            hint = suggest(value, [str(each) for each in form.values])
            return f"; {hint}" if hint.endswith("?") else ""
    return ""

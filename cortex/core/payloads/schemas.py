"""Writes JSON Schemas for annotations and signatures, and sample values that fit a schema."""

import math
import typing
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from cortex.core.payloads.annotations import Column, is_pydantic_1, needs_pydantic
from cortex.lib.tensor.arrays import ANY
from cortex.lib.tensor.signature import MapType, SequenceType, Shape, TensorType, ValueType
from cortex.lib.tensor.untyped import CELL_RULES

Json = dict[str, Any]
COMPONENTS = "#/components/schemas/"

# JSON Schema's types, by the kind of a NumPy dtype and by Python's class.
_TYPE_BY_KIND = {"f": "number", "i": "integer", "u": "integer", "b": "boolean", "O": "string"}
_TYPE_BY_CLASS = {str: "string", bool: "boolean", int: "integer", float: "number"}
_SAMPLE_BY_FORMAT = {
    "date": "2024-01-31",
    "date-time": "2024-01-31T12:00:00Z",
    "time": "12:00:00",
    "duration": "PT1S",
    "email": "name@example.com",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
    "decimal": "0",
}
_MAX_DEPTH, _MAX_LENGTH = 6, 64  # bound a made-up sample value


class Schema(Struct, frozen=True):
    """Holds a JSON Schema, with the named schemas that it refers to."""

    root: Json
    named: dict[str, Json] = {}  # the schemas that it refers to, by name

    def resolved(self, node: Json) -> Json:
        """Return a node with its `$ref` followed. Its own keys take precedence."""
        while "$ref" in node:
            own = {key: value for key, value in node.items() if key != "$ref"}
            node = self.named[node["$ref"].removeprefix(COMPONENTS)] | own
        return node

    def alternatives(self, node: Json) -> list[Json]:
        """Return the alternatives that a node allows, other than null."""
        node = self.resolved(node)
        if choices := node.get("anyOf") or node.get("oneOf") or node.get("allOf"):
            return [form for each in choices for form in self.alternatives(each)]
        return [] if node.get("type") == "null" else [node]

    def is_list(self) -> bool:
        """Tell whether every value that fits is a list."""
        return {each.get("type") for each in self.alternatives(self.root)} == {"array"}

    def columns(self) -> dict[str, Column]:
        """Return the fields of a record, or of each record in a list."""
        records = self.alternatives(self.root)
        if self.is_list():
            items = (each.get("items") for each in records)
            records = [
                x for each in items if isinstance(each, dict) for x in self.alternatives(each)
            ]
        found: dict[str, Column] = {}
        for name, field in (x for each in records for x in each.get("properties", {}).items()):
            column = found.setdefault(name, Column())
            for form in self.alternatives(field):
                choices = [x for x in form.get("enum", [form.get("const")]) if x is not None]
                column.choices += choices
                kinds = (
                    form.get("type")
                    or [_TYPE_BY_CLASS.get(type(x), "any") for x in choices]
                    or "any"
                )
                column.types |= {kinds} if isinstance(kinds, str) else set(kinds)
        return found


def schema_of(annotation: Any, *, is_result: bool = False, prefix: str = "") -> Schema | None:
    """Return an annotation's schema, or None if JSON Schema cannot describe it."""
    template = COMPONENTS + prefix
    try:
        if is_pydantic_1(annotation):
            from pydantic import v1  # optional

            root = v1.schema_of(
                annotation, by_alias=not is_result, ref_template=template + "{model}"
            )
            named = root.pop("definitions", {})
        elif needs_pydantic(annotation):
            from pydantic import TypeAdapter  # optional

            root = TypeAdapter(annotation).json_schema(
                by_alias=not is_result,
                ref_template=template + "{model}",
                mode="serialization" if is_result else "validation",
            )
            named = root.pop("$defs", {})
        else:
            (root,), named = msgspec.json.schema_components(
                [annotation], schema_hook=_array_schema, ref_template=template + "{name}"
            )
    except Exception:  # each library has errors of its own, and may run the user's hooks
        return None
    return Schema(root, {prefix + name: each for name, each in named.items()})


def _array_schema(cls: Any) -> Json:
    if (typing.get_origin(cls) or cls) is not np.ndarray:
        raise NotImplementedError
    return {"type": "array"}


def value_schema(kind: ValueType, *, is_result: bool = False, nullable: bool = False) -> Json:
    """Return the schema of a model's input or output. In a result, NaN is written as null."""
    if isinstance(kind, SequenceType):
        return {"type": "array", "items": value_schema(kind.item, is_result=is_result)}
    if isinstance(kind, MapType):
        return {"type": "object", "additionalProperties": _element_schema(kind.value, is_result)}
    if not isinstance(kind, TensorType):
        return {}
    if kind.shape is None:
        return {"description": f"{kind.name}, of any shape"}
    return _nested(_element_schema(kind, is_result, nullable), kind.shape)


def row_schema(kind: ValueType, *, is_result: bool = False, nullable: bool = False) -> Json:
    """Return the schema of one row of a value. A row with one element may be a scalar."""
    if isinstance(kind, SequenceType):
        return value_schema(kind.item, is_result=is_result)
    if not isinstance(kind, TensorType) or not kind.shape:
        return value_schema(kind, is_result=is_result)
    element, rest = _element_schema(kind, is_result, nullable), kind.shape[1:]
    if any(isinstance(size, int) and size != 1 for size in rest):
        return _nested(element, rest)
    return {"anyOf": [element, _nested(element, rest)]} if rest else element


def _element_schema(kind: TensorType, is_result: bool, nullable: bool = False) -> Json:
    if kind.dtype is ANY:
        schema: Json = CELL_RULES[kind.name].schema
    elif name := _TYPE_BY_KIND.get(kind.dtype.kind):
        schema = {"type": name}
    else:
        schema = {"type": ["string", "object"], "description": 'Text, or {"b64": ...}'}
    if not schema or not (nullable or (is_result and schema["type"] == "number")):
        return schema
    types = schema["type"]
    return schema | {"type": [*([types] if isinstance(types, str) else types), "null"]}


def _nested(element: Json, shape: Shape) -> Json:
    for size in reversed(shape):
        bounds = {"minItems": size, "maxItems": size} if isinstance(size, int) else {}
        element = {"type": "array", "items": element, **bounds}
    return element


def sample_value(schema: Schema, node: Json, depth: int = 0) -> Any:
    """Return a value for a schema's node: the author's example or default, or a made-up one.

    It may break a rule of the schema, such as a pattern.
    """
    for each in (schema.resolved(node), *schema.alternatives(node)[:1]):
        if given := each.get("examples") or [each[x] for x in ("example", "const") if x in each]:
            return given[0]
        if each.get("default") is not None:
            return each["default"]
    if depth > _MAX_DEPTH or not (alternatives := schema.alternatives(node)):
        return None
    node, kind = alternatives[0], alternatives[0].get("type")
    if node.get("enum"):
        return node["enum"][0]
    if kind == "object":
        members, required = node.get("properties", {}), node.get("required", ())
        values = {x: sample_value(schema, members[x], depth + 1) for x in required or members}
        return {name: x for name, x in values.items() if x is not None or name in required}
    if kind == "array":
        count = min(max(node.get("minItems", 1), 1), node.get("maxItems", _MAX_LENGTH), _MAX_LENGTH)
        if isinstance(items := node.get("prefixItems") or node.get("items", {}), list):
            return [sample_value(schema, each, depth + 1) for each in items]
        return [sample_value(schema, items or {}, depth + 1)] * count
    if kind == "string":
        text = "text".ljust(min(node.get("minLength", 0), _MAX_LENGTH), "x")
        return _SAMPLE_BY_FORMAT.get(node.get("format", ""), text[: node.get("maxLength")])
    return False if kind == "boolean" else _sample_number(node, kind == "integer")


def _sample_number(node: Json, is_whole: bool) -> float:
    low: Any = node.get("minimum", node.get("exclusiveMinimum", -math.inf))
    high: Any = node.get("maximum", node.get("exclusiveMaximum", math.inf))
    for value in (0, 1, low, low + 1, high, high - 1, (low + high) / 2):
        is_excluded = value in (node.get("exclusiveMinimum"), node.get("exclusiveMaximum"))
        if low <= value <= high and math.isfinite(value) and not is_excluded:
            return int(value) if is_whole else float(value)
    return 0

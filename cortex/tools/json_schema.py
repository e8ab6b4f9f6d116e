"""Describes the keys of cortex.yaml, from the classes that validate it, as a JSON Schema."""

import ast
import json
from inspect import getsource
from itertools import pairwise
from typing import Any, NamedTuple

from msgspec import inspect

from cortex.config.keys import Duration, Section, Size, keys_of
from cortex.config.predictor_spec import PredictorSpec
from cortex.config.spec import ApiSpec, Networking
from cortex.config.splitter import Splitter
from cortex.tools.deploy.cluster_keys import (
    Compute,
    Containers,
    Millicores,
    Scaling,
    UpdateStrategy,
)

Json = dict[str, Any]


class _ApiClusterKeys(Section, frozen=True):
    """Describes the top-level keys that `cortex manifests` reads."""

    compute: Compute | None = None
    """For `cortex manifests`: the resources of each pod."""
    autoscaling: Scaling | None = None
    """How many replicas `cortex manifests` asks for, and how many requests each takes."""
    update_strategy: UpdateStrategy | None = None
    """For `cortex manifests`: how pods are replaced."""


class _NetworkingClusterKeys(Section, frozen=True):
    """Describes the key under `networking` that nothing reads."""

    api_gateway: Any = None
    """Accepted and not acted on."""


# For each section, the keys that a server ignores and so does not define.
_CLUSTER_KEYS: dict[type[Section], type[Section]] = {
    ApiSpec: _ApiClusterKeys,
    PredictorSpec: Containers,
    Networking: _NetworkingClusterKeys,
}
_UNITS: dict[type, Json] = {
    Duration: {
        "description": "a duration with its unit, such as 500ms, 60s or 1m30s",
        "anyOf": [
            {"type": "string", "pattern": r"^(0|([0-9.]+ *([nuµm]?s|[mhd]) *)+)$"},
            {"const": 0},
        ],
    },
    Size: {
        "description": "a size, such as 512Ki, 64Mi or 1G",
        "type": ["string", "number"],
        "pattern": "^[0-9.]+ *([KMGTkmgt]i?)?[Bb]?$",
    },
    Millicores: {"description": "cores, such as 2 or 500m", "type": ["string", "number"]},
}
_JSON_TYPES: dict[type[inspect.Type], object] = {
    inspect.BoolType: "boolean",
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.NoneType: "null",
    inspect.StrType: ["string", "number", "boolean"],  # unquoted, it is read as it is written
}
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
# The kinds of entry in a list that are not APIs.
_OTHER_ENTRIES = {"deployment": None, "TrafficSplitter": Splitter, "APISplitter": Splitter}


class KeyDescription(NamedTuple):
    """Holds what the schema and the reference say about one key."""

    type: inspect.Type
    text: str  # its docstring, which may end with "Default: ..."
    required: bool
    default: bool | float | str | None  # as a file would write it, if it is a fixed plain value


def json_schema() -> str:
    """Return the schema as JSON, in draft 7, which editors know best.

    Unlike a server, it takes keys and choices only in their usual letter case.
    """
    definitions: dict[str, Json] = {}
    api = list_item = _schema(inspect.type_info(ApiSpec), definitions)
    for kind, cls in _OTHER_ENTRIES.items():
        list_item = {
            "if": {"properties": {"kind": {"const": kind}}, "required": ["kind"]},
            "then": _schema(inspect.type_info(cls), definitions) if cls else {},
            "else": list_item,
        }
    about = "Several APIs, each with a name, which one server runs together."
    listed = {"type": "array", "items": list_item, "description": about}
    several = {"properties": {"apis": listed}, "additionalProperties": False}
    document = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "cortex.yaml",
        "if": {"type": "array"},
        "then": {"items": list_item},
        "else": {"if": {"required": ["apis"]}, "then": several, "else": api},
        "definitions": definitions,
    }
    return json.dumps(document, indent=1, ensure_ascii=False) + "\n"


def describe_keys(section: type[Section]) -> dict[str, KeyDescription]:
    """Return every key that a file may have in a section, those for a cluster included."""
    docstrings = _field_docstrings(section)
    keys = {
        name: KeyDescription(
            inspect.type_info(key.type),
            docstrings[key.attribute],
            key.required,
            _written_default(key.default, key.type),
        )
        for name, key in keys_of(section).items()
    }
    return keys | describe_keys(_CLUSTER_KEYS[section]) if section in _CLUSTER_KEYS else keys


def _field_docstrings(section: type[Section]) -> dict[str, str]:
    """Return the string below each field. Python does not keep these, so the source is read."""
    docstrings = {}
    for cls in reversed(section.__mro__[: section.__mro__.index(Section)]):
        definition: Any = ast.parse(getsource(cls)).body[0]
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docstrings[name] = " ".join(text.split())
    return docstrings


def _written_default(default: Any, kind: object) -> bool | float | str | None:
    """Return a default as a file would write it, in the largest unit that leaves a whole number."""
    if not isinstance(default, int | float | str):
        return None
    if kind is Millicores:
        return f"{default}m"
    if kind is Duration:
        units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    elif kind is Size:
        units = {"Gi": 1024**3, "Mi": 1024**2, "Ki": 1024, "": 1}
    else:
        return default
    number = float(default)
    fits = (f"{number / size:g}{unit}" for unit, size in units.items() if number % size == 0)
    return next(fits) if number else 0


def _schema(kind: inspect.Type, definitions: dict[str, Json]) -> Json:
    """Return the schema of a type, and add any section in it to `definitions`."""
    if isinstance(kind, inspect.Metadata):
        return _schema(kind.type, definitions) | (kind.extra_json_schema or {})
    if isinstance(kind, inspect.UnionType):
        forms = [_schema(x, definitions) for x in kind.types if not isinstance(x, inspect.NoneType)]
        return {"anyOf": forms} if len(forms) > 1 else forms[0]
    if isinstance(kind, inspect.StructType):
        if (name := kind.cls.__name__) not in definitions:
            definitions[name] = _section_schema(kind.cls, definitions)
        return {"$ref": f"#/definitions/{name}"}
    if isinstance(kind, inspect.ListType):
        item = _schema(kind.item_type, definitions)
        array = {"type": "array", "items": item}
        # A single value may stand for a list of one, but a section may not.
        return array if isinstance(kind.item_type, inspect.StructType) else {"anyOf": [array, item]}
    if isinstance(kind, inspect.DictType):
        values = _or_null(_schema(kind.value_type, definitions))
        return {"type": "object", "additionalProperties": values}
    if isinstance(kind, inspect.LiteralType):
        return {"enum": list(kind.values)}
    if isinstance(kind, inspect.CustomType):
        return _UNITS[kind.cls]
    if type(kind) not in _JSON_TYPES:
        return {}
    rules = {
        word: x for key, word in _BOUNDS.items() if (x := getattr(kind, key, None)) is not None
    }
    if pattern := getattr(kind, "pattern", None):
        rules["pattern"] = pattern.replace(r"\A", "^").replace(r"\Z", "$")
    return {"type": _JSON_TYPES[type(kind)], **rules}


def _section_schema(section: Any, definitions: dict[str, Json]) -> Json:
    keys = describe_keys(section)
    properties: dict[str, Json] = {}
    for name, key in keys.items():
        value = _schema(key.type, definitions)
        properties[name] = {"description": key.text} | (
            {"allOf": [value]} if key.required else _or_null(value)
        )
        if key.default is not None:
            properties[name]["default"] = key.default
    return {
        "type": "object",
        "properties": properties,
        "required": [name for name, key in keys.items() if key.required],
        "additionalProperties": False,
    }


def _or_null(value: Json) -> Json:
    """Return a schema that also allows null, which counts as left out."""
    if not value:  # the empty schema allows anything
        return value
    return {"anyOf": [*value.get("anyOf", [value]), {"type": "null"}]}

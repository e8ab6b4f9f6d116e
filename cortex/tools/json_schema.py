"""The JSON Schema of cortex.yaml, made from the classes that validate it."""

import json
from typing import Any

from msgspec import inspect

from cortex.config import schema
from cortex.config.keys import Duration, Size
from cortex.tools.deploy import cluster_keys
from cortex.tools.deploy.kubernetes.routes import Splitter

Json = dict[str, Any]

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
    cluster_keys.Millicores: {
        "description": "cores, such as 2 or 500m",
        "type": ["string", "number"],
    },
}
_PLAIN: dict[type[inspect.Type], object] = {
    inspect.BoolType: "boolean",
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.NoneType: "null",
    inspect.StrType: ["string", "number", "boolean"],  # unquoted, it is read as it is written
}
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
_OTHER_ENTRIES = {"deployment": None, "TrafficSplitter": Splitter, "APISplitter": Splitter}


def json_schema() -> str:
    """Draft 7, which editors know best. A server also forgives letter case, and this does not."""
    named: dict[str, Json] = {}
    entry = _of(inspect.type_info(schema.Entry), named)
    named["Entry"]["properties"] |= {
        "compute": _of(inspect.type_info(cluster_keys.Compute), named),
        "autoscaling": _of(inspect.type_info(cluster_keys.Scaling), named),
        "update_strategy": _of(inspect.type_info(cluster_keys.UpdateStrategy), named),
    }
    _of(inspect.type_info(cluster_keys.Containers), named)
    named["Predictor"]["properties"] |= named.pop("Containers")["properties"]
    del named["Autoscaling"]
    listed: Json = entry
    for kind, cls in _OTHER_ENTRIES.items():
        is_one = {"properties": {"kind": {"const": kind}}, "required": ["kind"]}
        listed = {
            "if": is_one,
            "then": _of(inspect.type_info(cls), named) if cls else {},
            "else": listed,
        }
    document = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "cortex.yaml",
        "if": {"type": "array"},
        "then": {"items": listed},
        "else": entry,
        "definitions": named,
    }
    return json.dumps(document, indent=1, ensure_ascii=False) + "\n"


def _of(kind: inspect.Type, named: dict[str, Json]) -> Json:
    if isinstance(kind, inspect.Metadata):
        return _of(kind.type, named) | (kind.extra_json_schema or {})
    if isinstance(kind, inspect.UnionType):
        forms = [_of(each, named) for each in kind.types if not isinstance(each, inspect.NoneType)]
        return {"anyOf": forms} if len(forms) > 1 else forms[0]
    if isinstance(kind, inspect.StructType):
        if (name := kind.cls.__name__) not in named:
            named[name] = _section(kind, named)
        return {"$ref": f"#/definitions/{name}"}
    if isinstance(kind, inspect.ListType):
        item = _of(kind.item_type, named)
        several = {"type": "array", "items": item}
        return (
            several
            if isinstance(kind.item_type, inspect.StructType)
            else {"anyOf": [several, item]}
        )
    if isinstance(kind, inspect.DictType):
        return {"type": "object", "additionalProperties": _or_null(_of(kind.value_type, named))}
    if isinstance(kind, inspect.LiteralType):
        return {"enum": list(kind.values)}
    if isinstance(kind, inspect.CustomType):
        return _UNITS[kind.cls]
    if type(kind) not in _PLAIN:
        return {}
    rules = {
        word: x for key, word in _BOUNDS.items() if (x := getattr(kind, key, None)) is not None
    }
    if pattern := getattr(kind, "pattern", None):
        rules["pattern"] = pattern.replace(r"\A", "^").replace(r"\Z", "$")
    return {"type": _PLAIN[type(kind)], **rules}


def _section(kind: inspect.StructType, named: dict[str, Json]) -> Json:
    cls: Any = kind.cls
    keys: Json = {name: {} for name in sorted(schema.IGNORED_KEYS.get(cls, ()))}
    for field in kind.fields:
        value = _of(field.type, named)
        keys[field.encode_name] = value if field.required else _or_null(value) | _default(field)
    required = [field.encode_name for field in kind.fields if field.required]
    return {
        "type": "object",
        "properties": keys,
        "required": required,
        "additionalProperties": False,
    }


def _or_null(value: Json) -> Json:
    """Null counts as left out."""
    if not value:
        return value
    about = {"description": value["description"]} if "description" in value else {}
    bare = {key: each for key, each in value.items() if key != "description"}
    return about | {"anyOf": [*bare.get("anyOf", [bare]), {"type": "null"}]}


def _default(field: inspect.Field) -> Json:
    default = field.default.written() if isinstance(field.default, Duration) else field.default
    is_plain = isinstance(default, bool | int | float | str)
    is_cpu = isinstance(default, cluster_keys.Millicores)
    return {"default": f"{default}m" if is_cpu else default} if is_plain else {}

"""`/seldon.json`: the six operations, in OpenAPI 3.0."""

from typing import Any

from msgspec import json

import cortex

_OPERATIONS = {
    "/send-feedback": ("SendFeedback", "Feedback"),
    "/transform-input": ("TransformInput", "SeldonMessage"),
    "/transform-output": ("TransformOutput", "SeldonMessage"),
    "/route": ("Route", "SeldonMessage"),
    "/aggregate": ("Aggregate", "SeldonMessageList"),
}
_TEXT, _NUMBER, _INTEGER = ({"type": each} for each in ("string", "number", "integer"))


def _named(name: str) -> dict[str, Any]:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties}


def _list(item: object) -> dict[str, Any]:
    return {"type": "array", "items": item}


def _map(value: object) -> dict[str, Any]:
    return {"type": "object", "additionalProperties": value}


_MESSAGE = _named("SeldonMessage")
SCHEMAS = {
    "SeldonMessage": _object(
        status=_object(code=_INTEGER, info=_TEXT, reason=_TEXT, status={}),
        meta=_named("Meta"),
        data=_named("DefaultData"),
        binData=_TEXT | {"format": "byte"},
        strData=_TEXT,
        jsonData={},
    ),
    "DefaultData": _object(
        names=_list(_TEXT),
        tensor=_object(shape=_list(_INTEGER), values=_list(_NUMBER)),
        ndarray=_list({}),
        tftensor={"type": "object", "description": "A TensorProto, in protobuf's JSON."},
    ),
    "Meta": _object(
        puid=_TEXT,
        tags=_map({}),
        routing=_map(_INTEGER),
        requestPath=_map(_TEXT),
        metrics=_list(_named("Metric")),
    ),
    "Metric": _object(
        key=_TEXT,
        type=_TEXT | {"enum": ["COUNTER", "GAUGE", "TIMER"]},
        value=_NUMBER,
        tags=_map(_TEXT),
    ),
    "Feedback": _object(request=_MESSAGE, response=_MESSAGE, reward=_NUMBER, truth=_MESSAGE),
    "SeldonMessageList": _object(seldonMessages=_list(_MESSAGE)),
}


def description(name: str, has_predict_route: bool) -> bytes:
    predict = "/predict" if has_predict_route else "/api/v1.0/predictions"
    operations = {predict: ("Predict", "SeldonMessage")} | _OPERATIONS
    document = {
        "openapi": "3.0.3",
        "info": {"title": f"{name}, in Seldon's protocol", "version": cortex.__version__},
        "paths": {path: {"post": _operation(*each)} for path, each in operations.items()},
        "components": {"schemas": SCHEMAS},
    }
    return json.encode(document)


def _operation(name: str, takes: str) -> dict[str, Any]:
    body = {
        "application/json": {"schema": _named(takes)},
        "application/x-www-form-urlencoded": {
            "schema": _object(json=_named(takes)),
            "encoding": {"json": {"contentType": "application/json"}},
        },
    }
    reply = {"application/json": {"schema": _MESSAGE}}
    return {
        "operationId": name,
        "requestBody": {"required": True, "content": body},
        "responses": {
            "200": {"description": "The result.", "content": reply},
            "default": {"description": "A failure, explained in `status`.", "content": reply},
        },
    }

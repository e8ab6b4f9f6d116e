"""Describes an API's requests and replies in JSON Schema, from its annotations or its signature."""

from typing import Any, cast

import msgspec

from cortex.config import plugins
from cortex.core.api import Api
from cortex.core.bodies import CSV, NPY
from cortex.core.http import JSON
from cortex.core.payloads.annotations import is_image
from cortex.core.payloads.schemas import COMPONENTS, Json, row_schema, schema_of, value_schema
from cortex.lib.client.model import Model
from cortex.lib.tensor.signature import Field, TensorType
from cortex.lib.tensor.tables import RECORDS, SPLIT

_MAX_MODELS = 100

TEXT = {"type": "string"}
_FILE = {"type": "string", "contentMediaType": "application/octet-stream"}
_BASE64 = {"type": "string", "contentEncoding": "base64"}
_IMAGE = {
    "image/*": {},
    "multipart/form-data": {"schema": {"type": "object", "properties": {"image": _FILE}}},
    JSON: {"schema": {"anyOf": [{"type": "object", "properties": {"image": _BASE64}}, _BASE64]}},
}
_SPLIT = {
    "type": "object",
    "properties": {
        "columns": {"type": "array", "items": TEXT},
        "data": {"type": "array", "items": {"type": "array"}},
    },
    "required": ["data"],
}


def description_of(api: Api) -> str:
    """Return what an API does: in its owner's words, or else as far as its model tells."""
    if given := api.spec.description or api.predictor().description:
        return given
    tasks = sorted({x.task.value for x in api.models.loaded().values() if x.task})
    return f"A prediction by {api.spec.name}" + (f", for {', '.join(tasks)}" if tasks else "")


class ApiSchemas:
    """Holds the schemas of an API's `request` and `response`, each by its content type.

    `named` collects the schemas that they refer to, and may have those of other APIs already.
    """

    def __init__(self, api: Api, named: dict[str, Json] | None = None) -> None:
        self.named = {} if named is None else named
        self._api, self._spec, self._predictor = api, api.spec, api.predictor()
        self.request, self.response = self._contents()

    def object_form(self, schema: Json) -> Json | None:
        """Return the first of a schema's alternatives that is an object, if there is one."""
        for form in schema.get("anyOf", [schema]):
            form = self.named.get(form.get("$ref", "").removeprefix(COMPONENTS), form)
            if form.get("type") == "object":
                return cast(Json, form)
        return None

    def _contents(self) -> tuple[Json, Json]:
        """Return the schemas of a prediction's request and response, by content type."""
        predictor = self._predictor
        if plugin := plugins.PREDICT_SCHEMAS.get(self._spec.protocols.predict):
            self.named |= (schemas := plugins.load(plugin))
            message = as_json({"$ref": COMPONENTS + next(iter(schemas))})
            return message, message
        if not predictor.has_code:
            loaded = list(self._api.models.loaded().values())[:_MAX_MODELS]
            return _model_contents(loaded)
        annotations, declared = predictor.annotations, predictor.declared.signature
        if is_image(annotations.payload):
            request = dict(_IMAGE)
        else:
            request = as_json(self.annotated(annotations.payload) or _by_name(declared.inputs))
        response = self.annotated(annotations.result, is_result=True)
        if annotations.is_stream:
            chunks = {"schema": TEXT, "x-itemSchema": response or {}}
            return request, dict.fromkeys(("application/x-ndjson", "text/event-stream"), chunks)
        if annotations.result is bytes:
            return request, {"application/octet-stream": {}}
        if annotations.result is str and self._spec.http.str_is_text:
            return request, {"text/plain": {"schema": TEXT}}
        return request, as_json(response or _by_name(declared.outputs, is_result=True))

    def annotated(self, annotation: Any, *, is_result: bool = False) -> Json | None:
        """Return an annotation's schema. A class gets a prefix if another schema has its name."""
        if annotation is None:
            return None
        for prefix in ("", "Result", f"{self._spec.name}.", f"{self._spec.name}.Result"):
            schema = schema_of(annotation, is_result=is_result, prefix=prefix)
            if not schema or all(self.named.get(k, x) == x for k, x in schema.named.items()):
                break
        if schema is None:
            return None
        self.named |= schema.named
        return schema.root


def _model_contents(models: list[Model]) -> tuple[Json, Json]:
    """Return every form of request and response that models with no code have."""
    requests: list[Json] = []
    replies: list[Json] = []
    other_types: Json = {}
    for model in models:
        inputs, outputs = model.signature.inputs, model.signature.outputs
        if model.binder.parameters:
            requests.append(_inference_request(model.binder.parameters))
            replies.append({"description": "As in Hugging Face's inference API, for the task"})
        if model.binder.reader.takes_file:
            other_types["application/octet-stream"] = {}
        whole = {
            x.name: {
                "anyOf": [each(x.type, nullable=x.nullable) for each in (value_schema, row_schema)]
            }
            for x in inputs
        }
        requests.append(_object(whole, inputs))
        replies.append(_by_name(outputs, is_result=True))
        needed = [field for field in inputs if field.required]
        if all(isinstance(field.type, TensorType) for field in needed):
            requests.append(_records(inputs, is_result=False))
            replies.append(_records(outputs, is_result=True))
            other_types |= {NPY: {}} if len(needed) == 1 else {}
            if all(len(cast(TensorType, x.type).shape or ()) in (1, 2) for x in needed):
                requests += [_wrapped(SPLIT, _SPLIT), _wrapped(RECORDS, requests[-1])]
                other_types[CSV] = {"schema": TEXT}
        if len(needed) == 1:
            requests.append(whole[needed[0].name])
    request, response = (
        as_json({"anyOf": forms} if forms else {}) for forms in (requests, replies)
    )
    return request | other_types, response


def _inference_request(parameters: type[msgspec.Struct]) -> Json:
    """Return the schema of a request in the form of Hugging Face's inference API."""
    (schema,) = msgspec.json.schema(parameters)["$defs"].values()
    members = {"inputs": {}, "parameters": {"type": "object", "properties": schema["properties"]}}
    return {"type": "object", "properties": members, "required": ["inputs"]}


def _by_name(fields: tuple[Field, ...], *, is_result: bool = False) -> Json:
    members = {x.name: value_schema(x.type, is_result=is_result) for x in fields}
    return _object(members, fields) if fields else {}


def _records(fields: tuple[Field, ...], *, is_result: bool) -> Json:
    members = {x.name: row_schema(x.type, is_result=is_result, nullable=x.nullable) for x in fields}
    return {"type": "array", "items": _object(members, fields)}


def _object(members: Json, fields: tuple[Field, ...]) -> Json:
    required = [field.name for field in fields if field.required]
    return {"type": "object", "properties": members, "required": required}


def _wrapped(key: str, schema: Json) -> Json:
    return {"type": "object", "properties": {key: schema}, "required": [key]}


def as_json(schema: Json) -> Json:
    """Return the content that is JSON of that schema."""
    return {JSON: {"schema": schema}}

"""Describes an API's own routes in OpenAPI 3.1, from its annotations or else its signature."""

from typing import Any, cast

import msgspec

from cortex.config import plugins
from cortex.core import predict
from cortex.core.api import Api
from cortex.core.bodies import CSV, NPY
from cortex.core.http import JSON, HttpRequest, Reply
from cortex.core.payloads.annotations import is_image
from cortex.core.payloads.schemas import (
    COMPONENTS,
    Json,
    row_schema,
    schema_of,
    value_schema,
)
from cortex.lib.client.model import Model
from cortex.lib.tensor.json_codec import write_json
from cortex.lib.tensor.signature import Field, TensorType
from cortex.lib.tensor.tables import RECORDS, SPLIT
from cortex.serve.protocols.jobs import BatchSubmission, TaskSubmission
from cortex.version import __version__

_MAX_MODELS = 100

_TEXT, _OBJECT = {"type": "string"}, {"type": "object"}
_ERROR = {"type": "object", "properties": {"error": _TEXT, "example": {}}, "required": ["error"]}
_ID = {"type": "object", "properties": {"id": _TEXT}, "required": ["id"]}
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
        "columns": {"type": "array", "items": _TEXT},
        "data": {"type": "array", "items": {"type": "array"}},
    },
    "required": ["data"],
}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
}

encode_error = predict.encode_error


def answer(request: HttpRequest, api: Api) -> Reply:
    """Return the document at `/openapi.json`."""
    return Reply(200, write_json(_document(api)))


def _document(api: Api) -> Json:
    spec, build = api.spec, _Operations(api)
    takes_jobs = spec.kind in ("batch", "task")
    paths: Json = {"/predict": build.jobs() if takes_jobs else build.predictions()}
    if spec.jobs.takes_requests:
        id = {"name": "id", "in": "path", "required": True, "schema": _TEXT}
        result = build.operation("result", "An async request's status and result", _json(_OBJECT))
        paths["/predict/{id}"] = {"get": result | {"parameters": [id]}}
    paths["/models"] = {"get": build.operation("models", "Each version's state", _json(_OBJECT))}
    for route, name in (("/healthz", "alive"), ("/readyz", "ready")):
        probe = build.operation(name, f"Whether the server is {name}", _json(_OBJECT))
        paths[route] = {"get": probe | {"security": []}}
    document: Json = {
        "openapi": "3.1.0",
        "info": {"title": spec.name, "version": spec.id, "x-cortex-serve": __version__},
        "servers": [{"url": "."}],
        "paths": paths,
        "components": {"schemas": build.named},
    }
    if api.needs_key:
        document["components"]["securitySchemes"] = _KEYS
        document["security"] = [{name: []} for name in _KEYS]
    return document


class _Operations:
    """Builds an API's operations, and collects in `named` the schemas that they refer to."""

    def __init__(self, api: Api) -> None:
        self.named: dict[str, Json] = {}
        self._api, self._spec, self._predictor = api, api.spec, api.predictor()

    def operation(self, name: str, summary: str, content: Json) -> Json:
        """Return an operation whose successful response has that content."""
        failure: Json = {"description": "A failure"}
        if self._spec.protocols.predict == "cortex" and self._spec.http.json_errors:
            failure["content"] = _json(_ERROR)
        responses = {"200": {"description": summary, "content": content}, "default": failure}
        return {"operationId": name, "summary": summary, "responses": responses}

    def jobs(self) -> Json:
        """Return the operations on the endpoint of a batch or task API."""
        body = self._annotated(TaskSubmission if self._spec.kind == "task" else BatchSubmission)
        submit = self.operation("submit", "Submits a job", _json(_OBJECT))
        status = self.operation("status", "A job's status, or the active jobs", _json(_OBJECT))
        stop = self.operation("stop", "Stops a job", _json(_OBJECT))
        return {
            "post": submit | {"requestBody": {"content": _json(body or {})}},
            "get": status | {"parameters": [_query("jobID", _TEXT)]},
            "delete": stop | {"parameters": [_query("jobID", _TEXT) | {"required": True}]},
        }

    def predictions(self) -> Json:
        """Return the operations on the endpoint of a realtime or async API."""
        spec, (request, response) = self._spec, self._contents()
        if (example := self._predictor.example()) is not None:
            request |= {JSON: request[JSON] | {"example": example}}
        if spec.kind == "async":
            post = self.operation("predict", "Accepts a request, to answer it later", _json(_ID))
        else:
            post = self.operation("predict", "A prediction", response)
        if spec.kind == "realtime" and spec.jobs.takes_requests:
            accepted = "Accepted, under Prefer: respond-async"
            post["responses"]["202"] = {"description": accepted, "content": _json(_ID)}
        parameters = [_query("debug", {"type": "boolean"})] if spec.debug else []
        if (models := spec.predictor.models) and spec.http.query_chooses_model:
            names = ["version"] if models.is_single else ["model", "version"]
            parameters += [_query(name, _TEXT) for name in names]
        post |= {"parameters": parameters, "requestBody": {"required": True, "content": request}}
        if spec.protocols.predict != "cortex" or spec.kind == "async":
            return {"post": post}
        summary = self.operation("summary", "The signatures, and an example", _json(_OBJECT))
        return {"post": post, "get": summary}

    def _contents(self) -> tuple[Json, Json]:
        """Return the schemas of a prediction's request and response, by content type."""
        predictor = self._predictor
        if plugin := plugins.PREDICT_SCHEMAS.get(self._spec.protocols.predict):
            self.named |= (schemas := plugins.load(plugin))
            message = _json({"$ref": COMPONENTS + next(iter(schemas))})
            return message, message
        if not predictor.has_code:
            loaded = list(self._api.models.loaded().values())[:_MAX_MODELS]
            return _model_contents(loaded)
        annotations, declared = predictor.annotations, predictor.declared.signature
        if is_image(annotations.payload):
            request = dict(_IMAGE)
        else:
            request = _json(self._annotated(annotations.payload) or _by_name(declared.inputs))
        response = self._annotated(annotations.result, is_result=True)
        if annotations.is_stream:
            chunks = {"schema": _TEXT, "x-itemSchema": response or {}}
            return request, dict.fromkeys(("application/x-ndjson", "text/event-stream"), chunks)
        if annotations.result is bytes:
            return request, {"application/octet-stream": {}}
        if annotations.result is str and self._spec.http.str_is_text:
            return request, {"text/plain": {"schema": _TEXT}}
        return request, _json(response or _by_name(declared.outputs, is_result=True))

    def _annotated(self, annotation: Any, *, is_result: bool = False) -> Json | None:
        """Return an annotation's schema. A class gets a prefix if another schema has its name."""
        if annotation is None:
            return None
        for prefix in ("", "Result"):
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
                other_types[CSV] = {"schema": _TEXT}
        if len(needed) == 1:
            requests.append(whole[needed[0].name])
    request, response = (_json({"anyOf": forms} if forms else {}) for forms in (requests, replies))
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


def _json(schema: Json) -> Json:
    return {JSON: {"schema": schema}}


def _query(name: str, schema: Json) -> Json:
    return {"name": name, "in": "query", "schema": schema}

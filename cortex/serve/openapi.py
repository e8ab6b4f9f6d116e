"""Describes the server's own routes in OpenAPI 3.1, at `/openapi.json`."""

from collections.abc import Sequence

from cortex.core import predict
from cortex.core.api import Api
from cortex.core.http import JSON, HttpRequest, Reply
from cortex.core.payloads.schemas import Json
from cortex.lib.tensor.json_codec import write_json
from cortex.serve.protocols.jobs import BatchSubmission, TaskSubmission
from cortex.serve.schemas import TEXT, ApiSchemas, as_json, description_of
from cortex.version import __version__

_OBJECT = {"type": "object"}
_ERROR = {"type": "object", "properties": {"error": TEXT, "example": {}}, "required": ["error"]}
_ID = {"type": "object", "properties": {"id": TEXT}, "required": ["id"]}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
}

encode_error = predict.encode_error


def answer(request: HttpRequest, api: Api) -> Reply:
    """Return the document of one API, or that of all of the server's."""
    return Reply(200, write_json(_document(api.visible_to(request))))


def _document(apis: Sequence[Api]) -> Json:
    paths: Json = {}
    named: dict[str, Json] = {}
    for api in apis:
        build = _Operations(api, named)
        for path, operations in build.paths().items():
            if len(apis) > 1:
                path = f"/{(name := api.spec.name)}{path}"
                for each in operations.values():
                    each |= {"operationId": f"{name}_{each['operationId']}", "tags": [name]}
            paths[path] = operations
    paths["/models"] = {"get": build.operation("models", "Each version's state", as_json(_OBJECT))}
    paths["/drift"] = {"get": build.operation("drift", "Each column's drift", as_json(_OBJECT))}
    for route, name in (("/healthz", "alive"), ("/readyz", "ready")):
        probe = build.operation(name, f"Whether the server is {name}", as_json(_OBJECT))
        paths[route] = {"get": probe | {"security": []}}
    title, version = ", ".join(x.spec.name for x in apis), ", ".join(x.spec.id for x in apis)
    document: Json = {
        "openapi": "3.1.0",
        "info": {"title": title, "version": version, "x-cortex-serve": __version__},
        "servers": [{"url": "."}],
        "paths": paths,
        "components": {"schemas": named},
    }
    if apis[0].needs_key:
        document["components"]["securitySchemes"] = _KEYS
        document["security"] = [{name: []} for name in _KEYS]
    return document


class _Operations:
    """Builds an API's operations, and collects in `named` the schemas that they refer to."""

    def __init__(self, api: Api, named: dict[str, Json]) -> None:
        self._api, self._spec, self._predictor = api, api.spec, api.predictor()
        self._named = named

    def paths(self) -> Json:
        """Return the operations on the API's endpoint, and on its async requests, by path."""
        takes_jobs = self._spec.kind in ("batch", "task")
        paths: Json = {"/predict": self.jobs() if takes_jobs else self.predictions()}
        paths["/predict"]["post"]["description"] = description_of(self._api)
        if self._spec.jobs.takes_requests:
            id = {"name": "id", "in": "path", "required": True, "schema": TEXT}
            result = self.operation(
                "result", "An async request's status and result", as_json(_OBJECT)
            )
            paths["/predict/{id}"] = {"get": result | {"parameters": [id]}}
        return paths

    def operation(self, name: str, summary: str, content: Json) -> Json:
        """Return an operation whose successful response has that content."""
        failure: Json = {"description": "A failure"}
        if self._spec.protocols.predict == "cortex" and self._spec.http.json_errors:
            failure["content"] = as_json(_ERROR)
        responses = {"200": {"description": summary, "content": content}, "default": failure}
        return {"operationId": name, "summary": summary, "responses": responses}

    def jobs(self) -> Json:
        """Return the operations on the endpoint of a batch or task API."""
        submission = TaskSubmission if self._spec.kind == "task" else BatchSubmission
        body = ApiSchemas(self._api, self._named).annotated(submission)
        submit = self.operation("submit", "Submits a job", as_json(_OBJECT))
        status = self.operation("status", "A job's status, or the active jobs", as_json(_OBJECT))
        stop = self.operation("stop", "Stops a job", as_json(_OBJECT))
        return {
            "post": submit | {"requestBody": {"content": as_json(body or {})}},
            "get": status | {"parameters": [_query("jobID", TEXT)]},
            "delete": stop | {"parameters": [_query("jobID", TEXT) | {"required": True}]},
        }

    def predictions(self) -> Json:
        """Return the operations on the endpoint of a realtime or async API."""
        spec, schemas = self._spec, ApiSchemas(self._api, self._named)
        request, response = schemas.request, schemas.response
        if (example := self._predictor.example()) is not None:
            request |= {JSON: request[JSON] | {"example": example}}
        if spec.kind == "async":
            post = self.operation("predict", "Accepts a request, to answer it later", as_json(_ID))
        else:
            post = self.operation("predict", "A prediction", response)
        if spec.kind == "realtime" and spec.jobs.takes_requests:
            accepted = "Accepted, under Prefer: respond-async"
            post["responses"]["202"] = {"description": accepted, "content": as_json(_ID)}
        parameters = [_query("debug", {"type": "boolean"})] if spec.debug else []
        if (models := spec.predictor.models) and spec.http.query_chooses_model:
            names = ["version"] if models.is_single else ["model", "version"]
            parameters += [_query(name, TEXT) for name in names]
        post |= {"parameters": parameters, "requestBody": {"required": True, "content": request}}
        if spec.protocols.predict != "cortex" or spec.kind == "async":
            return {"post": post}
        summary = self.operation("summary", "The signatures, and an example", as_json(_OBJECT))
        return {"post": post, "get": summary}


def _query(name: str, schema: Json) -> Json:
    return {"name": name, "in": "query", "schema": schema}

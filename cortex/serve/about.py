"""Answers the routes that describe an API and its models, and those that change versions."""

from itertools import groupby
from operator import attrgetter
from typing import Any

from msgspec.json import encode

from cortex.core import predict
from cortex.core.api import Api
from cortex.core.http import HttpRequest, Reply, Route
from cortex.lib.drift.report import no_reference
from cortex.lib.tensor.json_codec import write_json

_STATES = {"ready": "serving", "loading": "loading", "unavailable": "unavailable"}

encode_error = predict.encode_error


def answer(request: HttpRequest, api: Api) -> Reply:
    """Return the summary, the input signature, the drift or the models, or change a version."""
    match action := request.route.action:
        case "summary" if not request.api:
            names = [each.spec.name for each in api.served]
            paths = {name: f"/{name}/predict" for name in names}
            return Reply(200, write_json({"apis": paths, "status": "alive"}))
        case "summary":
            summary = _summary(api, is_root=request.trimmed_path() in ("/", request.prefix))
            return Reply(200, write_json(summary, sort=api.spec.http.sorted_json))
        case "signature":
            inputs = getattr(api.predictor().client, "input_signature", None)
            return Reply(200, write_json({"signature": inputs}, sort=api.spec.http.sorted_json))
        case "drift" if not request.api:
            by_api = {each.spec.name: _drift(each, None) for each in api.served}
            return Reply(200, encode({"apis": by_api}))
        case "drift":
            return Reply(200, encode(_drift(api, request.query.get("model"))))
        case "models":
            apis = [*api.visible_to(request), *api.only_called]
            listed = [
                ({"api": each.spec.name} if apis[1:] else {}) | model
                for each in apis
                for model in list_models(each)
            ]
            return Reply(200, write_json({"models": listed}))
    return Reply(200, write_json(_change_versions(action, request.route, api)))


def _change_versions(action: str, route: Route, api: Api) -> dict[str, Any]:
    """Do as the administrator asks to a model of the API or of one that it calls."""
    name = route.model or ""
    owners = (x for x in (api, *api.only_called) if name in map(x.spec.public_name, x.models.names))
    controller = next(owners, api).models.controller(name)
    if action in ("promote", "reject"):
        return controller.decide(name, action == "promote")
    return controller.unpin(name) if action == "unpin" else controller.pin(name, route.version)


def _drift(api: Api, model: str | None) -> object:
    """Return the drift of a model, or of the only one that has a reference, or else of each."""
    api.models.require(model)
    reports = {each.model: each for each in api.drift.reports()}
    if model is None and len(reports) > 1:
        return {"models": reports}
    name = model or next(iter(reports), api.spec.name)
    return reports.get(name) or reports.get(api.spec.name) or no_reference(name)


def _summary(api: Api, is_root: bool) -> dict[str, object]:
    """Return the body of `GET /predict`."""
    spec, predictor = api.spec, api.predictor()
    loaded = api.models.loaded().items()
    body: dict[str, object] = {
        "name": spec.name,
        "message": spec.http.message,
        "signatures": {
            spec.public_name(name): model.signature.described() for name, model in loaded
        },
        "example": predictor.example(),
    }
    if is_root:  # KServe's client asks the root whether the server is alive
        body["status"] = "alive"
    if spec.http.summary_has_client and predictor.client:
        body |= predictor.client.summary()
    return body


def list_models(api: Api) -> list[Any]:
    """Return the state of each model's versions, whether the server or the predictor loads them."""
    listed: list[Any] = api.models.status()
    entries = api.repository.entries() if api.predictor().repository else []
    for name, group in groupby(entries, attrgetter("name")):
        versions = [
            {"version": x.version, "state": _STATES[x.state], "error": x.reason or None}
            for x in group
        ]
        listed.append({"name": name, "versions": versions, "rollout": None})
    return listed

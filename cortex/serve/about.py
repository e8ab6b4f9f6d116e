"""Answers the routes that describe the server: its summary, models, OpenAPI and console."""

from functools import cached_property
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cortex.core import predict
from cortex.core.api import Api
from cortex.core.http import JSON, HttpRequest, Reply
from cortex.lib.errors import HTTPError
from cortex.lib.tensor.json_codec import write_json

if TYPE_CHECKING:
    from cortex.serve.console.api import JobSummaries

_STATES = {"ready": "serving", "loading": "loading", "unavailable": "unavailable"}


class About:
    """The `Translator` of those routes. It is a class because they need the server's settings."""

    encode_error = staticmethod(predict.encode_error)

    def __init__(self, api: Api, needs_key: bool, state_dir: Path | None) -> None:
        self._api = api
        self._needs_key = needs_key
        self._state_dir = state_dir

    def answer(self, request: HttpRequest, api: Api) -> Reply:
        match action := request.route.action:
            case "summary":
                summary = _summary(api, request.trimmed_path() == "/")
                return Reply(200, write_json(summary, sort=api.spec.http.sorted_json))
            case "signature":
                inputs = getattr(api.predictor().client, "input_signature", None)
                return Reply(200, write_json({"signature": inputs}, sort=api.spec.http.sorted_json))
            case "models":
                return Reply(200, write_json({"models": _list_models(api)}))
            case "promote" | "reject":
                model = request.route.model or ""
                return Reply(200, write_json(api.models.decide(model, action == "promote")))
            case "openapi":
                from cortex.serve.openapi import describe_api  # it imports the job service

                return Reply(200, write_json(describe_api(api, self._needs_key)))
        body = write_json(self._console_data(request))
        return Reply(200, body, JSON, [("Cache-Control", "no-store")])

    def _console_data(self, request: HttpRequest) -> object:
        from cortex.serve.console.api import overview, snippets  # it imports the job service

        match request.route.action:
            case "overview":
                return overview(self._api, _list_models(self._api))
            case "snippets":
                return snippets(self._api, request.data)
            case "jobs":
                return self._jobs.recent()
        return self._jobs.failures(request.route.label or "")

    @cached_property
    def _jobs(self) -> "JobSummaries":
        from cortex.serve.console.api import JobSummaries  # it imports the job service

        if self._state_dir is None:
            raise HTTPError(404, "not found; the server has no state folder")
        return JobSummaries(self._api.spec, self._state_dir)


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


def _list_models(api: Api) -> list[Any]:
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

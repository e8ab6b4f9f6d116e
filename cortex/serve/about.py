"""Answers the routes that describe the server: its summary, its models, OpenAPI and the console.

Each one's code is imported when it is first asked for.
"""

from functools import cached_property
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cortex.core import predict
from cortex.core.api import Api
from cortex.core.http import JSON, HttpRequest, Reply, body_too_large
from cortex.lib.errors import HTTPError, UnknownModel
from cortex.lib.tensor.json_codec import write_json
from cortex.lib.wording import quote

if TYPE_CHECKING:
    from cortex.serve.console.api import JobBoard


class About:
    """The `Translator` of those routes. It is a class, as they need settings of the server's."""

    encode_error = staticmethod(predict.encode_error)

    def __init__(self, api: Api, needs_key: bool, state_dir: Path | None) -> None:
        self._api = api
        self._needs_key = needs_key
        self._state_dir = state_dir

    def answer(self, http: HttpRequest, api: Api) -> Reply:
        match action := http.route.action:
            case "summary":
                return summary(api, http.trimmed_path() == "/")
            case "signature":
                return signature(api)
            case "models":
                return models(api)
            case "promote" | "reject":
                return verdict(api, http.route.model or "", action == "promote")
            case "openapi":
                from cortex.serve.openapi import describe_api

                return describe_api(api, self._needs_key)
        return Reply(
            200, write_json(self._for_console(http)), JSON, [("Cache-Control", "no-store")]
        )

    def _for_console(self, http: HttpRequest) -> object:
        from cortex.serve.console.api import MAX_BYTES, overview, snippets

        match http.route.action:
            case "overview":
                return overview(self._api, list_models(self._api))
            case "snippets":
                if len(http.data) > MAX_BYTES:
                    raise body_too_large(MAX_BYTES)
                return snippets(self._api, http.data)
            case "jobs":
                return self._jobs.recent()
        return self._jobs.failures(http.route.label or "")

    @cached_property
    def _jobs(self) -> "JobBoard":
        from cortex.serve.console.api import JobBoard

        if self._state_dir is None:
            raise HTTPError(404, "not found; the server has no state folder")
        return JobBoard(self._api.spec, self._state_dir)


_STATES = {"ready": "serving", "loading": "loading", "unavailable": "unavailable"}


def summary(api: Api, is_root: bool) -> Reply:
    """The answer to `GET /predict`. KServe's client asks the root whether it is alive."""
    spec, predictor = api.spec, api.predictor()
    loaded = api.catalogue.loaded().items()
    signatures = {spec.shown(name): model.signature.described() for name, model in loaded}
    body = {
        "name": spec.name,
        "message": spec.http.message,
        "signatures": signatures,
        "example": predictor.example(),
    }
    if is_root:
        body["status"] = "alive"
    if spec.http.summary_has_client and predictor.client:
        body |= predictor.client.summary()
    return Reply(200, write_json(body, sort=spec.http.sorted_json))


def signature(api: Api) -> Reply:
    """The answer to `GET /predict/signature`, in the releases that had it."""
    inputs = getattr(api.predictor().client, "input_signature", None)
    return Reply(200, write_json({"signature": inputs}, sort=api.spec.http.sorted_json))


def models(api: Api) -> Reply:
    """The answer to `GET /models`."""
    return Reply(200, write_json({"models": list_models(api)}))


def list_models(api: Api) -> list[Any]:
    listed: list[Any] = api.supply.status() if api.supply else []
    entries = api.directory.entries() if api.predictor().directory else []
    for name, group in groupby(entries, attrgetter("name")):
        versions = [
            {"version": x.version, "state": _STATES[x.state], "error": x.reason or None}
            for x in group
        ]
        listed.append({"name": name, "versions": versions, "rollout": None})
    return listed


def verdict(api: Api, model: str, promote: bool) -> Reply:
    """The answer to `POST /admin/models/NAME/promote`, and to `reject`."""
    if api.supply is None:
        raise UnknownModel(f"no model named {quote(model)}; the API has none")
    return Reply(200, write_json(api.supply.decide(model, promote)))

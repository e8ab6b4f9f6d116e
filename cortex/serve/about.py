"""Answers the routes that describe the server: its summary, its models, OpenAPI and the console.

Each one's code is imported when it is first asked for.
"""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from cortex.core.api import Api
from cortex.core.http import JSON, HttpRequest, Reply, body_too_large
from cortex.lib.errors import HTTPError
from cortex.lib.tensor.json_codec import write_json
from cortex.serve.protocols import predict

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
                return predict.summary(api, http.trimmed_path() == "/")
            case "signature":
                return predict.signature(api)
            case "models":
                return predict.models(api)
            case "promote" | "reject":
                return predict.verdict(api, http.route.model or "", action == "promote")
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
                return overview(self._api)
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

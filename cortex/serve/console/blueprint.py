"""The routes from which the page learns of the API. Each needs a key, if the API does."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import flask

from cortex.lib.api import Api
from cortex.lib.crew import waiting
from cortex.lib.tensor.json_writer import write_json
from cortex.serve.protocols.http import JSON, Reply
from cortex.serve.wsgi import Response, read_body

if TYPE_CHECKING:
    from cortex.serve.console.jobs import JobBoard


def console(
    api: Api, state_dir: Path | None, respond: Callable[[Reply], Response]
) -> flask.Blueprint:
    """What the routes need is imported when a page first asks."""
    routes = flask.Blueprint("console", __name__, url_prefix="/console")

    def answer(look: Callable[[], object]) -> Response:
        with waiting():
            return respond(Reply(200, write_json(look()), JSON, [("Cache-Control", "no-store")]))

    @cache
    def board() -> "JobBoard":
        from cortex.serve.console.jobs import JobBoard

        return JobBoard(api.spec, state_dir or flask.abort(404))

    @routes.get("/api", provide_automatic_options=False)
    def about() -> Response:
        from cortex.serve.console.overview import overview

        return answer(lambda: overview(api))

    @routes.post("/snippets", provide_automatic_options=False)
    def copyable() -> Response:
        from cortex.serve.console.snippets import MAX_BYTES, snippets

        return answer(lambda: snippets(api, read_body(flask.request.environ, MAX_BYTES)))

    @routes.get("/jobs", provide_automatic_options=False)
    def jobs() -> Response:
        return answer(board().recent)

    @routes.get("/jobs/<id>", provide_automatic_options=False)
    def failures(id: str) -> Response:
        return answer(lambda: board().failures(id))

    return routes

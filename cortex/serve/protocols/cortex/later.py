"""The routes of async requests: accept one, and give its status and result."""

from collections.abc import Iterator
from contextlib import contextmanager

import orjson

from cortex.core.api import Api
from cortex.jobs.service import JobService
from cortex.jobs.state.requests import AsyncResult, RequestMetadata
from cortex.jobs.status import timestamp
from cortex.lib.errors import HTTPError, JobError, ServerFault, StorageError, Unavailable
from cortex.lib.tensor.json_codec import write_json
from cortex.serve.protocols.http import parse_fields
from cortex.serve.request import JSON, HttpRequest, Reply


def answer_async(http: HttpRequest, api: Api) -> Reply:
    requests, route = desk_of(api).requests, http.trimmed_path()
    with stored():
        if http.route.action != "accept":
            id = route.rpartition("/")[2].lower()
            return _status(id, requests.look_up(id))
        query = parse_fields(http.query_string).multi_items()
        id = requests.accept(RequestMetadata(dict(http.headers), list(query)), http.data)
    headers = [("Location", f"{route.rstrip('/')}/{id}")]
    if api.spec.kind == "async":
        return Reply(200, write_json({"id": id}), JSON, headers)
    headers.append(("Preference-Applied", "respond-async"))
    return Reply(202, write_json({"id": id}), JSON, headers)


def _status(id: str, found: AsyncResult | str | None) -> Reply:
    if found is None:
        raise HTTPError(404, "there is no such request, or its result has expired")
    body: dict[str, object] = {"id": id, "status": found}
    headers = [("Cache-Control", "no-store")]
    if isinstance(found, AsyncResult):
        if found.error is None:
            body |= {"status": "completed", "result": orjson.Fragment(bytes(found.result))}
        else:
            body |= {"status": "failed", "error": found.error}
        body["timestamp"] = timestamp(found.time)
        if found.version and found.version.isascii() and found.version.isprintable():
            headers.append(("X-Model-Version", found.version))
    return Reply(200, write_json(body), JSON, headers)


def desk_of(api: Api) -> JobService:
    assert isinstance(api.desk, JobService)
    return api.desk


@contextmanager
def stored() -> Iterator[None]:
    """The cause goes to the log, as it names the server's own places."""
    try:
        yield
    except StorageError as error:
        raise Unavailable("storage or the queue cannot be used; try again", str(error)) from None
    except JobError as error:
        raise ServerFault("a stored record cannot be read", str(error)) from None

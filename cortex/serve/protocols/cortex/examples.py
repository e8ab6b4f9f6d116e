"""Between `/predict` and the lines of examples and captures."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from time import monotonic
from typing import Any
from urllib.parse import urlencode

from cortex.lib.admission import Ticket
from cortex.lib.api import Api
from cortex.lib.call import Request
from cortex.lib.context import CallContext
from cortex.lib.errors import HTTPError, InputError, PredictorError, TimedOut, Unavailable
from cortex.lib.examples.capture import NOT_JSON, Exchange
from cortex.lib.examples.comparison import Heard
from cortex.lib.examples.format import Example
from cortex.lib.model.edition import Edition
from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.tensor.json_reader import read_json
from cortex.lib.wording import one_line
from cortex.serve.head import Head, Route
from cortex.serve.headers import StoredHeaders
from cortex.serve.protocols.calls import translator
from cortex.serve.protocols.cortex.body import HttpBody
from cortex.serve.protocols.http import HttpRequest, Reply

SECONDS_WITH_NO_TIMEOUT = 300.0
MAX_STREAM_BYTES = 64 * 1024**2
_TRANSLATORS = {"cortex": "cortex.predict", "seldon": "seldon.rest"}  # by what /predict speaks


def posted(
    spec: ApiSpec,
    id: str,
    body: bytes,
    headers: Mapping[str, str],
    query: Sequence[tuple[str, str]],
    deadline: float | None,
    ticket: Ticket,
) -> HttpRequest:
    """A `POST /predict` that has come by no socket. The headers' names are in lower case."""
    now = monotonic()
    head = Head("POST", "/predict", lambda name: None, "", 0, id, now, deadline, now, ticket)
    head.found = Route(_TRANSLATORS[spec.protocols.predict], "predict", "call")
    return HttpRequest(head, StoredHeaders(headers), urlencode(query), body)


def rehearse(api: Api, example: Example, candidate: Edition | None = None) -> Heard:
    """As a caller's request would go, but with no metrics, capture, canary or `post_predict`."""
    spec = api.spec
    deadline = monotonic() + (spec.limits.timeout or SECONDS_WITH_NO_TIMEOUT)
    predictor, pairs = api.predictor(), list(example.query)
    context = CallContext("example", deadline=deadline, is_live=False, candidate=candidate)
    context.asked_for = models = set[str]()
    if candidate and example.is_own and not predictor.model:  # it need not name its own model
        context.model = candidate.model
        if spec.dialect.query_chooses_model and "model" not in dict(pairs):
            pairs.append(("model", candidate.model))
    headers, ticket = {"content-type": example.content_type}, Ticket()
    http = posted(spec, "example", example.body, headers, pairs, deadline, ticket)
    protocol = translator(http.route.protocol)
    status, value, version, problem, is_inconclusive = 0, None, None, None, False
    try:
        request = protocol.decode(http, api)
        assert isinstance(request, Request)
        result = api.rehearse(request, context)
        status, value, version = result.value.status, content_of(result.value), result.version
    except HTTPError as error:
        status, problem = protocol.encode_error(error, http.head, api).status, cause_of(error)
        has_waited = isinstance(error, TimedOut) and not ticket.has_begun
        is_inconclusive = has_waited or isinstance(error, Unavailable)
    except Exception as error:
        status, problem = 500, one_line(ascii(error))
    finally:
        ticket.gone = True
    editions = [each.edition for each in list(context.used) if each.edition]
    # It runs the model that its constructor has, and the client does not see that.
    if predictor.is_per_version and candidate and ticket.has_begun and not editions:
        editions.append(candidate)
    models = {name for name in models if api.supply and api.supply.has_versions(name)}
    keys = frozenset(each.key for each in editions)
    return Heard(status, value, problem, is_inconclusive, version, frozenset(models), keys)


def exchange(http: HttpRequest, request: Request, reply: Reply) -> Exchange:
    """Of its headers, only the content type."""
    body = request.body
    assert isinstance(body, HttpBody)
    query = [pair for pair in request.query.multi_items() if pair[0] != "debug"]
    version = next((value for name, value in reply.headers if name == "X-Model-Version"), None)
    answer = Reply(reply.status, reply.body, _content_type(reply)) if reply.rest is None else None
    return Exchange(
        request.id,
        body.raw,
        http.headers.get("content-type", ""),
        lambda: body.json(NOT_JSON),
        query,
        reply.status,
        lambda: NOT_JSON if answer is None else _value(answer.body, answer.content_type or ""),
        version,
        len(body.raw) + len(reply.body),
    )


def content_of(reply: Reply) -> Any:
    """Parsed JSON, text or bytes. A stream is the list of its chunks. Raises HTTPError."""
    kind = _content_type(reply)
    if reply.rest is None:
        return reply.body if (value := _value(reply.body, kind)) is NOT_JSON else value
    data = bytearray(reply.body)
    with closing(reply.rest):
        for chunk in reply.rest:
            data += chunk
            if len(data) > MAX_STREAM_BYTES:
                raise InputError("its stream is over the 64 MiB that can be gathered")
    if reply.content_type is None:  # the predictor's own response
        return content_of(Reply(reply.status, bytes(data), kind))
    return list(map(json.loads, data.splitlines()))


def _content_type(reply: Reply) -> str:
    return reply.content_type or dict(reply.headers).get("content-type", "")


def _value(body: bytes, content_type: str) -> Any:
    kind = content_type.partition(";")[0].strip().lower()
    try:
        if kind.endswith(("/json", "+json")):
            return read_json(body)
        return body.decode() if kind.startswith("text/") else NOT_JSON
    except (InputError, UnicodeError):
        return NOT_JSON


def cause_of(error: HTTPError) -> str:
    if isinstance(error, PredictorError) and not isinstance(error.cause, HTTPError):
        return one_line(f"{error.place} raised {error.cause!a}")
    return one_line(str(error.cause if isinstance(error, PredictorError) else error))

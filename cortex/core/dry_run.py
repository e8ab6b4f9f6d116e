"""Sends `/predict` requests that come by no socket, and reads replies back into values.

The examples that gate a model, `cortex replay` and `cortex.load` all use this.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from time import monotonic
from typing import Any
from urllib.parse import urlencode

from cortex.core.api import Api
from cortex.core.bodies import NOT_JSON, json_or_text
from cortex.core.context import call
from cortex.core.http import HttpRequest, Reply, Translator, predict_route
from cortex.lib.errors import HTTPError, InputError, PredictorError, TimedOut, Unavailable
from cortex.lib.examples import Example, ExampleResult
from cortex.lib.wording import one_line
from cortex.models.context import CallTree
from cortex.models.version import Revision

SECONDS_WITH_NO_TIMEOUT = 300.0
MAX_STREAM_BYTES = 64 * 1024**2


def predict_request(
    api: Api,
    id: str,
    body: bytes,
    headers: Mapping[str, str],
    query: Sequence[tuple[str, str]],
) -> tuple[HttpRequest, Translator]:
    """Return a `POST /predict` that has come by no socket, and the protocol that reads it."""
    http = HttpRequest("POST", "/predict", urlencode(query), "", len(body), monotonic(), data=body)
    http.id, http.headers, http.route = id, headers, predict_route(api.spec)
    return http, api.translators[http.route.protocol]


def dry_run(
    api: Api, example: Example, candidate: Revision | None = None, tree: CallTree | None = None
) -> ExampleResult:
    """Run an example as a request, but with no metrics, capture, canary or `post_predict`.

    `candidate` is the version that "latest" means for this request. A `tree` has the same for the
    APIs that it calls, and notes the versions that they use.
    """
    spec = api.spec
    predictor, pairs, chosen = api.predictor(), list(example.query), None
    if candidate and example.is_own and not predictor.model:  # it need not name its own model
        chosen = candidate.model
        if spec.http.query_chooses_model and "model" not in dict(pairs):
            pairs.append(("model", candidate.model))
    headers = {"content-type": example.content_type}
    http, protocol = predict_request(api, "example", example.body, headers, pairs)
    http.deadline = monotonic() + (spec.limits.timeout or SECONDS_WITH_NO_TIMEOUT)
    http.is_live, http.candidate, http.chosen_model = False, candidate, chosen
    http.tree = tree
    http.requested_models = models = set[str]()
    status, value, version, problem, is_inconclusive = 0, None, None, None, False
    try:
        protocol.decode(http, api)
        http.debug = False
        result = call(api.submit, http)
        status, value, version = result.value.status, content_of(result.value), result.version
    except HTTPError as error:
        status, problem = protocol.encode_error(error, http, api).status, cause_of(error)
        has_waited = not http.has_begun or bool(http.tree and http.tree.timed_out_in_queue)
        timed_out_in_queue = isinstance(error, TimedOut) and has_waited
        is_inconclusive = timed_out_in_queue or isinstance(error, Unavailable)
    except Exception as error:
        status, problem = 500, one_line(ascii(error))
    finally:
        http.is_gone = True  # stops a stream that has not been read to its end
    revisions = [each.revision for each in list(http.used) if each.revision]
    # A per-version predictor runs the model that its constructor got, so `used` does not show it.
    if predictor.is_per_version and candidate and http.has_begun and not revisions:
        revisions.append(candidate)
    models = {name for name in models if api.models.has_revisions(name)}
    keys = frozenset(each.key for each in revisions)
    return ExampleResult(status, value, problem, is_inconclusive, version, frozenset(models), keys)


def content_of(reply: Reply) -> Any:
    """Return a reply's JSON, text or bytes, or the list of a stream's chunks. Raises HTTPError."""
    kind = reply.declared_type()
    if reply.rest is None:
        return reply.body if (value := json_or_text(reply.body, kind)) is NOT_JSON else value
    data = bytearray(reply.body)
    with closing(reply.rest):
        for chunk in reply.rest:
            data += chunk
            if len(data) > MAX_STREAM_BYTES:
                raise InputError("its stream is over the 64 MiB that can be gathered")
    if reply.content_type is None:  # the predictor's own response
        return content_of(Reply(reply.status, bytes(data), kind))
    return list(map(json.loads, data.splitlines()))


def cause_of(error: HTTPError) -> str:
    """Return one line about an error, with what user code raised if that is the cause."""
    if isinstance(error, PredictorError) and not isinstance(error.cause, HTTPError):
        return one_line(f"{error.place} raised {error.cause!a}")
    return one_line(str(error.cause if isinstance(error, PredictorError) else error))

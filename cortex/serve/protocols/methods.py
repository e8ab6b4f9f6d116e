"""The answer to a method that a protocol's path does not take. The route's action lists those."""

from cortex.lib.api import Api
from cortex.lib.errors import HTTPError
from cortex.serve.head import Head
from cortex.serve.protocols.http import HttpRequest, Reply, refusal


def answer(http: HttpRequest, api: Api) -> Reply:
    allowed = http.route.action
    reply = Reply(api.spec.dialect.preflight_status, b"", "text/plain")
    if http.head.method != "OPTIONS":
        reply = refusal(HTTPError(405, f"method not allowed; use {allowed}"), http.head)
    reply.headers.append(("Allow", f"{allowed}, OPTIONS"))
    return reply


def encode_error(error: HTTPError, head: Head, api: Api) -> Reply:
    return refusal(error, head)

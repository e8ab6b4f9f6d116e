"""Answers a path that does not exist, or a method that it does not take, and CORS preflights.

The route's action lists the methods that the path takes. It is empty if there is no such path.
"""

from cortex.core.api import Api
from cortex.core.http import HttpRequest, Reply, refusal
from cortex.lib.errors import HTTPError


def answer(http: HttpRequest, api: Api) -> Reply:
    if not (allowed := http.route.action):
        raise HTTPError(404, "not found; POST to /predict")
    reply = Reply(api.spec.http.preflight_status, b"", "text/plain")
    if http.method != "OPTIONS" or not http.route.has_cors:
        reply = refusal(HTTPError(405, f"method not allowed; use {allowed}"), http)
    is_listed = "OPTIONS" in allowed or not http.route.has_cors
    reply.headers.append(("Allow", allowed if is_listed else f"{allowed}, OPTIONS"))
    return reply


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    return refusal(error, http)

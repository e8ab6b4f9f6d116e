"""Translates `/predict` requests, results and errors."""

from functools import partial
from time import monotonic, perf_counter

from msgspec.structs import asdict
from werkzeug.datastructures import MIMEAccept
from werkzeug.http import parse_accept_header

from cortex.lib.api import Api
from cortex.lib.call import Request, Result, Timings
from cortex.lib.errors import HTTPError, InputError, PredictorError
from cortex.lib.multi_values import NO_VALUES
from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.tensor.json_reader import MalformedJson
from cortex.lib.tensor.json_writer import write_json
from cortex.lib.tensor.npy import write_npy
from cortex.lib.tensor.signature import describe
from cortex.serve.protocols.cortex.body import NPY, HttpBody
from cortex.serve.protocols.http import JSON, HttpRequest, Reply, inflate, parse_fields

_TEXT = "text/plain; charset=utf-8"
_MAX_MESSAGE = 2000


def decode(http: HttpRequest, spec: ApiSpec) -> Request:
    started = perf_counter()
    headers, data, limits = http.headers, http.data, spec.limits
    if encoding := headers.get("content-encoding"):
        data = inflate(data, encoding, limits.max_body_size)
    query = parse_fields(http.query_string)
    choice = query if spec.dialect.query_chooses_model else NO_VALUES
    wants_npy = _prefers_npy(headers.get("accept", ""))
    return Request(
        HttpBody(data, headers.get("content-type", "")),
        http.id,
        model=choice.get("model"),
        version=choice.get("version"),
        headers=headers,
        query=query,
        deadline=limits.timeout and monotonic() + limits.timeout,
        debug=spec.debug and query.get("debug", "").lower() == "true",
        serialise=_as_npy if wants_npy else partial(_as_json, spec.dialect.sorted_json),
        timings=Timings(decode=perf_counter() - started),
    )


def _as_npy(value: object) -> Reply:
    return Reply(200, write_npy(value), NPY)


def _as_json(sort: bool, value: object) -> Reply:
    if isinstance(value, bytes):
        return Reply(200, value, "application/octet-stream")
    return Reply(200, write_json(value, sort=sort))


def encode(result: Result) -> Reply:
    reply: Reply = result.value
    if result.version is not None:
        reply.headers.append(("X-Model-Version", result.version))
    return reply


def encode_error(error: HTTPError, api: Api) -> Reply:
    dialect = api.spec.dialect
    if isinstance(error, MalformedJson) and dialect.malformed_json_text:
        return Reply(error.status, dialect.malformed_json_text.encode(), _TEXT)
    if isinstance(error, PredictorError) and dialect.failure_status:
        message = str(error.cause)[:_MAX_MESSAGE]
        text = f"prediction failed: error: {error.place}: {message}: runtime exception"
        return Reply(dialect.failure_status, text.encode(errors="replace"), _TEXT)
    body: dict[str, object] = {"error": error.message.encode(errors="replace").decode()}
    cause = error.cause if isinstance(error, PredictorError) else error
    if isinstance(cause, InputError) and (example := api.predictor().example) is not None:
        body["example"] = example
    return Reply(error.status, write_json(body))


def summary(api: Api) -> Reply:
    """The answer to `GET /predict`."""
    spec, predictor = api.spec, api.predictor()
    signatures: dict[str, object] = {}
    body = {
        "name": spec.name,
        "message": spec.dialect.message,
        "signatures": signatures,
        "example": predictor.example,
    }
    if signature := predictor.signature:
        inputs = describe(signature.inputs)
        signatures[spec.name] = {"inputs": inputs, "outputs": describe(signature.outputs)}
        if spec.dialect.summary_key:
            body[spec.dialect.summary_key] = inputs
    return Reply(200, write_json(body, sort=spec.dialect.sorted_json))


def server_timing(timings: Timings) -> str:
    stages = asdict(timings).items()
    return ", ".join(f"{stage};dur={seconds * 1000:.3f}" for stage, seconds in stages)


def _prefers_npy(accept: str) -> bool:
    if NPY not in accept.lower():
        return False
    return parse_accept_header(accept, MIMEAccept).best_match([NPY, JSON]) == NPY

"""Translates the Model Context Protocol (MCP) at `POST /mcp`, where each API is a tool.

The server keeps no session, so any worker can answer any message. A call of a tool becomes a
request to its API's `/predict`.
"""

import base64
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import lru_cache, partial
from typing import Any, Literal
from urllib.parse import urlencode

import msgspec
from msgspec import Raw, Struct, field
from msgspec.structs import replace

from cortex.config.spec import MAX_APIS, ApiSpec
from cortex.core.api import Api
from cortex.core.bodies import bounded_json, inflated
from cortex.core.dry_run import content_of
from cortex.core.http import JSON, HttpRequest, Reply, error_body, error_headers, predict_route
from cortex.core.payloads.schemas import COMPONENTS, Json
from cortex.lib.errors import HTTPError, InputError, TimedOut
from cortex.lib.log import log_failure
from cortex.lib.tensor.json_codec import RawJson, read_json, write_json
from cortex.lib.wording import quote, suggest
from cortex.serve.schemas import ApiSchemas, description_of
from cortex.version import __version__

# Up to 2025 a client began with `initialize`. Since then each message names its version.
_HANDSHAKE_VERSIONS = ("2025-03-26", "2025-06-18", "2025-11-25")
_VERSIONS = (*_HANDSHAKE_VERSIONS, "2026-07-28")
_VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
_SERVER_KEY = "io.modelcontextprotocol/serverInfo"
_SERVER = {"name": "cortex-serve", "version": __version__}
_CAPABILITIES: Json = {"tools": {}}
_UNCACHED = {"cacheScope": "private", "ttlMs": 0}  # a new model version may change a schema
# JSON-RPC's error codes, and MCP's own.
_PARSE_ERROR, _INVALID_REQUEST, _UNKNOWN_METHOD, _INVALID_PARAMS = -32700, -32600, -32601, -32602
_REFUSED, _HEADER_MISMATCH, _UNKNOWN_VERSION = -31000, -32020, -32022
_MAX_ID = 256  # characters


class McpParams(Struct, rename="camel"):
    """Holds the parameters of all the methods that the server has."""

    name: str = ""
    arguments: Raw = Raw(b"{}")  # as it was written, so that no number is rounded
    protocol_version: str = ""
    meta: dict[str, Any] = field(name="_meta", default_factory=dict)


class McpMessage(Struct):
    """Holds a JSON-RPC message. One with no id is a notification, and needs no answer."""

    jsonrpc: Literal["2.0"]
    id: int | str | None = None
    method: str | None = None
    params: McpParams | None = None


class WrappedArguments(Struct, forbid_unknown_fields=True):
    """Holds the arguments of a tool whose payload is not all that it needs, or is no object."""

    payload: Raw
    model: str | None = None


class RpcError(InputError):
    """A message is wrong, in a way that has a JSON-RPC code."""

    def __init__(self, code: int, message: str, data: object = None, status: int = 400) -> None:
        super().__init__(message)
        self.code, self.data, self.status = code, data, status


def addressed_name(http: HttpRequest, spec: ApiSpec, apis: Sequence[Api]) -> str | None:
    """Read a message. Turn a call of a tool into a call of its API, and return the API's name."""
    message = _read_message(http, spec)
    # The route's label carries the message's id, as JSON, to wherever the reply is made.
    http.route = replace(http.route, label=write_json(message.id).decode())
    params = message.params or McpParams()
    _check_version(http, message, params)
    http.call = message
    if message.method != "tools/call" or message.id is None:
        return None
    _turn_into_prediction(http, params, apis)
    return params.name


def _turn_into_prediction(http: HttpRequest, params: McpParams, apis: Sequence[Api]) -> None:
    """Give a tool's call the body, query and headers of a request to its API's `/predict`."""
    tools = {api.spec.name: api for api in apis if _is_tool(api)}
    if (api := tools.get(params.name)) is None:
        problem = f"no tool named {quote(params.name)}; {suggest(params.name, tools)}"
        raise RpcError(_INVALID_PARAMS, problem)
    http.data = b"{}" if params.arguments == Raw(b"null") else bytes(params.arguments)
    if _is_wrapped(api):
        try:
            wrapped = msgspec.json.decode(http.data, type=WrappedArguments)
        except msgspec.ValidationError as error:
            raise RpcError(_INVALID_PARAMS, f"the arguments are wrong: {error}") from None
        http.data = bytes(wrapped.payload)
        if wrapped.model:
            http.query_string = f"{http.query_string}&{urlencode({'model': wrapped.model})}"
    unwanted = ("accept", "content-encoding", "content-length")
    http.headers = {k: x for k, x in http.headers.items() if k not in unwanted}
    http.headers["content-type"] = JSON
    http.route = replace(http.route, kind="call", refusal=partial(_refusal_reply, http.route.label))


def answer(http: HttpRequest, api: Api) -> Reply:
    """Answer a message that calls no tool."""
    message: McpMessage = http.call
    if message.id is None or message.method is None:
        return Reply(202, b"", "text/plain")
    result: Json
    match message.method:
        case "initialize":
            asked = message.params and message.params.protocol_version
            version = asked if asked in _HANDSHAKE_VERSIONS else _HANDSHAKE_VERSIONS[-1]
            result = {"protocolVersion": version, "capabilities": _CAPABILITIES}
            result["serverInfo"] = _SERVER
        case "server/discover":
            result = {"supportedVersions": _VERSIONS, "capabilities": _CAPABILITIES, **_UNCACHED}
            result["_meta"] = {_SERVER_KEY: _SERVER}
        case "tools/list":
            result = {"tools": [_tool(x) for x in api.visible_to(http) if _is_tool(x)], **_UNCACHED}
        case "ping":
            result = {}
        case unknown:
            status = 404 if message.params and _VERSION_KEY in message.params.meta else 200
            raise RpcError(_UNKNOWN_METHOD, f"no method {quote(unknown)}", status=status)
    return Reply(200, _envelope(http.route.label, result))


def decode(http: HttpRequest, api: Api) -> Reply | None:
    """Prepare a tool's call, as the API's `/predict` would."""
    reply = api.translators[predict_route(api.spec).protocol].decode(http, api)
    serialise, id = http.serialise, http.route.label
    if reply is not None or serialise is None:
        return reply and _tool_reply(id, reply)
    http.serialise = lambda value: _tool_reply(id, serialise(value))
    return None


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    """Return a tool's failure as a result, which the agent gets to read, and others as errors."""
    if http.route.kind != "call":
        return _error_reply(http.route.label, error)
    return _failure_reply(http.route.label, error)


# Messages


def _read_message(http: HttpRequest, spec: ApiSpec) -> McpMessage:
    try:
        message = msgspec.json.decode(bounded_json(inflated(http, spec), spec), type=McpMessage)
    except msgspec.ValidationError as error:
        raise RpcError(_INVALID_REQUEST, f"expected one JSON-RPC message: {error}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RpcError(_PARSE_ERROR, f"the body is not JSON: {error}") from None
    if len(str(message.id)) > _MAX_ID:
        raise RpcError(_INVALID_REQUEST, f"an id has at most {_MAX_ID} characters")
    return message


def _check_version(http: HttpRequest, message: McpMessage, params: McpParams) -> None:
    """Refuse an unknown version, and headers that would tell a gateway something else."""
    in_body, in_header = params.meta.get(_VERSION_KEY), http.headers.get("mcp-protocol-version")
    if in_body is not None:
        repeated = {"mcp-protocol-version": in_body, "mcp-method": message.method}
        repeated |= {"mcp-name": params.name} if message.method == "tools/call" else {}
        for header, value in repeated.items():
            if http.headers.get(header) != value:
                raise RpcError(_HEADER_MISMATCH, f"the header {header} must be {quote(value)}")
    if in_header not in (None, *_VERSIONS):
        data = {"supported": _VERSIONS, "requested": in_header[:_MAX_ID] if in_header else ""}
        raise RpcError(_UNKNOWN_VERSION, f"no protocol version {quote(in_header)}", data)


def _envelope(id: str | None, result: Json) -> bytes:
    result = {"resultType": "complete", **result}
    return write_json({"jsonrpc": "2.0", "id": RawJson(id or "null"), "result": result})


def _error_reply(id: str | None, error: HTTPError) -> Reply:
    about = {"code": getattr(error, "code", _REFUSED), "message": error_body(error)["error"]}
    about |= {"data": error.data} if isinstance(error, RpcError) and error.data else {}
    body = write_json({"jsonrpc": "2.0", "id": RawJson(id or "null"), "error": about})
    return Reply(error.status, body, JSON, error_headers(error))


def _failure_reply(id: str | None, error: HTTPError) -> Reply:
    return Reply(200, _envelope(id, _failure(error)), reported_status=error.status)


def _refusal_reply(id: str | None, error: HTTPError) -> Reply:
    """Return a timeout as a tool's failure. Other refusals keep their status, for gateways."""
    return (_failure_reply if isinstance(error, TimedOut) else _error_reply)(id, error)


def _failure(error: HTTPError) -> Json:
    text = error_body(error)["error"]
    return {"content": [{"type": "text", "text": text}], "isError": True}


def _tool_reply(id: str | None, reply: Reply) -> Reply:
    """Return a reply of `/predict` as a tool's result. A stream is gathered as it is sent."""

    def gathered() -> Generator[bytes]:
        assert reply.rest is not None
        with closing(reply.rest):
            yield b" "  # Once a reply has begun, the engine notices a caller who leaves.
            try:
                result = _tool_result(reply)
            except HTTPError as error:
                if error.status >= 500:
                    log_failure(error, "")
                result = _failure(error)
            yield _envelope(id, result)

    if reply.rest is None:
        return Reply(200, _envelope(id, _tool_result(reply)), reported_status=reply.status)
    return Reply(200, b"", rest=gathered(), reported_status=reply.status)


def _tool_result(reply: Reply) -> Json:
    value = content_of(reply)
    if isinstance(value, bytes):
        media_type, data = reply.declared_type(), base64.b64encode(value).decode()
        if (kind := media_type.partition("/")[0]) in ("image", "audio"):
            return {"content": [{"type": kind, "data": data, "mimeType": media_type}]}
        resource = {"uri": "cortex:result", "blob": data, "mimeType": media_type}
        return {"content": [{"type": "resource", "resource": resource}]}
    text = value if isinstance(value, str) else write_json(value).decode()
    if reply.status >= 400:
        return _failure(HTTPError(min(reply.status, 599), text))
    structured = value if isinstance(value, dict) else {"result": value}
    return {"content": [{"type": "text", "text": text}], "structuredContent": structured}


# Tools


def _is_tool(api: Api) -> bool:
    return api.spec.kind == "realtime" and not api.predictor().proto_module


def _tool(api: Api) -> Json:
    """Return a tool's entry in the list, with the schemas that `/openapi.json` has for its API."""
    schemas, is_wrapped = ApiSchemas(api), _is_wrapped(api)
    takes = _json_schema(schemas.request)
    if not is_wrapped:
        takes = schemas.object_form(takes) or {"type": "object"}
    if isinstance(example := api.predictor().example(), dict):
        takes = takes | {"examples": [example]}
    if is_wrapped:
        members = {"payload": takes}
        if _needs_model(api):
            members["model"] = {"type": "string", "enum": api.models.names}
        takes = {"type": "object", "properties": members, "required": list(members)}
    tool: Json = {"name": api.spec.name, "description": description_of(api)}
    tool["inputSchema"] = _self_contained(takes, schemas)
    result = _json_schema(schemas.response)
    gives = "anyOf" not in result and schemas.object_form(result)
    if gives and not is_wrapped and not any(x.task for x in api.models.loaded().values()):
        tool["outputSchema"] = _self_contained(gives, schemas)
    return tool


@lru_cache(maxsize=MAX_APIS)  # Every call of a tool asks, and building the schemas is slow.
def _is_wrapped(api: Api) -> bool:
    """Tell whether a tool takes its payload under "payload", as its arguments must be an object."""
    if not api.predictor().has_code:  # Every model takes an object with its inputs by name.
        return _needs_model(api)
    schemas = ApiSchemas(api)
    if schema := _json_schema(schemas.request):
        return "anyOf" in schema or not schemas.object_form(schema)
    return not isinstance(api.predictor().example(), dict | None)


def _json_schema(content: Json) -> Json:
    schema: Json = content.get(JSON, {}).get("schema", {})
    return schema


def _needs_model(api: Api) -> bool:
    return not api.predictor().has_code and not api.predictor().model


def _self_contained(schema: Json, schemas: ApiSchemas) -> Json:
    """Return a schema with the named ones inside it, if it refers to any."""
    if COMPONENTS.encode() not in write_json(schema):
        return schema
    text = write_json(schema | {"$defs": schemas.named})
    contained: Json = read_json(
        text.replace(b'"$ref":"' + COMPONENTS.encode(), b'"$ref":"#/$defs/')
    )
    return contained

"""Translates `POST /v1/chat/completions`, streamed or not.

The answer is always made piece by piece, so that the work stops when its caller leaves.
"""

import time
from collections.abc import Generator
from contextlib import closing
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from cortex.core import tasks
from cortex.core.api import Api
from cortex.core.context import Streamed
from cortex.core.dry_run import MAX_STREAM_BYTES
from cortex.core.http import EVENT_STREAM, JSON, STREAM_HEADERS, HttpRequest, Reply
from cortex.core.tasks import TaskCall, read_object, require_limits, set_task_call
from cortex.lib.client.model import LastPiece
from cortex.lib.client.settings import Task
from cortex.lib.errors import HTTPError, UnwritableResult
from cortex.lib.tensor.json_codec import write_json
from cortex.lib.tensor.parameters import Positive, read_parameters
from cortex.serve.refusals import openai_error

# Clients send these by themselves. With these values they ask for nothing.
_NEUTRAL = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "response_format": {"type": "text"},
    "store": False,
    "tools": [],
    "tool_choice": "none",
}
_NEUTRAL_IN_MESSAGE: dict[str, object] = {"annotations": [], "tool_calls": []}


class _TextPart(Struct):
    type: Literal["text"]
    text: str


class _ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]


class _StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool = False


class ChatRequest(Struct):
    """Holds the body of a request."""

    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    model: str | None = None
    max_completion_tokens: Positive | None = None
    max_tokens: Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    user: str | None = None


addressed_name = tasks.addressed_name


def decode(http: HttpRequest, api: Api) -> None:
    """Prepare a call that answers the request's messages."""
    given = read_object(http, api.spec)
    request = read_parameters(given, ChatRequest, _NEUTRAL)
    messages = list(map(_plain_message, request.messages))
    require_limits([message["content"] for message in messages], api.spec)
    parameters = {
        "max_new_tokens": request.max_completion_tokens or request.max_tokens,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "seed": request.seed,
        "stop": [request.stop] if isinstance(request.stop, str) else request.stop,
    }
    id, is_streamed, options = f"chatcmpl-{http.id}", request.stream, request.stream_options

    def write(result: Any, model: str) -> Reply:
        pieces = result.chunks if type(result) is Streamed else (x for x in [_piece(result)])
        head = {"id": id, "created": int(time.time()), "model": model}
        if not is_streamed:
            return Reply(200, b"", JSON, [], _completion(head, pieces))
        events = _events(head, pieces, with_usage=bool(options and options.include_usage))
        return Reply(200, b"", EVENT_STREAM, list(STREAM_HEADERS), events)

    payload = given | {"messages": messages}
    call = TaskCall(Task.GENERATION, request.model, messages, parameters, payload)
    set_task_call(http, api, call, write)
    http.serialise_chunk = _piece


def _plain_message(given: dict[str, Any]) -> dict[str, str]:
    """Return a message with its content as one text, and a role that chat templates know."""
    message = read_parameters(given, _ChatMessage, _NEUTRAL_IN_MESSAGE)
    role, content = "system" if message.role == "developer" else message.role, message.content
    text = content if isinstance(content, str) else "\n".join(part.text for part in content)
    return {"role": role, "content": text}


def _piece(value: Any) -> str:
    if not isinstance(value, str):
        kind = type(value).__name__
        raise UnwritableResult(f"this route needs text, and the predictor gave a {kind}")
    return value


def _completion(head: dict[str, Any], pieces: Generator[str]) -> Generator[bytes]:
    """Yield the whole reply as one chunk, so that any failure still gets its status."""
    gathered, size, piece = [], 0, ""
    with closing(pieces):
        for piece in pieces:
            gathered.append(piece)
            if (size := size + len(piece) + 1) > MAX_STREAM_BYTES:
                raise UnwritableResult("the answer is over the 64 MiB that can be gathered")
    reason, usage = _ending(piece)
    message = {"role": "assistant", "content": "".join(gathered)}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": reason}
    yield write_json(head | {"object": "chat.completion", "choices": [choice], "usage": usage})


def _events(head: dict[str, Any], pieces: Generator[str], *, with_usage: bool) -> Generator[bytes]:
    """Yield a server-sent event for each piece of text. If it fails, end with the error."""

    def event(**fields: Any) -> bytes:
        return b"data: %s\n\n" % write_json(head | {"object": "chat.completion.chunk"} | fields)

    def change(delta: dict[str, str], reason: str | None = None) -> bytes:
        return event(choices=[{"index": 0, "delta": delta, "finish_reason": reason}])

    piece = ""
    with closing(pieces):
        try:
            yield change({"role": "assistant", "content": ""})
            for piece in pieces:
                if piece:
                    yield change({"content": piece})
        except HTTPError as error:
            yield b"data: %s\n\n" % openai_error(error).body
            raise
    reason, usage = _ending(piece)
    yield change({}, reason)
    if with_usage:
        yield event(choices=[], usage=usage)
    yield b"data: [DONE]\n\n"


def _ending(piece: str) -> tuple[str, dict[str, int]]:
    """Return why an answer has ended, and its usage, which is 0 unless its last piece has it."""
    last = piece if isinstance(piece, LastPiece) else LastPiece(piece)
    usage = {"prompt_tokens": last.prompt_tokens, "completion_tokens": last.new_tokens}
    return "length" if last.is_cut else "stop", usage | {"total_tokens": sum(usage.values())}

"""Translates `POST /v1/embeddings`."""

import base64
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from cortex.config.spec import Limits
from cortex.core import tasks
from cortex.core.api import Api
from cortex.core.http import HttpRequest, Reply
from cortex.core.tasks import TaskCall, read_object, set_task_call, vectors_of
from cortex.lib.client.settings import Task
from cortex.lib.errors import InputError, TooLarge
from cortex.lib.tensor.json_codec import write_json
from cortex.lib.tensor.parameters import Positive, read_parameters
from cortex.lib.tensor.texts import check_texts, require_few_texts
from cortex.serve.protocols.openai.cl100k import decode_tokens


class EmbeddingsRequest(Struct):
    """Holds the body of a request. `prompt_name` is not one of OpenAI's own parameters."""

    input: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    model: str | None = None
    dimensions: Positive | None = None
    encoding_format: Literal["float", "base64"] = "float"
    user: str | None = None
    prompt_name: str | None = None


addressed_name = tasks.addressed_name


def decode(http: HttpRequest, api: Api) -> None:
    """Prepare a call that embeds the request's texts."""
    given = read_object(http, api.spec)
    request = read_parameters(given, EmbeddingsRequest)
    texts = _texts(request.input, api.spec.limits)

    def write(result: Any, model: str) -> Reply:
        vectors, tokens = vectors_of(result, len(texts), request.dimensions)
        rows: Any = vectors
        if request.encoding_format == "base64":
            rows = (base64.b64encode(row.tobytes()).decode() for row in vectors.astype("<f4"))
        data = [{"object": "embedding", "index": at, "embedding": x} for at, x in enumerate(rows)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        body = {"object": "list", "data": data, "model": model, "usage": usage}
        return Reply(200, write_json(body))

    parameters = {"dimensions": request.dimensions, "prompt_name": request.prompt_name}
    call = TaskCall(Task.EMBEDDING, request.model, texts, parameters, given | {"input": texts})
    set_task_call(http, api, call, write)


def _texts(given: Any, limits: Limits) -> list[str]:
    """Return the texts in a request's input, which may be a text, tokens, or a list of either."""
    is_one = isinstance(given, str) or all(type(each) is int for each in given)
    items, longest = [given] if is_one else given, limits.max_text_length
    require_few_texts(len(items), limits.max_texts)
    texts = []
    for at, item in enumerate(items):
        if isinstance(item, int):
            raise InputError('"input": expected texts or lists of tokens, got a number among them')
        if isinstance(item, list) and len(item) > longest:
            raise TooLarge(f"text {at} has over {longest:,} tokens (limits.max_text_length)")
        texts.append(decode_tokens(item) if isinstance(item, list) else item)
        check_texts(texts[-1:], longest, at)
    return texts

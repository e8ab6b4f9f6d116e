"""Translates `POST /embed` and `/rerank`, the routes of Text Embeddings Inference (TEI)."""

from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import asdict

from cortex.core.api import Api
from cortex.core.http import HttpRequest, Reply
from cortex.core.tasks import (
    TaskCall,
    ranking_of,
    read_object,
    require_limits,
    rerank_call,
    set_task_call,
    vectors_of,
)
from cortex.lib.client.settings import Task
from cortex.lib.tensor.json_codec import write_json
from cortex.lib.tensor.parameters import Positive, read_parameters
from cortex.lib.tensor.vectors import normalised

_Texts = Annotated[list[str], Meta(min_length=1)]


class TeiEmbedRequest(Struct):
    """Holds the body of a request to /embed."""

    inputs: str | _Texts
    normalize: bool = True
    dimensions: Positive | None = None
    prompt_name: str | None = None
    truncate: bool | None = None
    truncation_direction: str | None = None


class TeiRerankRequest(Struct):
    """Holds the body of a request to /rerank."""

    query: str
    texts: _Texts
    raw_scores: bool = False
    return_text: bool = False
    truncate: bool | None = None
    truncation_direction: str | None = None


def decode(http: HttpRequest, api: Api) -> None:
    """Prepare a call that embeds texts, or scores them for a query."""
    prepare = _embed if http.route.action == "embed" else _rerank
    prepare(http, api, read_object(http, api.spec))


def _embed(http: HttpRequest, api: Api, given: dict[str, Any]) -> None:
    request = read_parameters(given, TeiEmbedRequest)
    parameters = asdict(request)
    texts = [inputs] if isinstance(inputs := parameters.pop("inputs"), str) else inputs
    require_limits(texts, api.spec)

    def write(result: Any, model: str) -> Reply:
        vectors, _ = vectors_of(result, len(texts), request.dimensions)
        return Reply(200, write_json(normalised(vectors) if request.normalize else vectors))

    call = TaskCall(Task.EMBEDDING, None, texts, parameters, given | {"input": texts})
    set_task_call(http, api, call, write)


def _rerank(http: HttpRequest, api: Api, given: dict[str, Any]) -> None:
    request = read_parameters(given, TeiRerankRequest)
    texts = request.texts

    def write(result: Any, model: str) -> Reply:
        ranks = [
            {"index": at, "score": score} | ({"text": texts[at]} if request.return_text else {})
            for at, score in ranking_of(result, len(texts))
        ]
        return Reply(200, write_json(ranks))

    asked = {
        "function_to_apply": "none" if request.raw_scores else "sigmoid",
        "truncate": request.truncate,
        "truncation_direction": request.truncation_direction,
    }
    set_task_call(http, api, rerank_call(api.spec, None, texts, given, **asked), write)

"""Translates Cohere's `POST /v1/rerank` and `/v2/rerank`."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from cortex.core import tasks
from cortex.core.api import Api
from cortex.core.http import HttpRequest, Reply
from cortex.core.tasks import ranking_of, read_object, rerank_call, set_task_call
from cortex.lib.errors import InputError
from cortex.lib.tensor.json_codec import write_json
from cortex.lib.tensor.parameters import Positive, read_parameters

_NEUTRAL = {"rank_fields": ["text"], "max_chunks_per_doc": 1, "priority": 0}


class CohereRequest(Struct):
    """Holds the body of a request to either version of the route."""

    query: str
    documents: Annotated[list[str | dict[str, Any]], Meta(min_length=1)]
    model: str | None = None
    top_n: Positive | None = None
    return_documents: bool = False
    max_tokens_per_doc: Positive | None = None


addressed_name = tasks.addressed_name


def decode(http: HttpRequest, api: Api) -> None:
    """Prepare a call that scores each document for the query."""
    given = read_object(http, api.spec)
    request, id = read_parameters(given, CohereRequest, _NEUTRAL), http.id
    documents = [{"text": x} if isinstance(x, str) else x for x in request.documents]
    for at, document in enumerate(documents):
        if not isinstance(document.get("text"), str):
            raise InputError(f'document {at}: expected a text, or an object with one in "text"')
    texts = [document["text"] for document in documents]
    meta = {"api_version": {"version": http.route.action}}

    def write(result: Any, model: str) -> Reply:
        results = [
            {"index": at, "relevance_score": score}
            | ({"document": documents[at]} if request.return_documents else {})
            for at, score in ranking_of(result, len(texts))[: request.top_n]
        ]
        return Reply(200, write_json({"id": id, "results": results, "meta": meta}))

    asked = {"function_to_apply": "sigmoid", "max_tokens_per_doc": request.max_tokens_per_doc}
    set_task_call(http, api, rerank_call(api.spec, request.model, texts, given, **asked), write)

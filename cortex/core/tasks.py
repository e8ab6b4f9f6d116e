"""Prepares the calls of routes that are for one task, such as OpenAI's and Cohere's.

A model with no code gets the request in the form of Hugging Face's inference API. A predictor gets
the request's own JSON, with its texts in a list, and returns plain vectors, scores or text.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from cortex.config.spec import ApiSpec
from cortex.core.api import Api
from cortex.core.bodies import ValueBody, bounded_json, inflated
from cortex.core.context import RawResponse
from cortex.core.http import HttpRequest, Reply, raw_reply, set_call
from cortex.lib.client.settings import Task
from cortex.lib.errors import InputError, UnknownModel, UnwritableResult
from cortex.lib.tensor.arrays import ConversionError, inferred_array
from cortex.lib.tensor.json_codec import read_json
from cortex.lib.tensor.results import ModelOutputs
from cortex.lib.tensor.signature import Array
from cortex.lib.tensor.texts import check_texts, require_few_texts
from cortex.lib.tensor.vectors import normalised, require_dimensions
from cortex.lib.wording import listing, quote

_UNIT_TOLERANCE = 1e-3


class TaskCall(Struct):
    """Holds one request, in the forms for a model and for a predictor."""

    task: Task
    model: str | None  # the name that the caller has given
    inputs: Any
    parameters: Mapping[str, Any]
    payload: Mapping[str, Any]  # for a predictor


def read_object(http: HttpRequest, spec: ApiSpec) -> dict[str, Any]:
    """Return a request's body, which must be a JSON object. Raises HTTPError."""
    given = read_json(bounded_json(inflated(http, spec), spec))
    if not isinstance(given, dict):
        raise InputError(f"expected a JSON object, got {quote(given)}")
    return given


def addressed_name(http: HttpRequest, spec: ApiSpec, apis: Sequence[Api]) -> str | None:
    """Return the "model" in a request's body. Raises HTTPError."""
    name = read_object(http, spec).get("model")
    return name if isinstance(name, str) else None


def require_limits(texts: Sequence[str], spec: ApiSpec) -> None:
    """Raise HTTPError if a request has too many texts, or one that is too long."""
    require_few_texts(len(texts), spec.limits.max_texts)
    check_texts(texts, spec.limits.max_text_length)


def set_task_call(
    http: HttpRequest, api: Api, call: TaskCall, write: Callable[[Any, str], Reply]
) -> None:
    """Prepare a call. `write` makes the reply from its result and the model's name."""
    model = _choose_model(api, call.task, call.model)
    payload = call.payload
    if not api.predictor_for(model, None).has_code:
        payload = {"inputs": call.inputs, "parameters": call.parameters}

    def serialise(result: Any) -> Reply:
        is_own_reply = type(result) is RawResponse
        return raw_reply(result) if is_own_reply else write(result, model or api.spec.name)

    set_call(http, api.spec, ValueBody(payload), serialise, model)
    http.task = call.task
    if api.spec.http.query_chooses_model:
        http.version = http.query.get("version")


def _choose_model(api: Api, task: Task, name: str | None) -> str | None:
    """Return the model of that name, or else the only one for the task. None is the API itself."""
    predictor = api.predictor()
    if predictor.model:
        return None
    names = {each.name for each in api.repository.entries()}
    if name in names:
        return name
    if predictor.has_code:
        return None
    loaded = api.models.loaded()
    fitting = [each for each in names if each not in loaded or loaded[each].task is task]
    if len(fitting) != 1:
        raise UnknownModel(f"no model {quote(name)}; for {task.value}: {listing(sorted(fitting))}")
    return fitting[0]


def vectors_of(result: Any, count: int, dimensions: int | None) -> tuple[Array, int]:
    """Return a result's vectors, and the tokens that were read, or 0 if that is not known.

    Vectors that are longer than `dimensions` are cut. If they had a length of 1, they keep it.
    """
    if type(result) is ModelOutputs:
        return result["embedding"], int(result["tokens"].sum())
    named = result if isinstance(result, Mapping) else {"embedding": result}
    vectors = _numbers(named.get("embedding"))
    if vectors is not None and vectors.ndim == count == 1:
        vectors = vectors[np.newaxis]
    if vectors is None or vectors.ndim != 2 or len(vectors) != count:
        raise _unfit(f"a vector of finite numbers for each of the {count} texts", vectors, result)
    require_dimensions(dimensions, vectors.shape[1])
    if dimensions and dimensions < vectors.shape[1]:
        were_unit = np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=_UNIT_TOLERANCE)
        vectors = vectors[:, :dimensions]
        vectors = normalised(vectors) if were_unit else vectors
    return np.ascontiguousarray(vectors), int(np.sum(named.get("tokens", 0)))


def rerank_call(
    spec: ApiSpec, model: str | None, texts: list[str], given: Mapping[str, Any], **parameters: Any
) -> TaskCall:
    """Return the call that scores each text for the "query" in a body. Raises HTTPError."""
    query = given["query"]
    require_limits(texts, spec)
    require_limits([query], spec)
    pairs = [[query, text] for text in texts]
    return TaskCall(Task.RERANKING, model, pairs, parameters, {**given, "documents": texts})


def ranking_of(result: Any, count: int) -> list[tuple[int, Any]]:
    """Return the index and the score of each text in a result, the best first."""
    scores = _numbers(result.get("score") if isinstance(result, Mapping) else result)
    if scores is None or scores.shape not in ((count,), (count, 1)):
        raise _unfit(f"a finite score for each of the {count} documents", scores, result)
    scores = scores.reshape(count)
    return [(at, scores[at]) for at in np.argsort(-scores, kind="stable").tolist()]


def _numbers(value: Any) -> Array | None:
    """Return a value as an array of floats, or None unless it holds only finite numbers."""
    try:
        array = inferred_array(value)
    except ConversionError:
        return None
    if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
        return None
    return array if array.dtype == np.float32 else array.astype(np.float64)


def _unfit(expected: str, array: Array | None, result: Any) -> UnwritableResult:
    got = f"a {type(result).__name__}" if array is None else f"the shape {list(array.shape)}"
    return UnwritableResult(f"this route needs {expected}, and the predictor returned {got}")

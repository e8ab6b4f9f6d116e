"""Provides the data that the console's page asks for: an overview, jobs and code snippets."""

from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

from cortex.config.spec import MAX_APIS
from cortex.core import predict
from cortex.core.api import Api
from cortex.core.http import JSON, HttpRequest, Reply
from cortex.core.payloads.annotations import is_image
from cortex.jobs.state.jobs import JobStore, state_root
from cortex.jobs.status import failed_rows, public_status
from cortex.lib.client.settings import Task
from cortex.lib.errors import HTTPError
from cortex.lib.storage.stores import Stores
from cortex.lib.tensor.json_codec import (
    write_json,
)
from cortex.lib.tensor.signature import Signature, example_request
from cortex.lib.wording import one_line, quote, redact
from cortex.serve.about import list_models
from cortex.serve.console.snippets import write_snippets
from cortex.serve.protocols.jobs import storage_errors

_MAX_MODELS = 100
_MAX_FAILURES = 20
_JOB_FIELDS = ("job_id", "status", "start_time", "end_time", "error", "rows")
_EXAMPLE_JOBS = {
    "batch": {"workers": 1, "item_list": {"items": [{}], "batch_size": 1}},
    "task": {"config": {}},
}

encode_error = predict.encode_error


def answer(request: HttpRequest, api: Api) -> Reply:
    """Return the data that the route's action names. Raises HTTPError."""
    data: object
    match request.route.action:
        case "overview":
            names = [x.spec.name for x in api.served if x.spec.console and api.served[1:]]
            shown = api if request.api else next(x for x in api.served if x.spec.console)
            data = _overview(shown) | {"apis": names, "has_prefix": bool(request.prefix)}
        case "snippets":
            data = write_snippets(api, request.data)
        case "jobs":
            data = _recent_jobs(api)
        case _:
            data = _failures(api, request.route.label or "")
    return Reply(200, write_json(data), JSON, [("Cache-Control", "no-store")])


def _overview(api: Api) -> dict[str, object]:
    """Return what the page shows of an API and its models."""
    spec, predictor, listed = api.spec, api.predictor(), list_models(api)
    loaded = {
        spec.public_name(name): model.signature for name, model in api.models.loaded().items()
    }
    declared, models = predictor.declared.signature, spec.predictor.models
    example = _EXAMPLE_JOBS.get(spec.kind, predictor.example())
    if example is None and declared.inputs:
        example = example_request(declared.inputs)
    return {
        "name": spec.name,
        "kind": spec.kind,
        "example": _json_text(example),
        "takes_image": is_image(predictor.annotations.payload) or _is_for_images(api),
        "can_time": spec.debug and spec.kind == "realtime",
        "can_choose": bool(spec.kind == "realtime" and models and spec.http.query_chooses_model),
        "has_single_model": bool(models and models.is_single),
        "has_predictor": predictor.has_code,
        "has_tracker": spec.tracker is not None,
        "signature": declared.described() if declared.inputs or declared.outputs else None,
        "models": [
            _describe_model(api, each, loaded.get(each["name"])) for each in listed[:_MAX_MODELS]
        ],
        "model_count": len(listed),
    }


def _is_for_images(api: Api) -> bool:
    model = api.models.loaded().get(api.predictor().model or "")
    return bool(model and model.task is Task.IMAGE_CLASSIFICATION and not api.predictor().has_code)


def _describe_model(
    api: Api, listed: dict[str, Any], signature: Signature | None
) -> dict[str, Any]:
    predictor = api.predictor()
    if predictor.repository:
        with suppress(HTTPError):
            signature = predictor.repository.describe(listed["name"], None).signature
    is_one_of_several = signature and not predictor.has_code and not predictor.model
    example = example_request(signature.inputs) if signature and is_one_of_several else None
    return listed | {
        "signature": signature and signature.described(),
        "example": _json_text(example),
    }


def _json_text(example: object) -> str | None:
    """Return an example as JSON text, since JavaScript's parser would round large integers."""
    return None if example is None else write_json(example).decode()


def _recent_jobs(api: Api) -> list[dict[str, object]]:
    """Return the status of the running and the newest jobs, without their configs."""
    store = _job_store(api)
    with storage_errors():
        jobs = filter(None, map(store.find, store.recent()))
        statuses = (public_status(job.latest()) for job in jobs)
        return [
            {key: status.get(key) for key in _JOB_FIELDS}
            | {"drift": status.get("drift", {}).get("message")}
            for status in statuses
        ]


def _failures(api: Api, id: str) -> list[dict[str, object]]:
    """Return the number and the error of a job's first failed rows, without their inputs."""
    store = _job_store(api)
    with storage_errors():
        if (job := store.find(id)) is None:
            raise HTTPError(404, f"there is no job {quote(id)}")
        first = islice(failed_rows(job), _MAX_FAILURES)
        return [{"row": x["row"], "error": one_line(redact(x["error"]))} for x in first]


@lru_cache(maxsize=MAX_APIS)  # the page polls, and a store keeps its clients and the jobs' progress
def _job_store(api: Api) -> JobStore:
    if api.state_dir is None:
        raise HTTPError(404, "not found; the server has no state folder")
    return JobStore(Stores(), state_root(api.spec, api.state_dir), api.state_dir)

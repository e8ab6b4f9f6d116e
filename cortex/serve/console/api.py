"""Provides the data that the console's page asks for: an overview, jobs and code snippets."""

import json
import shlex
import urllib.parse
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from cortex.config import plugins
from cortex.config.spec import MAX_APIS
from cortex.core import predict
from cortex.core.api import Api
from cortex.core.http import JSON, HttpRequest, Reply, body_too_large
from cortex.core.open_inference import BY_TYPE, JSON_CELLS
from cortex.core.payloads.annotations import is_image
from cortex.jobs.state.jobs import JobStore, state_root
from cortex.jobs.status import failed_rows, public_status
from cortex.lib.client.settings import Task
from cortex.lib.errors import HTTPError, InputError
from cortex.lib.storage.stores import Stores
from cortex.lib.tensor.arrays import ANY, ConversionError, inferred_array
from cortex.lib.tensor.json_codec import (
    RawJson,
    exact_numbers,
    read_json,
    text_or_base64,
    write_json,
)
from cortex.lib.tensor.signature import Array, Signature, TensorType, example_request
from cortex.lib.wording import one_line, quote, redact
from cortex.serve.about import list_models
from cortex.serve.protocols.jobs import storage_errors

_MAX_MODELS = 100
_MAX_FAILURES = 20
_MAX_DRAFT_BYTES = 256 * 1024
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
            data = _snippets(api, request.data)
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
        return [{key: status.get(key) for key in _JOB_FIELDS} for status in statuses]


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


class DraftFile(Struct, frozen=True):
    """Describes the file that the user has chosen to send."""

    name: str
    type: str
    field: str | None = None  # the form field that carries it, if it is sent in a form


class Draft(Struct, frozen=True):
    """Holds the request that is in the page's editor."""

    url: str  # the server's base URL, as the browser sees it
    needs_key: bool = False
    body: str = ""
    file: DraftFile | None = None
    model: str | None = None
    version: str | None = None

    @property
    def query(self) -> str:
        """Return the query string that chooses the model and the version."""
        chosen = {k: x for k, x in (("model", self.model), ("version", self.version)) if x}
        return f"?{urllib.parse.urlencode(chosen)}" if chosen else ""


def _snippets(api: Api, data: bytes) -> dict[str, str]:
    """Return code that sends a `Draft` with curl, Python and each protocol. Raises HTTPError."""
    if len(data) > _MAX_DRAFT_BYTES:
        raise body_too_large(_MAX_DRAFT_BYTES)
    try:
        draft = msgspec.json.decode(data, type=Draft)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"expected what the console sends: {error}") from None
    url = f"{draft.url}/predict{draft.query}"
    written = {"curl": _curl(draft, url, draft.body, draft.file), "Python": _python(draft, url)}
    if api.spec.kind != "realtime" or api.spec.protocols.predict != "cortex":
        return written
    writers = {"TF Serving": _tf_serving, "V2": _v2}
    writers |= {
        name: partial(_wrapped_json, *each) for name, each in plugins.JSON_ENDPOINTS.items()
    }
    for name, write in writers.items():
        try:
            path, body = write(api, draft, read_json(draft.body.encode()))
            written[name] = _curl(draft, draft.url + path, write_json(body).decode(), None)
        except (HTTPError, ConversionError) as error:
            problem = error.problem if isinstance(error, ConversionError) else error.message
            written[name] = f"# This request has no form in {name}'s protocol: {problem!a}"
    return written


def _curl(draft: Draft, url: str, body: str, file: DraftFile | None) -> str:
    lines = [shlex.join(["curl", url])]
    if draft.needs_key:
        lines.append('-H "Authorization: Bearer $API_KEY"')
    if file and file.field:
        name = file.name.replace("\\", "\\\\").replace('"', '\\"')
        lines.append(shlex.join(["-F", f'{file.field}=@"{name}"']))
    else:
        lines.append(shlex.join(["-H", f"Content-Type: {file.type if file else JSON}"]))
        lines.append(
            shlex.join(["--data-binary", f"@./{file.name}"] if file else ["--data-raw", body])
        )
    return " \\\n  ".join(lines)


def _python(draft: Draft, url: str) -> str:
    headers = ['"Authorization": "Bearer " + os.environ["API_KEY"]'] if draft.needs_key else []
    if (file := draft.file) and file.field:
        sent = f'files={{{_literal(file.field)}: open({_literal(file.name)}, "rb")}}'
    elif file:
        sent = f'data=open({_literal(file.name)}, "rb")'
        headers.append(f'"Content-Type": {_literal(file.type)}')
    else:
        try:
            sent = f"json={_literal(json.loads(draft.body))}"
        except (ValueError, RecursionError):
            sent = f"data={draft.body.encode()!r}"
            headers.append(f'"Content-Type": "{JSON}"')
    arguments = [_literal(url), sent]
    if headers:
        arguments.append(f"headers={{{', '.join(headers)}}}")
    imports = "import os\n\nimport requests\n" if draft.needs_key else "import requests\n"
    call = "".join(f"    {each},\n" for each in arguments)
    return (
        f"{imports}\nreply = requests.post(\n{call})\nreply.raise_for_status()\nprint(reply.text)"
    )


def _literal(value: Any) -> str:
    """Return a JSON value as Python code. NaN, which `requests` refuses, raises ValueError."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(x)}" for k, x in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if value is None or isinstance(value, bool) or not str(value).isprintable():
        return ascii(value)
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _tf_serving(api: Api, draft: Draft, payload: Any) -> tuple[str, object]:
    inputs = {name: _json_values(name, x) for name, (_, x) in _tensors(api, draft, payload).items()}
    return f"/v1/models/{_model_path(api, draft)}:predict", {"inputs": inputs.get("", inputs)}


def _v2(api: Api, draft: Draft, payload: Any) -> tuple[str, object]:
    inputs, predictor = [], api.predictor()
    for name, (kind, array) in _tensors(api, draft, payload).items():
        if not name and len(declared := predictor.declared.signature.inputs) == 1:
            name = declared[0].name
        elif not name and not is_image(predictor.annotations.payload):
            raise InputError("every input has a name there; send an object")
        if kind not in BY_TYPE or (array.size and isinstance(array.flat[0], bytes)):
            raise InputError(f"its JSON cannot carry {name}; use gRPC")
        about: dict[str, object] = {
            "name": name or "image",
            "datatype": BY_TYPE[kind].name,
            "shape": array.shape,
        }
        cells = array.ravel()
        if cells.dtype == object and any(isinstance(cell, list | dict) for cell in cells):
            cells = np.array([write_json(cell).decode() for cell in cells], object)
            about["parameters"] = {"content_type": JSON_CELLS}
        inputs.append(about | {"data": _json_values(name, cells)})
    return f"/v2/models/{_model_path(api, draft)}/infer", {"inputs": inputs}


def _wrapped_json(path: str, key: str, api: Api, draft: Draft, payload: Any) -> tuple[str, object]:
    compact = json.dumps(payload, separators=(",", ":"))  # unlike write_json, this keeps NaN
    return path + draft.query, {key: RawJson(compact)}


def _model_path(api: Api, draft: Draft) -> str:
    escape = partial(urllib.parse.quote, safe="")
    version = f"/versions/{escape(draft.version)}" if draft.version else ""
    return escape(draft.model or api.spec.name) + version


def _tensors(api: Api, draft: Draft, payload: Any) -> dict[str, tuple[str, Array]]:
    """Return a payload's tensors by name ("" if it has none), each with the name of its type.

    The types are the model's if it has no code, and are otherwise inferred from the values.
    """
    predictor = api.predictor()
    if not predictor.has_code:
        if (model := api.models.loaded().get(predictor.model or draft.model or "")) is None:
            raise InputError("send it once, so that its model is loaded")
        arrays, fields = model.binder.bind(payload).values, model.signature.inputs
        if not all(isinstance(x.type, TensorType) for x in fields if x.name in arrays):
            raise InputError("the model takes more than tensors")
        return {x.name: _typed_tensor(x.type, arrays[x.name]) for x in fields if x.name in arrays}
    if isinstance(payload, list) and payload and all(isinstance(x, Mapping) for x in payload):
        payload = {name: [row.get(name) for row in payload] for name in payload[0]}
    named = payload if isinstance(payload, Mapping) else {"": payload}
    arrays = {name: inferred_array(value) for name, value in named.items()}
    return {k: ("string" if x.dtype == object else x.dtype.name, x) for k, x in arrays.items()}


def _typed_tensor(kind: Any, array: Array) -> tuple[str, Array]:
    """Return an input's array with the name of its type. A tensor of strings may hold any cell."""
    return "string" if kind.dtype is ANY else kind.name, array


def _json_values(name: str, array: Array) -> object:
    if array.dtype != object:
        return exact_numbers(array)
    has_bytes = bytes in map(type, array.flat)
    return (text_or_base64(name, array) if has_bytes else array).tolist()

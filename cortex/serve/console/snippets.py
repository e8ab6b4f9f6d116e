"""Writes the request in the console's editor as code, for curl, Python and each protocol."""

import json
import shlex
import urllib.parse
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cortex.config import plugins
from cortex.core.api import Api
from cortex.core.http import JSON, body_too_large
from cortex.core.open_inference import BY_TYPE, JSON_CELLS
from cortex.core.payloads.annotations import is_image
from cortex.lib.errors import HTTPError, InputError
from cortex.lib.tensor.arrays import ANY, ConversionError, inferred_array
from cortex.lib.tensor.json_codec import (
    RawJson,
    exact_numbers,
    read_json,
    text_or_base64,
    write_json,
)
from cortex.lib.tensor.signature import Array, TensorType

_MAX_DRAFT_BYTES = 256 * 1024
_SAVE_IT = "# First save the request as {}, with the button above.\n"


class DraftFile(Struct, frozen=True):
    """Describes the file that the user has chosen to send."""

    name: str
    type: str
    field: str | None = None  # the form field that carries it, if it is sent in a form
    is_editors: bool = False  # It is the editor's text, which is too long for a snippet.


class Draft(Struct, frozen=True):
    """Holds the request that is in the page's editor."""

    url: str  # the server's base URL, as the browser sees it
    needs_key: bool = False
    body: str = ""
    file: DraftFile | None = None
    model: str | None = None
    version: str | None = None
    streams: bool = False  # The last reply was a stream.

    @property
    def query(self) -> str:
        """Return the query string that chooses the model and the version."""
        chosen = {k: x for k, x in (("model", self.model), ("version", self.version)) if x}
        return f"?{urllib.parse.urlencode(chosen)}" if chosen else ""


def write_snippets(api: Api, data: bytes) -> dict[str, str]:
    """Return code that sends a `Draft` with curl, Python and each protocol. Raises HTTPError."""
    if len(data) > _MAX_DRAFT_BYTES:
        raise body_too_large(_MAX_DRAFT_BYTES)
    try:
        draft = msgspec.json.decode(data, type=Draft)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"expected what the console sends: {error}") from None
    url = f"{draft.url}/predict{draft.query}"
    is_realtime, file = api.spec.kind == "realtime", draft.file
    draft = replace(
        draft, streams=draft.streams or (is_realtime and api.predictor().annotations.is_stream)
    )
    written = {"curl": _curl(draft, url, draft.body, file), "Python": _python(draft, url)}
    if file and file.is_editors:
        return {name: _SAVE_IT.format(file.name) + code for name, code in written.items()}
    # The other protocols' routes take only JSON that is written for them, and do not stream.
    if file or draft.streams or not is_realtime or api.spec.protocols.predict != "cortex":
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
    lines = [shlex.join(["curl", *["--no-buffer"] * draft.streams, url])]
    if draft.needs_key:
        lines.append('-H "Authorization: Bearer $API_KEY"')
    if file and file.field:
        name = file.name.replace("\\", "\\\\").replace('"', '\\"')
        lines.append(shlex.join(["-F", f'{file.field}=@"{name}";type={file.type}']))
    else:
        lines.append(shlex.join(["-H", f"Content-Type: {file.type if file else JSON}"]))
        lines.append(
            shlex.join(["--data-binary", f"@./{file.name}"] if file else ["--data-raw", body])
        )
    return " \\\n  ".join(lines)


def _python(draft: Draft, url: str) -> str:
    headers = ['"Authorization": "Bearer " + os.environ["API_KEY"]'] if draft.needs_key else []
    if (file := draft.file) and file.field:
        name = _literal(file.name)
        sent = (
            f'files={{{_literal(file.field)}: ({name}, open({name}, "rb"), {_literal(file.type)})}}'
        )
    elif file:
        sent = f'data=open({_literal(file.name)}, "rb")'
        headers.append(f'"Content-Type": {_literal(file.type)}')
    else:
        try:
            sent = f"json={_literal(json.loads(draft.body))}"
        except (ValueError, RecursionError):
            sent = f"data={draft.body.encode()!r}"
            headers.append(f'"Content-Type": "{JSON}"')
    arguments = [_literal(url), sent, *["stream=True"] * draft.streams]
    if headers:
        arguments.append(f"headers={{{', '.join(headers)}}}")
    imports = "import os\n\nimport requests\n" if draft.needs_key else "import requests\n"
    call = "".join(f"    {each},\n" for each in arguments)
    end = "print(reply.text)"
    if draft.streams:
        end = "for line in reply.iter_lines(chunk_size=None):\n    print(line.decode())"
    return f"{imports}\nreply = requests.post(\n{call})\nreply.raise_for_status()\n{end}"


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

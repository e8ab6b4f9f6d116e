"""Translates `POST /v1/audio/transcriptions`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from cortex.config.spec import ApiSpec
from cortex.core.api import Api
from cortex.core.bodies import HttpBody, Upload, count_inflated
from cortex.core.http import HttpRequest, Reply
from cortex.core.tasks import TaskCall, set_task_call
from cortex.lib.client.settings import Task
from cortex.lib.errors import InputError, UnwritableResult
from cortex.lib.mappings import MultiValues
from cortex.lib.tensor.json_codec import write_json
from cortex.lib.tensor.parameters import read_parameters
from cortex.lib.tensor.results import ModelOutputs

_NEUTRAL = {"stream": "false", "prompt": ""}


class TranscriptionRequest(Struct):
    """Holds the fields of a request's form, except its file."""

    model: str | None = None
    language: str | None = None
    response_format: Literal["json", "text"] = "json"
    temperature: Literal["0", "0.0"] = "0"


def addressed_name(http: HttpRequest, spec: ApiSpec, apis: Sequence[Api]) -> str | None:
    """Return the form's "model". Raises HTTPError."""
    form = HttpBody(http.data, http.headers, spec).payload()
    name = form.get("model") if isinstance(form, MultiValues) else None
    return name if isinstance(name, str) else None


def decode(http: HttpRequest, api: Api) -> None:
    """Prepare a call that writes down the speech in the uploaded file."""
    body = HttpBody(http.data, http.headers, api.spec)
    count_inflated(http, body.raw)
    form = body.payload()
    fields = dict(form) if isinstance(form, MultiValues) else {}
    if not isinstance(upload := fields.pop("file", None), Upload):
        raise InputError('expected a multipart form with the audio in its field "file"')
    request, audio = read_parameters(fields, TranscriptionRequest, _NEUTRAL), upload.file.getvalue()

    def write(result: Any, model: str) -> Reply:
        result = result["text"][0] if type(result) is ModelOutputs else result
        text = result.get("text") if isinstance(result, Mapping) else result
        if not isinstance(text, str):
            raise UnwritableResult('this route needs a text, or an object with one in "text"')
        text = text.strip()  # Whisper starts with a space
        if request.response_format == "text":
            return Reply(200, f"{text}\n".encode(errors="replace"), "text/plain; charset=utf-8")
        return Reply(200, write_json({"text": text}))

    parameters, payload = {"language": request.language}, fields | {"file": audio}
    call = TaskCall(Task.TRANSCRIPTION, request.model, audio, parameters, payload)
    set_task_call(http, api, call, write)

"""Gives a job's rows to a Seldon class as the messages that its `/predict` takes."""

from functools import partial
from typing import Any

from cortex.compat.seldon.json_codec import JsonReader, write_message
from cortex.compat.seldon.messages import Envelope, Whole
from cortex.compat.seldon.settings import SeldonSettings
from cortex.config.spec import ApiSpec
from cortex.core.context import PREDICT, Native, RequestContext
from cortex.lib.errors import HTTPError, InputError
from cortex.lib.tensor.json_codec import read_json, write_json
from cortex.lib.wording import one_line


def row_request(plain: RequestContext, is_table_row: bool, spec: ApiSpec) -> RequestContext:
    """Return a row's request as a message. A table's row is an `ndarray` of one row."""
    settings = spec.predictor.convention
    assert isinstance(settings, SeldonSettings)
    if spec.protocols.predict != "seldon":
        return plain
    try:
        given = plain.body.payload()
    except InputError:
        return plain  # which fails in the same way
    if is_table_row and isinstance(given, dict):
        given = {"data": {"names": list(given), "ndarray": [list(given.values())]}}
    elif is_table_row:
        given = {"data": {"ndarray": [given]}}
    reader = JsonReader(spec.limits, keeps_base64=settings.is_old)
    body = Envelope("rest", given, partial(reader.read, PREDICT, given))
    return RequestContext(body=body, id=plain.id, serialise=_write_reply)


def _write_reply(value: Any) -> bytes:
    assert type(value) is Native
    text = write_message(message := value.message)
    if isinstance(message, Whole) and message.status >= 400:
        raise HTTPError(message.status, one_line(text.decode()))
    return write_json(read_json(text))  # as strict JSON, with no NaN

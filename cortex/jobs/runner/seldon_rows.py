"""Puts rows to a Seldon class as the messages that its `/predict` takes."""

from functools import partial
from typing import Any

from cortex.compat.seldon.json_codec import JsonReader, write_message
from cortex.compat.seldon.messages import Envelope, Whole
from cortex.compat.seldon.settings import SeldonSettings
from cortex.config.spec import ApiSpec
from cortex.core.context import PREDICT, Native, RequestContext
from cortex.jobs.inputs.rows import Rows, TableRows
from cortex.lib.errors import HTTPError, InputError
from cortex.lib.tensor.json_codec import read_json, write_json
from cortex.lib.wording import one_line


def as_message(plain: RequestContext, rows: Rows, spec: ApiSpec) -> RequestContext:
    """A table's row is an `ndarray` of one row, with the columns for `names`."""
    settings = spec.predictor.convention
    assert isinstance(settings, SeldonSettings)
    try:
        given = plain.body.payload()
    except InputError:
        return plain  # which fails in the same way
    if isinstance(rows, TableRows) and isinstance(given, dict):
        given = {"data": {"names": list(given), "ndarray": [list(given.values())]}}
    elif isinstance(rows, TableRows):
        given = {"data": {"ndarray": [given]}}
    reader = JsonReader(spec.limits, keeps_base64=settings.is_old)
    body = Envelope("rest", given, partial(reader.read, PREDICT, given))
    return RequestContext(body=body, id=plain.id, serialise=_written)


def _written(value: Any) -> bytes:
    assert type(value) is Native
    text = write_message(message := value.message)
    if isinstance(message, Whole) and message.status >= 400:
        raise HTTPError(message.status, one_line(text.decode()))
    return write_json(read_json(text))  # which has no bare NaN

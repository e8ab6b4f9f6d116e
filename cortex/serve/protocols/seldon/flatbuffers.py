"""Translates FlatBuffers frames."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from cortex.core.api import Api
from cortex.lib.errors import HTTPError, UnwritableResult
from cortex.lib.tensor.results import to_tensors
from cortex.lib.tensor.signature import Array
from cortex.lib.wire.seldon import Envelope, Message
from cortex.lib.wire.seldon_replies import as_doubles
from cortex.serve.protocols.seldon import plane
from cortex.serve.protocols.seldon.frames import read_request, write_result
from cortex.serve.protocols.seldon.paths import failure_frame
from cortex.serve.request import HttpRequest, Reply


def decode(http: HttpRequest, api: Api) -> Reply | None:
    envelope = Envelope("flatbuffers", http.data, partial(read_request, http.data, api.spec.limits))
    return plane.decode(http, api, envelope, _write, plane.Chosen())


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    return plane.explained(error, api, failure_frame)


def _write(message: Message) -> Reply:
    if isinstance(message.value, Mapping):
        return Reply(200, write_result(*_side_by_side(message.value)))
    if not message.has_array or message.value.dtype.kind in "OUS":
        raise UnwritableResult("the result is not of numbers, and FlatBuffers carries nothing else")
    return Reply(200, write_result(as_doubles(message.value), message.names or ()))


def _side_by_side(outputs: Mapping[str, Any]) -> tuple[Array, list[str]]:
    """A reply has room for one tensor. Outputs of text are left out."""
    arrays = {x.name: np.atleast_1d(x.array) for x in to_tensors(outputs) if x.type != "string"}
    if len({len(each) for each in arrays.values()}) != 1:
        raise UnwritableResult(
            "FlatBuffers carries one table of numbers, and the outputs do not make one"
        )
    columns, names = [], []
    for name, array in arrays.items():
        width = math.prod(array.shape[1:])
        columns.append(as_doubles(array).reshape(len(array), width))
        names += [name] if width == 1 else [f"{name}:{at}" for at in range(width)]
    return np.hstack(columns), names

"""Outputs as Cortex gave them: flat lists, in protobuf's JSON form."""

import base64
from typing import Any

import numpy as np
import orjson

from cortex.lib.tensor.json_codec import write_json
from cortex.lib.tensor.signature import Array


def flat_list(array: Array) -> list[Any]:
    values = array.ravel()
    if values.dtype.kind == "O":
        return [base64.b64encode(value).decode() for value in values]
    if values.dtype.kind == "c":
        values = values.view(values.real.dtype)
    if values.dtype.kind != "f":
        return list(map(str, values.tolist()) if values.itemsize == 8 else values.tolist())
    numbers: list[Any] = orjson.loads(write_json(values))  # through text, so that 0.1 stays 0.1
    for at in np.flatnonzero(~np.isfinite(values)):
        numbers[at] = "NaN" if np.isnan(values[at]) else "-" * bool(values[at] < 0) + "Infinity"
    return numbers

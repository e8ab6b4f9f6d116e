"""Joins requests' inputs along their first axis, and splits the outputs again."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cortex.lib.tensor.row_axis import has_rows_first
from cortex.lib.tensor.signature import Signature, TensorType
from cortex.lib.wording import quote

Inputs = Mapping[str, Any]
Outputs = list[Any]
# Each input's name, type and shape after the first axis.
Layout = tuple[tuple[str, Any, tuple[int, ...]], ...]


class NotByRow(Exception):
    """The outputs of a batch do not have a row for each row of its inputs."""


def row_inputs(signature: Signature) -> frozenset[str]:
    """Those whose first axis may have any length."""
    return frozenset(
        field.name
        for field in signature.inputs
        if isinstance(kind := field.type, TensorType)
        and (kind.shape is None or (kind.shape and not isinstance(kind.shape[0], int)))
    )


def layout_of(inputs: Inputs, by_row: frozenset[str]) -> tuple[Layout, int]:
    """And the number of rows, which is 0 if the inputs have no first axis in common."""
    layout: list[tuple[str, Any, tuple[int, ...]]] = []
    rows = 0
    for name, array in inputs.items():
        if name not in by_row or not (shape := array.shape) or (layout and shape[0] != rows):
            return (), 0
        rows = shape[0]
        layout.append((name, array.dtype, shape[1:]))
    return tuple(layout), rows


def join(requests: Sequence[Inputs]) -> Inputs:
    return {name: np.concatenate([each[name] for each in requests]) for name in requests[0]}


def require_rows(outputs: Outputs, signature: Signature, count: int) -> None:
    """Raise NotByRow unless every output has that many rows, on its first axis."""
    for field, value in zip(signature.outputs, outputs, strict=True):
        if not has_rows_first(field.name, value, signature, count):
            raise NotByRow(f"the output {quote(field.name)} has no row for each row of input")


def split(outputs: Outputs, counts: Sequence[int], signature: Signature) -> list[Outputs]:
    """Return a copy of each request's rows of a batch's outputs, or raise NotByRow."""
    require_rows(outputs, signature, sum(counts))
    parts, start = [], 0
    for count in counts:
        end = start + count
        parts.append([value[start:end].copy() for value in outputs])
        start = end
    return parts

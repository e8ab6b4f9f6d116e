"""Joins requests' inputs along their first axis, and splits the outputs again."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate, pairwise
from time import perf_counter
from typing import Any

import numpy as np

from cortex.lib.client.context import current_context
from cortex.lib.client.versions import ModelVersion
from cortex.lib.log import logger
from cortex.lib.tensor.row_axis import has_rows_first
from cortex.lib.tensor.signature import Signature, TensorType
from cortex.lib.wording import quote

Inputs = Mapping[str, Any]
Outputs = list[Any]

MAX_BATCH_BYTES = 32 * 1024**2


class RunAlone(Exception):
    """The requests of a batch have to be run one by one."""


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


def batch_key(version: ModelVersion, inputs: Inputs, most: int) -> tuple[Hashable | None, int]:
    """Return what inputs must share to be joined, or None, and how much of a batch these take up.

    That is their rows, or more if so many bytes would fill a batch of `most` rows sooner.
    """
    key: tuple[object, ...] = (version,)
    rows = size = 0
    for name, array in inputs.items():
        if name not in version.row_inputs or not (shape := array.shape) or not shape[0]:
            return None, 1
        if rows and shape[0] != rows:
            return None, 1
        rows, size = shape[0], size + array.nbytes
        key += (name, array.dtype, shape[1:])
    return (key, max(rows, -(-size * most // MAX_BATCH_BYTES))) if rows else (None, 1)


def run_rows(version: ModelVersion, requests: Sequence[Inputs]) -> list[Outputs]:
    """Run a model once on inputs that have one batch key, and return each one's outputs.

    Raises RunAlone, or whatever the model raises.
    """
    context, names = current_context(), list(requests[0])
    if not version.row_inputs:
        raise RunAlone
    joined = {name: np.concatenate([each[name] for each in requests]) for name in names}
    started = perf_counter()
    outputs = version.model.run(joined)
    context.timings.model += perf_counter() - started
    if context.overruled:  # TF Serving has answered with another version, which each must report.
        raise RunAlone
    ends = list(accumulate([len(each[names[0]]) for each in requests], initial=0))
    try:
        require_rows(outputs, version.model.signature, ends[-1])
    except NotByRow as reason:
        version.row_inputs = frozenset()
        logger.warning("batching is off for %s: %s", label(version), reason)
        raise RunAlone from None
    context.used.add(version)
    return [[value[start:end].copy() for value in outputs] for start, end in pairwise(ends)]


def require_rows(outputs: Outputs, signature: Signature, count: int) -> None:
    """Raise NotByRow unless every output has that many rows, on its first axis."""
    for field, value in zip(signature.outputs, outputs, strict=True):
        if not has_rows_first(field.name, value, signature, count):
            raise NotByRow(f"the output {quote(field.name)} has no row for each row of input")


def label(version: ModelVersion) -> str:
    """Name a version in the log."""
    return f"{quote(version.name)}, version {version.version}"

"""Joins requests' inputs along their first axis, and splits the outputs again."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate, pairwise
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from cortex.config.spec import BatchingSpec
from cortex.lib.errors import InputError, Superseded
from cortex.lib.log import logger
from cortex.lib.tensor.binding import Feed
from cortex.lib.tensor.results import has_rows_first
from cortex.lib.tensor.signature import Signature, TensorType
from cortex.lib.wording import quote
from cortex.models.context import ModelContext, current_context
from cortex.models.version import Catalogue, ModelVersion, Runnable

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


# Decides whether a model's requests may run together, in the server and in jobs alike.

_WAY_OUT = "if no row can affect another's answer, set `batching: on` or pass --batching on"


def why_unbatched(model: Runnable, spec: BatchingSpec) -> str | None:
    """Return why the model's requests must run one by one, or None if they may be batched."""
    by_row = row_inputs(model.signature)
    for field in model.signature.inputs:
        if field.required and field.name not in by_row:
            return f"the input {quote(field.name)} has no open first axis"
    if not spec.is_auto:  # The owner has said that its rows are independent.
        return None
    optional = (
        f"the input {quote(x.name)} is optional" for x in model.signature.inputs if not x.required
    )
    obstacle = model.batching_obstacle or next(optional, None)
    return obstacle and f"{obstacle}; {_WAY_OUT}"


def decide_batching(version: ModelVersion, spec: BatchingSpec | None) -> None:
    """Mark a version that has just been loaded as batched, or log why it is not."""
    if spec and version.loaded:
        if reason := why_unbatched(version.loaded, spec):
            logger.info("batching is off for %s: %s", label(version), reason)
        else:
            version.row_inputs = row_inputs(version.loaded.signature)


# Runs a model for one request, times the run, and shows it to a caller that asks for debug.

A = TypeVar("A")
T = TypeVar("T")

# How often one use of a model starts again because TF Serving has moved to another version.
MAX_SUCCESSORS = 3


def using_model(
    catalogue: Catalogue,
    name: str,
    version: str,
    context: ModelContext,
    use: Callable[[ModelVersion, A], T],
    argument: A,
) -> T:
    """`use` is repeated, with the new signature, if the version turns out to have changed."""
    leased = context.leases.get((name, version)) or context.lease(catalogue, name, version)
    successors = 0
    while True:
        try:
            result = use(leased, argument)
        except (InputError, Superseded) as error:
            successors += 1
            versions = catalogue.models.get(name) if successors <= MAX_SUCCESSORS else None
            newer = versions.successor(leased, error) if versions else None
            if newer is None:
                raise
            leased = context.renew(version, newer)
        else:
            context.used.add(context.overruled.pop(leased.loaded, leased))
            return result


def run_model(
    version: ModelVersion, feed: Feed, context: ModelContext, model: Runnable | None = None
) -> list[Any]:
    """Inside `using_model`. As `model` the version may run under another signature, alone."""
    inputs, model, outputs = feed.values, model or version.model, None
    is_usual = model is version.loaded
    if context.debug:
        context.show("model input", inputs)
    if context.watches and is_usual:
        context.mirror(version, inputs)
    if is_usual and context.batcher is not None:
        outputs = context.batcher.run_in_batch(version, inputs, context)
    if outputs is None:
        started = perf_counter()
        try:
            outputs = model.run(inputs)
        finally:
            context.timings.model += (seconds := perf_counter() - started)
        version.pace = min(seconds, 1.05 * version.pace)  # a slow run may have waited for the GIL
    if context.debug:
        show_outputs(model, outputs, context)
    return outputs


def show_outputs(model: Runnable, outputs: list[Any], context: ModelContext) -> None:
    """Log a model's outputs by name, for a request that has asked for `debug`."""
    names = (field.name for field in model.signature.outputs)
    context.show("model output", dict(zip(names, outputs, strict=True)))

"""Runs a model for one request, times the run, and shows it to a caller that asks for debug."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from cortex.lib.client.context import ModelContext
from cortex.lib.client.versions import Catalogue, ModelVersion, Runnable
from cortex.lib.errors import InputError, Superseded
from cortex.lib.tensor.binding import Feed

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

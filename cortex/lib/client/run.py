"""The one place where a model is run, so that every run is timed and can be shown."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from cortex.lib.context import CallContext
from cortex.lib.errors import InputError, Superseded
from cortex.lib.model.catalogue import Catalogue, Runnable
from cortex.lib.tensor.binding import Feed

T = TypeVar("T")

# How often one use of a model starts again because TF Serving has moved to another version.
MAX_SUCCESSORS = 3


def using_model(
    catalogue: Catalogue,
    name: str,
    version: str,
    context: CallContext,
    use: Callable[[Runnable], T],
) -> T:
    """`use` is repeated, with the new signature, if the version turns out to have changed."""
    leased, successors = context.lease(catalogue, name, version), 0
    while True:
        context.ran_on = leased
        try:
            result = use(leased.model)
        except (InputError, Superseded) as error:
            successors += 1
            newer = catalogue.successor(leased, error) if successors <= MAX_SUCCESSORS else None
            if newer is None:
                raise
            leased = context.renew(version, newer)
        else:
            context.used.add(context.ran_on)
            return result


def run_model(model: Runnable, feed: Feed, context: CallContext) -> list[Any]:
    context.show("model input", feed.values)
    started = perf_counter()
    try:
        outputs = model.run(feed.values)
    finally:
        context.timings.model += perf_counter() - started
    if context.debug:
        names = (field.name for field in model.signature.outputs)
        context.show("model output", dict(zip(names, outputs, strict=True)))
    return outputs

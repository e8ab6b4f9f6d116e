"""The one place where a model is run, so that every run is timed and can be shown."""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, TypeVar

from cortex.lib.context import CallContext
from cortex.lib.crew import let_another_work
from cortex.lib.errors import InputError, Superseded
from cortex.lib.model.catalogue import Catalogue, Runnable
from cortex.lib.tensor.binding import Feed

T = TypeVar("T")

# How often one use of a model starts again because TF Serving has moved to another version.
MAX_SUCCESSORS = 3
_QUICK_SECONDS = 0.0002  # a run this short is over before another thread could be woken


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
    """Inside `using_model`."""
    inputs = feed.values
    if context.debug:
        context.show("model input", inputs)
    if context.batchers is None:
        outputs = _run_alone(model, inputs, context)
    else:
        outputs = context.batchers.run(inputs, context, lambda: _run_alone(model, inputs, context))
    if context.debug:
        names = (field.name for field in model.signature.outputs)
        context.show("model output", dict(zip(names, outputs, strict=True)))
    return outputs


def _run_alone(model: Runnable, inputs: Mapping[str, Any], context: CallContext) -> list[Any]:
    version = context.ran_on
    assert version is not None
    if version.pace > _QUICK_SECONDS:
        let_another_work()
    started = perf_counter()
    try:
        return model.run(inputs)
    finally:
        context.timings.model += (seconds := perf_counter() - started)
        version.pace = min(seconds, 1.05 * version.pace)  # a slow run may have waited for the GIL

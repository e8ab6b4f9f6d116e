"""The one place where a model is run, so that every run is timed and can be shown."""

from time import perf_counter
from typing import Any

from cortex.lib.context import CallContext
from cortex.lib.model.catalogue import Runnable
from cortex.lib.tensor.binding import Feed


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

"""Runs a model version for a request, alone or in a batch, and gives the clients their versions."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from cortex.config.predictor_spec import ModelsSpec
from cortex.config.spec import BatchingSpec
from cortex.lib.client.clients import Shaper, too_early_error
from cortex.lib.client.model import Model, NotByRow, require_rows, row_inputs, why_unbatched
from cortex.lib.errors import InputError, Superseded, UnknownModel
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.tensor.binding import PARAMS, Feed
from cortex.lib.wording import listing, quote
from cortex.models.context import ModelContext, ModelLookup, current_context
from cortex.models.version import NOT_LOADED, ModelVersion

A = TypeVar("A")
T = TypeVar("T")
Inputs = Mapping[str, Any]

MAX_BATCH_BYTES = 32 * 1024**2
# How often one use of a model starts again because TF Serving has moved to another version.
MAX_SUCCESSORS = 3


class RunAlone(Exception):
    """The requests of a batch have to be run one by one."""


def using_model(
    registry: ModelLookup,
    name: str,
    version: str,
    context: ModelContext,
    use: Callable[[ModelVersion, A], T],
    argument: A,
) -> T:
    """Lease a version, and return `use(version, argument)`.

    If TF Serving turns out to have changed the version, `use` is called again with the new one.
    """
    leased = context.acquired.get((name, version)) or context.acquire(registry, name, version)
    successors = 0
    while True:
        try:
            result = use(leased, argument)
        except (InputError, Superseded) as error:
            successors += 1
            versions = registry.models.get(name) if successors <= MAX_SUCCESSORS else None
            newer = versions.successor(leased, error) if versions else None
            if newer is None:
                raise
            leased = context.acquired[name, version] = newer
        else:
            context.used.add(context.answered_by.pop(leased.loaded, leased))
            return result


def run_model(
    version: ModelVersion, feed: Feed, context: ModelContext, model: Model | None = None
) -> list[Any]:
    """Run a version for one request, and time it. Call this inside `using_model`.

    `model` is the version under another signature, if the caller has named one. It runs alone.
    """
    inputs, model, outputs = feed.values, model or version.model, None
    has_usual_signature = model is version.loaded
    if context.debug:
        context.show("model input", inputs)
    if context.rollout_samples and has_usual_signature:
        context.mirror(version, inputs)
    if has_usual_signature and context.batcher is not None:
        outputs = context.batcher.run_in_batch(version, inputs, context)
    if outputs is None:
        started = perf_counter()
        try:
            outputs = model.run_by_column(inputs) if context.by_column else model.run(inputs)
        finally:
            context.timings.model += (seconds := perf_counter() - started)
        # It rises only slowly, because a slow run may have waited for the GIL.
        version.recent_latency = min(seconds, 1.05 * version.recent_latency)
    if context.debug:
        show_outputs(model, outputs, context)
    return outputs


def show_outputs(model: Model, outputs: list[Any], context: ModelContext) -> None:
    """Log a model's outputs by name, for a request that has asked for `debug`."""
    names = (field.name for field in model.signature.outputs)
    context.show("model output", dict(zip(names, outputs, strict=True)))


def decide_batching(version: ModelVersion, spec: BatchingSpec | None) -> None:
    """Mark a version that has just been loaded as batched, or log why it is not."""
    if spec and version.loaded:
        if reason := why_unbatched(version.loaded, needs_proof=spec.is_auto):
            logger.info("batching is off for %s: %s", _label(version), reason)
        else:
            version.row_inputs = row_inputs(version.loaded.signature)


def batch_key(version: ModelVersion, inputs: Inputs, max_rows: int) -> tuple[Hashable | None, int]:
    """Return the key that inputs must share to be batched, or None, and their size in rows.

    Large inputs count as more rows, so that a batch of `max_rows` stays within MAX_BATCH_BYTES, or
    within what the model itself calls a full batch.
    """
    key: tuple[object, ...] = (version,)
    rows = size = 0
    for name, array in inputs.items():
        if name == PARAMS and isinstance(array, Hashable):
            key += (array,)
            continue
        if name not in version.row_inputs or not (shape := array.shape) or not shape[0]:
            return None, 1
        if rows and shape[0] != rows:
            return None, 1
        rows, size = shape[0], size + array.nbytes
        key += (name, array.dtype, shape[1:])
    if not rows:
        return None, 1
    shares = version.model.batch_shares(inputs)
    share = size / MAX_BATCH_BYTES if shares is None else shares.sum()
    return key, max(rows, math.ceil(share * max_rows))


def split_into_batches(model: Model, inputs: Inputs) -> Sequence[Inputs]:
    """Return inputs in parts of about one batch each, or none unless they are known to be more."""
    if (shares := model.batch_shares(inputs)) is None or shares.sum() <= 1:
        return ()
    starts = np.flatnonzero(np.diff(np.floor(shares.cumsum() - shares), prepend=-1)).tolist()
    return [
        {name: value if name == PARAMS else value[start:end] for name, value in inputs.items()}
        for start, end in pairwise([*starts, len(shares)])
    ]


def run_rows(
    version: ModelVersion,
    requests: Sequence[Inputs],
    observe: Callable[[Inputs, list[Any]], None] | None = None,
) -> list[list[Any]]:
    """Run a model once on inputs that have one batch key, and return each one's outputs.

    `observe` gets the whole batch's inputs and outputs. Raises RunAlone, or what the model raises.
    """
    context, names = current_context(), [name for name in requests[0] if name != PARAMS]
    if not version.row_inputs:
        raise RunAlone
    joined = {name: np.concatenate([each[name] for each in requests]) for name in names}
    started = perf_counter()
    outputs = version.model.run({**requests[0], **joined})
    context.timings.model += perf_counter() - started
    if context.answered_by:  # Another version has answered, which each request must report.
        raise RunAlone
    ends = list(accumulate([len(each[names[0]]) for each in requests], initial=0))
    try:
        require_rows(outputs, version.model.signature, ends[-1])
    except NotByRow as reason:
        version.row_inputs = frozenset()
        logger.warning("batching is off for %s: %s", _label(version), reason)
        raise RunAlone from None
    context.used.add(version)
    if observe:
        observe(joined, outputs)
    return [[value[start:end].copy() for value in outputs] for start, end in pairwise(ends)]


def _label(version: ModelVersion) -> str:
    return f"{quote(version.name)}, version {version.version}"


class LeasingSource:
    """Leases versions for the running request, as the `VersionSource` of an API's client."""

    def __init__(self, registry: ModelLookup, models: ModelsSpec) -> None:
        self._registry, self._models = registry, models
        self.is_single, self.caching = models.is_single, models.caching
        self.loaded = registry.loaded

    def names(self) -> tuple[str, ...]:
        return self._registry.names

    def metadata(self) -> dict[str, dict[str, Any]]:
        metadata: dict[str, dict[str, Any]] = {}
        for name in self.names():
            listed = self._registry.of(name).listed()
            metadata[name] = {
                "versions": [version for version, _ in listed],
                "timestamps": [timestamp for _, timestamp in listed],
            }
            if self.caching:
                path = self._models.of(name).path or ""
                metadata[name]["provider"] = urls.scheme(path) if urls.is_remote(path) else "local"
        return metadata

    def all_versions(self) -> Iterator[tuple[str, str, Path | None, Model]]:
        context = ModelContext(is_live=False)
        for name in self.names():
            for number, _ in self._registry.of(name).listed():
                with suppress(UnknownModel):  # it has just been retired
                    version = context.acquire(self._registry, name, number)
                    yield name, number, version.folder, version.model

    def inspect(self, name: str | None) -> Model:
        return current_context().acquire(self._registry, self._resolve(name)).model

    def acquire(self, name: str | None, version: str) -> Any:
        context = current_context()
        leased = context.acquire(self._registry, self._resolve(name), str(version))
        context.used.add(leased)  # so that it counts as the version that answered
        context.is_exposed = True
        if leased.loaded is None and leased.user_model is NOT_LOADED:
            raise too_early_error()
        return leased.loaded or leased.user_model

    def predict(self, name: str | None, version: str, value: Any, shape: Shaper) -> Any:
        context = current_context()

        def use(leased: ModelVersion, value: Any) -> Any:
            feed = leased.model.binder.bind(value)
            outputs = run_model(leased, feed, context)
            return feed.reply(outputs) if feed.reply else shape(leased.model, outputs)

        name = self._resolve(name)
        context.outputs = result = using_model(
            self._registry, name, str(version), context, use, value
        )
        return result

    def registered_name(self, served_as: str) -> str | None:
        model = self._models.named[0] if self.is_single else self._models.of(served_as)
        is_ours = model.path and model.served_as == served_as
        return model.name if is_ours and model.name in self._registry.models else None

    def _resolve(self, name: str | None) -> str:
        if self.is_single:
            return self._models.named[0].name
        if name is None and (name := current_context().chosen_model) is None:
            raise UnknownModel(f"the API has the models {listing(self.names())}; give a model_name")
        return name if isinstance(name, str) else quote(name)

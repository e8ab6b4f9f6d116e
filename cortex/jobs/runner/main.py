"""Runs in a runner process: it loads the API, and then answers the messages of its worker.

Nothing at the top of this file may import NumPy, which sizes its thread pool when it is imported.
"""

import faulthandler
import gc
import os
import signal
import socket
import sys
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from cortex.config.options import RunOptions
from cortex.config.predictor_spec import Choice
from cortex.config.server import load_server
from cortex.config.spec import ApiSpec
from cortex.core.startup import start_apis
from cortex.jobs.runner.process import InputTypes, RunCall, RunnerPipe, RunnerSetup
from cortex.jobs.state.records import PinnedModels, PinnedVersion
from cortex.jobs.worker import start_thread
from cortex.lib.errors import (
    HTTPError,
    JobError,
    ModelError,
    StartError,
    StorageUnavailable,
    TemporaryError,
)
from cortex.lib.log import configure_logging, logger
from cortex.lib.processes import end_with_parent
from cortex.lib.storage.cache import DownloadCache, has_changed
from cortex.lib.storage.local import content_digest
from cortex.lib.wording import quote

if TYPE_CHECKING:
    from cortex.core.api import Api
    from cortex.core.group import ApiGroup


def main() -> None:
    """Serve the pipe that the command line names, until the worker closes it."""
    gc.disable()  # imports make next to no garbage
    descriptor, parent = map(int, sys.argv[1].split(","))
    del sys.argv[1:]
    end_with_parent(parent)
    os.set_inheritable(descriptor, False)
    # systemd signals every process, but only the worker decides on a stop.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    with (
        closing(RunnerPipe(socket.socket(fileno=descriptor))) as pipe,
        suppress(EOFError, ConnectionError),
    ):
        _serve(pipe, *pipe.recv())


def _serve(pipe: RunnerPipe, options: RunOptions, setup: RunnerSetup) -> None:
    configure_logging(options.json_log)
    try:
        group = _load(options, setup)
        pins = PinnedModels({}) if setup.job_spec is None else _check_pins(group, setup.pins)
    except (StartError, HTTPError) as error:
        pipe.send((_as_worker_error(error), {}))
        return

    from cortex.jobs.runner.calls import run_call  # both import NumPy
    from cortex.jobs.runner.scoring import BatchScorer

    (api,) = group.served
    scorer = BatchScorer(api, setup, pins)
    if (seconds := api.spec.jobs.call_timeout) and api.spec.kind != "task":
        start_thread(_enforce_call_timeout, api, seconds)
    try:
        pipe.send(((pins, InputTypes() if setup.job_spec is None else scorer.input_types()), {}))
        while True:
            message = pipe.recv()
            reply: object
            try:
                if isinstance(message, RunCall):
                    reply = run_call(api, message, setup.max_tries)
                else:
                    reply = scorer.run(message)
            except StartError as error:
                reply = _as_worker_error(error)
            group.wait_for_background()  # for post_predict
            sys.stdout.flush()
            sys.stderr.flush()
            metrics = api.recorder.registry_snapshot() | api.recorder.snapshot()
            pipe.send((reply, metrics | api.drift.snapshot()))
    finally:
        group.close(1.0)


def _as_worker_error(error: Exception) -> StartError:
    """Return an error for the worker to raise: one to wait out, or one that ends the job."""
    return (StorageUnavailable if isinstance(error, TemporaryError) else JobError)(str(error))


def _load(options: RunOptions, setup: RunnerSetup) -> "ApiGroup":
    cache = DownloadCache(options.cache_dir)
    # Async requests follow new versions, and must not get one that the server's workers refuse.
    with_callers = options.has_siblings and setup.job_spec is None
    server = load_server(options, cache, needs_one=True, with_callers=with_callers)
    server = server.changed(partial(_for_runner, setup, server.names[0]))
    (spec,) = server.served
    logger.setLevel(spec.log_level.upper())
    # A model's libraries make next to no garbage either, and are spared every later collection.
    is_only_model = setup.job_spec is not None and spec.predictor.code is None
    group = start_apis(
        server,
        cache,
        options,
        processes=setup.processes,
        before_loading=None if is_only_model else _enable_garbage_collection,
        job_spec=setup.job_spec,
    )
    if is_only_model:
        _enable_garbage_collection()
    if setup.job_spec is None:  # a job keeps to its versions
        group.follow()
    return group


def _for_runner(setup: RunnerSetup, main_api: str, spec: ApiSpec) -> ApiSpec:
    """Return the spec of the API that the work is for, or of one that it calls, for a runner."""
    spec = replace(spec, limits=replace(spec.limits, timeout=None))  # no caller is waiting
    if setup.job_spec is None:
        return spec
    if spec.name == main_api:
        config = _merge(spec.predictor.config, setup.job_spec.get("config") or {})
        spec = replace(spec, predictor=replace(spec.predictor, config=config))
    return _pin_versions(replace(spec, tracker=None), _pins_of(setup.pins, spec.name, main_api))


def _pins_of(pins: PinnedModels | None, api: str, main_api: str) -> PinnedModels | None:
    """Return one API's part of a job's versions. A called API's models go by API/MODEL."""
    if pins is None:
        return None
    owner, keys = "" if api == main_api else api, (key.rpartition("/") for key in pins.models)
    return PinnedModels(
        {name: pins.models[x + slash + name] for x, slash, name in keys if x == owner}
    )


def _enable_garbage_collection() -> None:
    gc.freeze()
    gc.set_threshold(50_000)  # a batch's rows are many, and none is garbage until its end
    gc.enable()


def _merge(base: Mapping[Any, Any], over: Mapping[Any, Any]) -> dict[Any, Any]:
    """Merge two configs: maps at every depth, while anything else is replaced."""
    both = {key for key, x in over.items() if isinstance(x, dict) and type(base.get(key)) is dict}
    return {**base, **over, **{key: _merge(base[key], over[key]) for key in both}}


def _pin_versions(spec: ApiSpec, pins: PinnedModels | None) -> ApiSpec:
    """Return a spec that lists its models only once, and with `pins` loads only those versions."""
    if (models := spec.predictor.models) is None:
        return spec
    named = {each.name: each for each in models.named}
    for name, versions in pins.models.items() if pins else ():
        if (name in named or models.folder) and (model := models.of(name)).path:
            listed = tuple(each.version for each in versions)
            named[name] = replace(model, choice=Choice(None, listed, model.choice.labels))
    models = replace(models, named=tuple(named.values()), poll_interval=None)
    predictor = replace(spec.predictor, models=models)
    return replace(spec, predictor=predictor, rollout=None if pins else spec.rollout)


def _check_pins(group: "ApiGroup", pins: PinnedModels | None) -> PinnedModels:
    """Return the versions that are loaded. Raises ModelError if they differ from `pins`."""
    (main_api,) = group.server.names
    loaded: dict[str, list[PinnedVersion]] = {}
    for name, api in group.apis.items():
        own, prefix = _pins_of(pins, name, main_api), "" if name == main_api else f"{name}/"
        loaded |= {prefix + model: x for model, x in _check_api_pins(api, own).models.items()}
    return PinnedModels(loaded)


def _check_api_pins(api: "Api", pins: PinnedModels | None) -> PinnedModels:
    models = api.spec.predictor.models
    if not (api.models.is_open and models):
        return PinnedModels({})
    loaded: dict[str, list[PinnedVersion]] = {}
    for revision in api.models.serving():
        if has_changed(revision.artifact):  # other machines could not load what this one has
            shown = quote(api.spec.public_name(revision.model))
            raise ModelError(
                f"version {revision.version} of {shown} has been overwritten with files that have "
                "not passed the gate; put its files back, or let the new ones in"
            )
        digest = revision.key
        if revision.is_local:  # its key would differ from one machine to the next
            digest = content_digest(revision.artifact.entries, reads_files=not models.folder)
        loaded.setdefault(revision.model, []).append(PinnedVersion(revision.version, digest))
    for name in (each.name for each in models.named if each.path is None):  # it is in TF Serving
        versions = [PinnedVersion(x, "") for x, _ in reversed(api.models.of(name).listed())]
        loaded[name] = pins.models.get(name, versions) if pins else versions
    for name, versions in pins.models.items() if pins else ():
        if set(loaded.get(name, ())) != set(versions):  # A pin may have changed their order.
            raise ModelError(
                f"version {versions[0].version} of {quote(api.spec.public_name(name))} "
                "has changed since the job began; put its files back, or submit a new job"
            )
    return pins or PinnedModels({name: versions for name, versions in loaded.items() if versions})


def _enforce_call_timeout(api: "Api", seconds: float) -> None:
    """End this process with status 1 when a call has run for `seconds`.

    The fault handler prints the stacks and exits even if user code holds the GIL.
    """
    pause = min(seconds / 4, 1.0)
    while True:
        now, running = time.monotonic(), api.executor.activity.running()
        began = min((began for began, _ in running.values()), default=now + pause)
        faulthandler.dump_traceback_later(max(began + seconds - now, 0.001), file=2, exit=True)
        time.sleep(pause)

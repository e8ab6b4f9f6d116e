"""Wires a runner together: it loads the API, and then does as it is told."""

import faulthandler
import gc
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from cortex.config.spec import ApiSpec
from cortex.config.target import load_spec
from cortex.core.startup import start_api
from cortex.jobs.runner.orders import Assignment, Loaded, Reply, Trouble
from cortex.jobs.runner.pins import confirmed, pinned_spec
from cortex.lib.errors import HTTPError, StartError, TemporaryError
from cortex.lib.log import configure_logging, logger
from cortex.lib.processes import end_with_parent
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.stores import Stores

if TYPE_CHECKING:
    from cortex.core.api import Api
    from cortex.lib.metrics.recorder import Recorder

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main() -> None:
    gc.disable()
    descriptor, parent = map(int, sys.argv[1].split(","))
    del sys.argv[1:]
    end_with_parent(parent)
    os.set_inheritable(descriptor, False)
    for each in _SIGNALS:  # systemd signals every process, but only the worker decides on a stop
        signal.signal(each, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    with socket.socket(fileno=descriptor) as end, end.makefile("rb") as orders:
        try:
            _run(lambda: pickle.load(orders), lambda reply: end.sendall(pickle.dumps(reply)))
        except (EOFError, ConnectionError):
            return


def _run(receive: Callable[[], Any], send: Callable[[Reply], None]) -> None:
    assignment: Assignment = receive()
    configure_logging(assignment.options.json_log)
    try:
        api, recorder = _load(assignment)
        pins = confirmed(api, assignment.pins, is_needed=assignment.job_spec is not None)
    except (StartError, HTTPError) as error:
        send(Reply(_trouble(error), {}))
        return

    from cortex.jobs.runner.duties import Duties

    duties = Duties(api, assignment, pins)
    if (seconds := api.spec.jobs.call_timeout) and api.spec.kind != "task":
        threading.Thread(None, _bound_calls, "cortex-watch", (api, seconds), daemon=True).start()
    try:
        send(Reply(Loaded(pins), {}))
        while True:
            order = receive()
            try:
                content = duties.do(order)
            except StartError as error:
                content = _trouble(error)
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            send(Reply(content, recorder.snapshot()))
    finally:
        api.close()
        recorder.close(1.0)


def _trouble(error: Exception) -> Trouble:
    return Trouble(str(error), isinstance(error, TemporaryError))


def _load(assignment: Assignment) -> tuple["Api", "Recorder"]:
    options = assignment.options
    cache = DownloadCache(options.cache_dir, Stores())
    spec = _adjusted(load_spec(options.target, cache, options.variables, options.api), assignment)
    logger.setLevel(spec.log_level.upper())
    api, recorder = start_api(
        *(spec, cache, options),
        # A BatchAPI's predictor would take an example for a batch, and act on it.
        rehearsal=None if spec.runs_only_in_jobs else assignment.translation.rehearse,
        processes=assignment.seats,
        before_loading=_collect_garbage_again,
        job_spec=assignment.job_spec,
    )
    if api.supply and assignment.job_spec is None:  # a job keeps to its versions
        api.supply.follow()
    return api, recorder


def _collect_garbage_again() -> None:
    gc.freeze()
    gc.set_threshold(50_000)  # a batch's rows are many, and none is garbage until its end
    gc.enable()


def _adjusted(spec: ApiSpec, assignment: Assignment) -> ApiSpec:
    """No caller waits, so no timeout of theirs applies."""
    spec = replace(spec, limits=replace(spec.limits, timeout=None))
    if assignment.job_spec is None:
        return spec
    config = merged(spec.predictor.config, assignment.job_spec.get("config") or {})
    spec = replace(spec, predictor=replace(spec.predictor, config=config), tracker=None)
    return pinned_spec(spec, assignment.pins)


def merged(base: Mapping[Any, Any], over: Mapping[Any, Any]) -> dict[Any, Any]:
    """Maps merge at every depth. Anything else is replaced."""
    both = {key for key, x in over.items() if isinstance(x, dict) and type(base.get(key)) is dict}
    return {**base, **over, **{key: merged(base[key], over[key]) for key in both}}


def _bound_calls(api: "Api", seconds: float) -> None:
    """The fault handler needs no turn at the GIL to print the stacks and end the process."""
    pause = min(seconds / 4, 1.0)
    while True:
        now = time.monotonic()
        began = min(
            (began for began, _ in api.executor.activity.running().values()), default=now + pause
        )
        faulthandler.dump_traceback_later(max(began + seconds - now, 0.001), file=2, exit=True)
        time.sleep(pause)

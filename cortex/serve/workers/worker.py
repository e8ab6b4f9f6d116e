"""Wires a worker together. Reads in the order of the start-up log."""

import gc
import os
import signal
import socket
import sys
from importlib import import_module
from time import monotonic
from typing import NoReturn

from msgspec import Struct
from msgspec.structs import astuple, replace

from cortex.compat.cortex.probes import in_flight_files
from cortex.compat.tf_serving import with_model_list
from cortex.config.models import for_worker
from cortex.config.spec import ApiSpec
from cortex.config.target import load_spec
from cortex.core.startup import start_api
from cortex.lib.errors import HTTPError, StartError, TemporaryError
from cortex.lib.log import configure_logging, logger
from cortex.lib.processes import end_with_parent
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.stores import Stores
from cortex.serve.access import ADMIN_KEY, Access
from cortex.serve.options import ServeOptions
from cortex.serve.ports import SharedPort
from cortex.serve.rehearsal import rehearse
from cortex.serve.workers.ipc import Duty, Failed, RemoteAdmin
from cortex.serve.workers.status import StatusTable

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD)
_UNWINDING_SECONDS = 2.0
_YOUNG_OBJECTS = 2000  # as from Python 3.13; at 700, each round of requests sets off a collection


class Assignment(Struct, frozen=True):
    options: ServeOptions
    seat: int
    seats: int
    row: int
    pins: dict[str, str]
    supervisor: int
    model_list: bytes | None = None  # that an administrator has put in place of the spec's


def work(
    assignment: Assignment,
    end: socket.socket,
    port: SharedPort,
    board: StatusTable,
    spec: ApiSpec | None,
) -> NoReturn:
    """With no `spec`, it reads the target again."""
    gc.disable()
    options = assignment.options
    number = assignment.seat if assignment.seats > 1 else None
    configure_logging(options.json_log, access=options.access_log, worker=number)
    _bind_to_supervisor(assignment.supervisor, (end, *astuple(port)))
    duty = Duty(end, board, board.rows[assignment.row])
    status = 0
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        _serve(assignment, duty, port, spec)
    except (StartError, HTTPError) as error:
        # The error itself may be of a user's class, which the supervisor must not import.
        kind = TemporaryError if isinstance(error, TemporaryError) else StartError
        duty.link.send(Failed(kind(str(error))))
        status = 1
    except KeyboardInterrupt:
        pass
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    duty.link.flush()
    sys.exit(status)


def _serve(assignment: Assignment, duty: Duty, port: SharedPort, spec: ApiSpec | None) -> None:
    options, stores = assignment.options, Stores()
    sys.dont_write_bytecode |= options.reload  # it would hide a second edit within one second
    cache = DownloadCache(options.cache_dir, stores, assignment.pins)
    spec = spec or load_spec(options.target, cache, options.variables, options.api)
    if assignment.model_list is not None:
        spec = with_model_list(spec, assignment.model_list)
    if options.reload and spec.predictor.models:  # In development, a signature may change.
        models = replace(spec.predictor.models, allow_signature_change=True)
        spec = replace(spec, predictor=replace(spec.predictor, models=models))
    spec = for_worker(spec, assignment.seat)
    logger.setLevel(spec.log_level.upper())

    if limit := spec.limits.load_timeout:  # in case native code never lets Python interrupt it
        duty.row.beat(None, monotonic() + limit + _UNWINDING_SECONDS)
    api, recorder = start_api(
        *(spec, cache, options),
        rehearsal=rehearse,
        is_hollow=spec.kind != "realtime",
        processes=assignment.seats,
        before_loading=lambda: _finish_importing(options.engine),
        connect=duty.steward.connect,
    )
    from cortex.serve.assembly import add_jobs_and_capture
    from cortex.serve.tracing import start_tracing
    from cortex.serve.workers.service import Service

    add_jobs_and_capture(api, options, stores)
    api.admin = admin = RemoteAdmin(api, duty.steward)
    if ADMIN_KEY in options.variables:
        duty.obey = admin.obey
        duty.steward.subscribe()
    tracing = start_tracing(spec.name)
    access = Access(options.variables, port.is_loopback(), options.allowed_hosts)
    files = in_flight_files(options.probes, spec.probe_files)
    service = Service(api, options, tracing, access, port, duty, recorder, files)
    service.run({**assignment.pins, **cache.used})


def _finish_importing(engine: str) -> None:
    """Before user code can hide a module, and while no time is spent on looking for garbage."""
    import_module("cortex.serve.workers.service")
    import_module("cortex.serve.engines.fast" if engine == "fast" else "cortex.serve.app")
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    gc.enable()


def _bind_to_supervisor(supervisor: int, sockets: tuple[socket.socket, ...]) -> None:
    """A terminal and systemd signal every process, but only the supervisor decides on a stop."""
    for each in (signal.SIGINT, signal.SIGHUP):
        signal.signal(each, lambda *_: None)  # SIG_IGN would pass to programs that user code runs
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a download cleans up
    end_with_parent(supervisor)

    def in_a_fork_by_user_code() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for each in sockets:
            if (descriptor := each.detach()) >= 0:
                os.close(descriptor)

    os.register_at_fork(after_in_child=in_a_fork_by_user_code)

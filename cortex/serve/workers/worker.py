"""Wires a worker together. Reads in the order of the start-up log."""

import gc
import os
import signal
import socket
import sys
from typing import NoReturn

from msgspec import Struct
from msgspec.structs import astuple

from cortex.lib.children import end_with_parent
from cortex.lib.errors import HTTPError, StartError
from cortex.lib.log import configure_logging, logger
from cortex.lib.log_config import apply_log_config
from cortex.lib.project.preparation import export_variables, prepare_process
from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.spec.model_lists import with_model_list
from cortex.lib.spec.models import for_worker
from cortex.lib.spec.target import load_spec
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.stores import Stores
from cortex.serve.access import ADMIN_KEY, Access
from cortex.serve.options import ServeOptions
from cortex.serve.port import Port
from cortex.serve.probes import in_flight_files
from cortex.serve.workers.board import Board
from cortex.serve.workers.duty import Duty
from cortex.serve.workers.link import Failed
from cortex.serve.workers.switchboard import RemoteAdmin

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD)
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
    assignment: Assignment, end: socket.socket, port: Port, board: Board, spec: ApiSpec | None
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
        duty.link.send(Failed(str(error)))
        status = 1
    except KeyboardInterrupt:
        pass
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    duty.link.flush()
    sys.exit(status)


def _serve(assignment: Assignment, duty: Duty, port: Port, spec: ApiSpec | None) -> None:
    options, stores = assignment.options, Stores()
    sys.dont_write_bytecode |= options.reload  # it would hide a second edit within one second
    cache = DownloadCache(options.cache_dir, stores, assignment.pins)
    spec = spec or load_spec(options.target, cache, options.variables, options.api)
    if assignment.model_list is not None:
        spec = with_model_list(spec, assignment.model_list)
    spec = for_worker(spec, assignment.seat)
    logger.setLevel(spec.log_level.upper())

    if is_realtime := spec.kind == "realtime":
        project, threads = prepare_process(
            *(spec, cache, options.project_dir, assignment.seats),
            install=options.install,
            allow_pickle=options.allow_pickle,
        )
    else:
        export_variables(spec.predictor)

    # NumPy sizes its thread pool when it is imported, so all that imports it comes only now.
    from cortex.lib.loading import hollow_api, load_api
    from cortex.lib.metrics.setup import start_recorder
    from cortex.serve.equipment import equip
    from cortex.serve.protocols.cortex.examples import rehearse
    from cortex.serve.tracing import start_tracing
    from cortex.serve.workers.service import Service

    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    gc.enable()

    if options.log_config:
        apply_log_config(options.log_config)
    statsd = options.statsd_host, options.statsd_port or spec.dialect.statsd_port
    recorder = start_recorder(spec, statsd, stores, options.state_dir)
    if is_realtime:
        api = load_api(
            *(spec, cache, recorder, threads, project, options.model_dir),
            rehearsal=rehearse,
            state_dir=options.state_dir,
            allow_pickle=options.allow_pickle,
            connect=duty.steward.connect,
        )
    else:
        api = hollow_api(spec, recorder)
    equip(api, options, stores)
    api.admin = admin = RemoteAdmin(api, duty.steward)
    if ADMIN_KEY in options.variables:
        duty.obey = admin.obey
        duty.steward.subscribe()
    tracing = start_tracing(spec.name)
    access = Access(options.variables, spec.cors_origins, port.is_loopback(), options.allowed_hosts)
    files = in_flight_files(options.probes, spec.dialect)
    service = Service(api, options, tracing, access, port, duty, recorder, files)
    service.run({**assignment.pins, **cache.used})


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

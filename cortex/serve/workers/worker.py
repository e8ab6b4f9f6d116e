"""Runs one worker process: loads the APIs, and hands them to `WorkerService` to be served."""

import gc
import os
import signal
import socket
import sys
from collections.abc import Collection
from functools import partial
from importlib import import_module
from time import monotonic
from typing import NoReturn

from msgspec import Struct
from msgspec.structs import astuple, replace

from cortex.compat.tf_serving import with_model_list
from cortex.config.options import ServeOptions
from cortex.config.predictor import for_worker
from cortex.config.server import ServerSpec, load_server
from cortex.config.spec import ApiSpec
from cortex.core.startup import start_apis
from cortex.lib.errors import HTTPError, StartError, TemporaryError
from cortex.lib.log import configure_logging, logger
from cortex.lib.processes import end_with_parent
from cortex.lib.storage.cache import DownloadCache
from cortex.serve.access import ADMIN_KEY
from cortex.serve.ports import SharedPort
from cortex.serve.workers.ipc import IpcClient, LoadFailed
from cortex.serve.workers.status import StatusRow

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD)
_INTERRUPT_SECONDS = 2.0  # for the worker to act on limits.load_timeout before the supervisor does
_GC_THRESHOLD = 2000  # Python 3.13's default; at the older 700, each batch sets off a collection


class WorkerArguments(Struct, frozen=True):
    """Holds what the supervisor passes to a new worker."""

    options: ServeOptions
    supervisor_pid: int
    worker_count: int
    worker_id: int = 0
    pins: dict[str, str] = {}  # downloads to reuse, so that it runs what its predecessor ran
    model_list: bytes | None = None  # an administrator's, which replaces the spec's models


def run_worker(
    arguments: WorkerArguments,
    ipc_socket: socket.socket,
    port: SharedPort,
    status: StatusRow,
    server: ServerSpec | None,
) -> NoReturn:
    """Load the APIs, serve them until told to drain, and exit. With no `server`, read it again."""
    gc.disable()
    options = arguments.options
    shown_id = arguments.worker_id if arguments.worker_count > 1 else None
    configure_logging(options.json_log, access=options.access_log, worker=shown_id)
    _depend_on_supervisor(arguments.supervisor_pid, (ipc_socket, *astuple(port)))
    ipc = IpcClient(ipc_socket)
    exit_code = 0
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        _load_and_serve(arguments, ipc, port, status, server)
    except (StartError, HTTPError) as error:
        # The error itself may be of a user's class, which the supervisor must not import.
        kind = TemporaryError if isinstance(error, TemporaryError) else StartError
        ipc.channel.send(LoadFailed(kind(str(error))))
        exit_code = 1
    except KeyboardInterrupt:
        pass
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    ipc.channel.flush()
    sys.exit(exit_code)


def _load_and_serve(
    arguments: WorkerArguments,
    ipc: IpcClient,
    port: SharedPort,
    status: StatusRow,
    server: ServerSpec | None,
) -> None:
    options = arguments.options
    sys.dont_write_bytecode |= options.reload  # a .pyc would hide a second edit within one second
    cache = DownloadCache(options.cache_dir, pins=arguments.pins)
    server = server or load_server(options, cache)
    server = server.changed(partial(_for_this_worker, arguments, server.names))
    logger.setLevel(server.shared.log_level.upper())

    if limit := server.load_timeout:  # in case native code never lets Python interrupt it
        status.heartbeat(None, monotonic() + limit + _INTERRUPT_SECONDS)
    group = start_apis(
        server,
        cache,
        options,
        only_realtime=True,
        processes=arguments.worker_count,
        before_loading=lambda: _finish_importing(options.engine),
        connect=ipc.connect_controller,
    )
    from cortex.serve.workers.service import WorkerService  # it imports NumPy

    gc.collect()  # or the first full collection of a model's libraries would stall early requests
    if ADMIN_KEY in options.variables:
        ipc.administer(group.served)
    service = WorkerService(group, cache.stores, options, port, ipc, status)
    service.run({**arguments.pins, **cache.used})


def _for_this_worker(arguments: WorkerArguments, served: Collection[str], spec: ApiSpec) -> ApiSpec:
    """Return a spec with an administrator's list of models, and this worker's TF Serving."""
    if arguments.model_list is not None and spec.name in served:
        spec = with_model_list(spec, arguments.model_list)
    if arguments.options.reload and spec.predictor.models:  # in development, a signature may change
        models = replace(spec.predictor.models, allow_signature_change=True)
        spec = replace(spec, predictor=replace(spec.predictor, models=models))
    return for_worker(spec, arguments.worker_id)


def _finish_importing(engine: str) -> None:
    """Import the server's modules before user code can shadow one, and turn the collector on."""
    import_module("cortex.serve.workers.service")
    import_module("cortex.serve.about")  # and with it the protocol of /predict
    import_module("cortex.serve.engines.fast" if engine == "fast" else "cortex.serve.app")
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    gc.enable()


def _depend_on_supervisor(pid: int, sockets: tuple[socket.socket, ...]) -> None:
    """End with the supervisor, and leave it to act on signals that reach the whole group."""
    for each in (signal.SIGINT, signal.SIGHUP):
        signal.signal(each, lambda *_: None)  # not SIG_IGN, which child processes would inherit
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a download cleans up
    end_with_parent(pid)

    def after_fork_by_user_code() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for each in sockets:
            if (descriptor := each.detach()) >= 0:
                os.close(descriptor)

    os.register_at_fork(after_in_child=after_fork_by_user_code)

"""Runs `custom_service` in a process of its own."""

import fcntl
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Callable

from cortex.lib.log import logger, user_traceback


def start_service(service: Callable[[], object]) -> None:
    """It ends with this worker. Each worker forks one, and all but one wait for their turn."""
    fork = multiprocessing.get_context("fork")
    fork.Process(target=_run, args=(service, os.getppid()), daemon=True).start()


def _run(service: Callable[[], object], server: int) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        # A server's lock is the byte at its process id, so that no file is left for each.
        path = os.path.join(tempfile.gettempdir(), f"cortex-custom-service-{os.getuid()}.lock")
        lock = os.open(path, os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW, 0o600)
        fcntl.lockf(lock, fcntl.LOCK_EX, 1, server)
    except OSError as error:
        logger.warning("custom_service runs once for each worker, as it has no lock: %s", error)
    try:
        service()
    except Exception as error:
        logger.error("custom_service failed:\n%s", user_traceback(error))
    threading.Event().wait()  # or the next would take its turn


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)

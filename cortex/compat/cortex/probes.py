"""Writes the files that the probes and the autoscaler of a Cortex cluster read."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from cortex.config.behaviour import ProbeFiles
from cortex.config.options import ProbeOptions
from cortex.lib.errors import StorageError
from cortex.lib.log import logger
from cortex.lib.storage.local import LocalStorage, translate_os_errors

LIVENESS_SECONDS = 5.0
_REQUEST_SUFFIX = ".request"


class Probes:
    """Keeps the readiness and liveness files of one server."""

    def __init__(self, options: ProbeOptions, defaults: ProbeFiles) -> None:
        """Remove any files that a killed server has left."""
        self._readiness = _paths_to_write(options.readiness_file, defaults.readiness)
        self._liveness = _paths_to_write(options.liveness_file, defaults.liveness)
        self.in_flight = in_flight_files(options, defaults)
        self._is_ready = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._refresh_liveness, name="cortex-liveness", daemon=True
        )
        _remove([*self._readiness, *self._liveness])
        self.clear_requests(None)

    def start(self) -> None:
        """Write both files, and keep the liveness file fresh. Raises StorageError."""
        if self._liveness:
            self._write_liveness()
            self._thread.start()
        self._is_ready = True
        self._write_readiness()

    def set_ready(self, ready: bool) -> None:
        """Create or remove the readiness file."""
        if ready == self._is_ready:
            return
        self._is_ready = ready
        try:
            self._write_readiness()
        except StorageError as error:
            logger.warning("the readiness file was not written: %s", error)

    def clear_requests(self, pid: int | None) -> None:
        """Remove the files of the requests that a worker left in flight; with None, any worker."""
        if self.in_flight:
            _remove(self.in_flight.files(pid))

    def stop(self) -> None:
        """Remove the readiness and liveness files."""
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()
        _remove([*self._readiness, *self._liveness])

    def _write_readiness(self) -> None:
        if not self._is_ready:
            _remove(self._readiness)
            return
        for path in self._readiness:
            LocalStorage().write(str(path), b"")

    def _write_liveness(self) -> None:
        for path in self._liveness:
            LocalStorage().write(str(path), b"%d" % time.time())

    def _refresh_liveness(self) -> None:
        while not self._stopped.wait(LIVENESS_SECONDS):
            try:
                self._write_liveness()
            except StorageError as error:
                logger.warning("the liveness file was not written: %s", error)


class InFlight:
    """Keeps an empty file, named ID-PID-COUNT.request, for each request in flight."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._count = itertools.count()  # makes names unique, as callers may repeat a request id
        with translate_os_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)

    def files(self, pid: int | None) -> list[Path]:
        """Return the files of one worker's requests; with None, of every worker's."""
        paths = self._folder.glob(f"*{_REQUEST_SUFFIX}")
        return [path for path in paths if pid is None or path.name.split("-")[-2:-1] == [str(pid)]]

    def begin(self, request_id: str) -> Callable[[], None]:
        """Create a request's file, and return the function that removes it."""
        path = self._folder / f"{request_id}-{os.getpid()}-{next(self._count)}{_REQUEST_SUFFIX}"
        with suppress(OSError):  # a full disk must not fail the request
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o666))
        return lambda: _remove([path])


def in_flight_files(options: ProbeOptions, defaults: ProbeFiles) -> InFlight | None:
    """Return an `InFlight`, if a flag or the spec gives a folder for it. Raises StorageError."""
    folders = _paths_to_write(options.requests_dir, defaults.requests, are_folders=True)
    return InFlight(folders[0]) if folders else None


def _paths_to_write(
    given: Path | None, defaults: Iterable[tuple[str, str]], *, are_folders: bool = False
) -> list[Path]:
    """Return the flag's path, or else each default that a probe reads and we may write."""
    if given:
        return [given]
    paths = [Path(path) for path, required_folder in defaults if os.path.isdir(required_folder)]
    return [path for path in paths if os.access(path if are_folders else path.parent, os.W_OK)]


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()

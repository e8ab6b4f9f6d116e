"""The files that Cortex's probes and autoscaler read."""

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
_IN_FLIGHT = ".request"


class Probes:
    def __init__(self, options: ProbeOptions, usual: ProbeFiles) -> None:
        """Removes what a server that was killed has left."""
        self._readiness = _paths(options.readiness_file, usual.readiness)
        self._liveness = _paths(options.liveness_file, usual.liveness)
        self.in_flight = in_flight_files(options, usual)
        self._is_ready = False
        self._stopped = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="cortex-liveness", daemon=True)
        _remove([*self._readiness, *self._liveness])
        self.forget(None)

    def serving(self) -> None:
        """Raises StorageError."""
        if self._liveness:
            self._write_liveness()
            self._heart.start()
        self._is_ready = True
        self._write_readiness()

    def set_ready(self, ready: bool) -> None:
        if ready == self._is_ready:
            return
        self._is_ready = ready
        try:
            self._write_readiness()
        except StorageError as error:
            logger.warning("the readiness file was not written: %s", error)

    def forget(self, pid: int | None) -> None:
        """The requests that this worker, or any, left in flight."""
        if self.in_flight:
            _remove(self.in_flight.files(pid))

    def stopped(self) -> None:
        self._stopped.set()
        if self._heart.is_alive():
            self._heart.join()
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

    def _beat(self) -> None:
        while not self._stopped.wait(LIVENESS_SECONDS):
            try:
                self._write_liveness()
            except StorageError as error:
                logger.warning("the liveness file was not written: %s", error)


class InFlight:
    """One empty file for each request that is waiting or being answered."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._count = itertools.count()  # callers may repeat an id
        with translate_os_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)

    def files(self, pid: int | None) -> list[Path]:
        every = self._folder.glob(f"*{_IN_FLIGHT}")
        return [path for path in every if pid is None or path.name.split("-")[-2:-1] == [str(pid)]]

    def begin(self, request: str) -> Callable[[], None]:
        """Gives the function that ends it. A full disk fails no request."""
        path = self._folder / f"{request}-{os.getpid()}-{next(self._count)}{_IN_FLIGHT}"
        with suppress(OSError):
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o666))
        return lambda: _remove([path])


def in_flight_files(options: ProbeOptions, usual: ProbeFiles) -> InFlight | None:
    folders = _paths(options.requests_dir, usual.requests, are_folders=True)
    return InFlight(folders[0]) if folders else None


def _paths(
    given: Path | None, usual: Iterable[tuple[str, str]], *, are_folders: bool = False
) -> list[Path]:
    if given:
        return [given]
    paths = [Path(path) for path, sign in usual if os.path.isdir(sign)]
    return [path for path in paths if os.access(path if are_folders else path.parent, os.W_OK)]


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()

"""Tells a TF Serving of our own to load the models that were fetched for it."""

import fcntl
import hashlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from cortex.lib.client.tensorflow.connection import CallFailed, Connection
from cortex.lib.client.tensorflow.waiting import FIRST_PAUSE, Patience
from cortex.lib.errors import ModelError
from cortex.lib.log import logger
from cortex.lib.model.files import VersionFiles
from cortex.lib.storage.local import explained, link_or_copy
from cortex.lib.wording import listing, quote

# How long to wait for what TF Serving does after it has answered a reload.
SETTLING_SECONDS = 10.0


class Registration:
    """TF Serving sees `shared` at the same path or, without it, all that we do."""

    def __init__(
        self,
        connection: Connection,
        models: Mapping[str, Sequence[VersionFiles]],
        cache: Path,
        shared: Path | None,
    ) -> None:
        self._connection = connection
        self._renewing = threading.Lock()
        server = "tf-serving-" + hashlib.sha256(connection.spec.address.encode()).hexdigest()[:12]
        self._models = models
        self._claims = cache / server
        self._layouts = (shared or cache) / server
        self._shared = shared
        self._configs: list[dict[str, Any]] = []

    def register(self, patience: Patience) -> None:
        """Workers take turns. One that finds these models in use leaves them as they are."""
        names = list(self._models)
        with explained(self._claims):
            self._claims.mkdir(parents=True, exist_ok=True)
            turn = FileLock(self._claims / ".lock").acquire()
        with turn:
            claims = [
                _claim(self._claims / f".{_folder_name(name)}.claim", name, versions)
                for name, versions in self._models.items()
            ]
            self._configs = list(map(self._config, names, claims))
            logger.info("asking TF Serving to load %s, in place of all its models", listing(names))
            # It would keep a version that it has, though the files under that number have changed.
            if any(claims) and (served := patience.until(self._served, names[0])):
                logger.warning("TF Serving has %s already; unloading that first", listing(served))
                patience.until(partial(self._reload_or_fail, []), names[0])
                _settle(lambda: all(map(self._connection.has_unloaded, served)))
            patience.until(partial(self._reload_or_fail, self._configs), names[0])

    def _config(self, name: str, is_first: bool) -> dict[str, Any]:
        versions = self._models[name]
        base = versions[0].folder.parent
        is_seen = self._shared is None or self._shared in versions[0].folder.parents
        if not is_seen or not all(map(_is_numbered, versions)):
            base = self._layouts / _folder_name(name)
            if is_first or not base.is_dir():
                _lay_out(versions, base)
        numbers = [int(each.version) for each in versions]
        return {
            "name": name,
            "base_path": str(base),
            "model_platform": "tensorflow",
            "model_version_policy": {"specific": {"versions": numbers}},
        }

    def renew(self, name: str, version: int, timeout: float) -> None:
        """After a restart it has forgotten them. One caller waits for the load, and others not."""
        if self._renewing.acquire(blocking=False):
            try:
                logger.warning("TF Serving has lost its models; asking it to load them again")
                self._connection.reload(self._configs, timeout)
                _settle(lambda: self._serves(name, version, timeout))
            finally:
                self._renewing.release()

    def _served(self, timeout: float) -> list[str]:
        return [x["name"] for x in self._configs if self._serves(x["name"], None, timeout)]

    def _serves(self, name: str, version: int | None, timeout: float) -> bool:
        try:
            self._connection.metadata(name, version, timeout)
        except CallFailed as failure:
            if failure.code != "NOT_FOUND":
                raise
            return False
        return True

    def _reload_or_fail(self, configs: list[dict[str, Any]], timeout: float) -> None:
        try:
            self._connection.reload(configs, timeout)
        except CallFailed as failure:
            if failure.code in ("UNAVAILABLE", "CANCELLED"):
                raise
            paths = listing(config["base_path"] for config in self._configs)
            raise ModelError(
                f"TF Serving at {self._connection.spec.address} did not load {paths} ({failure}), "
                "and may now serve nothing; its log has the cause. It must see the files at that "
                "path: share a folder with it, and name that with --model-dir"
            ) from None


def _claim(path: Path, name: str, versions: Sequence[VersionFiles]) -> bool:
    """Until this process ends: other weights under this name would be answers in our place.

    Gives whether it is the first to hold them.
    """
    is_first = False
    ours = hashlib.sha256(ascii(versions).encode()).hexdigest().encode()
    with explained(path):
        claim = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        with suppress(BlockingIOError):
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.write(claim, ours)
            is_first = True
        fcntl.flock(claim, fcntl.LOCK_SH)
        if path.read_bytes() != ours:
            raise ModelError(
                f"a running server has put another model named {quote(name)} in this TF Serving; "
                "stop it first, or give each API a TF Serving of its own"
            )
    return is_first


def _settle(is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + SETTLING_SECONDS
    with suppress(CallFailed):
        while not is_done() and time.monotonic() < deadline:
            time.sleep(FIRST_PAUSE)


def _is_numbered(files: VersionFiles) -> bool:
    return files.folder.name.isdecimal() and int(files.folder.name) == int(files.version)


def _folder_name(model: str) -> str:
    return model.replace(os.sep, "_").lstrip(".") or "model"


def _lay_out(versions: Sequence[VersionFiles], base: Path) -> None:
    """As `<base>/<version>/`. Not symbolic links, whose targets another container may lack."""
    shutil.rmtree(base, ignore_errors=True)
    with explained(base):
        for files in versions:
            for name in files.names:
                link_or_copy(files.folder / name, base / files.version / name)

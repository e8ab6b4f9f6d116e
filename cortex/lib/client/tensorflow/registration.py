"""Tells a TF Serving of our own to load the models that were fetched for it."""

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

from cortex.lib.client.tensorflow.connection import METADATA_SECONDS, CallFailed, Connection
from cortex.lib.client.tensorflow.waiting import FIRST_PAUSE, Patience
from cortex.lib.errors import ModelError
from cortex.lib.log import logger
from cortex.lib.model.files import VersionFiles
from cortex.lib.storage.local import explained, link_or_copy
from cortex.lib.wording import listing

# TF Serving acts on a new list within a tenth of a second. Its metadata may lag a little more.
SETTLING_SECONDS = 5.0


class Registration:
    """`shared` is a folder that TF Serving sees at the same path. With `anywhere`, so are all."""

    def __init__(
        self,
        connection: Connection,
        models: Mapping[str, Sequence[VersionFiles]],
        shared: Path,
        *,
        anywhere: bool,
    ) -> None:
        self._connection = connection
        self._renewing = threading.Lock()
        server = hashlib.sha256(connection.spec.address.encode()).hexdigest()[:12]
        self._configs: list[dict[str, Any]] = []
        for name, versions in models.items():
            base = versions[0].folder.parent
            in_place = all(map(_is_numbered, versions)) and (
                anywhere or shared in versions[0].folder.parents
            )
            if not in_place:
                base = _laid_out(versions, shared / f"tf-serving-{server}" / _folder_name(name))
            numbers = [int(each.version) for each in versions]
            self._configs.append(
                {
                    "name": name,
                    "base_path": str(base),
                    "model_platform": "tensorflow",
                    "model_version_policy": {"specific": {"versions": numbers}},
                }
            )

    def register(self, patience: Patience) -> None:
        names = [config["name"] for config in self._configs]
        # It would keep a version that it has, though the files under that number have changed.
        if patience.until(self._serves_any, names[0]):
            patience.until(partial(self._reload_or_fail, []), names[0])
            _settle(lambda: not self._serves_any(METADATA_SECONDS))
        logger.info("asking TF Serving to load %s", listing(names))
        patience.until(partial(self._reload_or_fail, self._configs), names[0])

    def renew(self, name: str, version: int, timeout: float) -> None:
        """After a restart it has forgotten them. One caller waits for the load, and others not."""
        if self._renewing.acquire(blocking=False):
            try:
                logger.warning("TF Serving has lost its models; asking it to load them again")
                self._connection.reload(self._configs, timeout)
                _settle(lambda: self._serves(name, version, timeout))
            finally:
                self._renewing.release()

    def _serves_any(self, timeout: float) -> bool:
        return any(self._serves(config["name"], None, timeout) for config in self._configs)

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
            if failure.code in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED"):
                raise
            paths = listing(config["base_path"] for config in self._configs)
            raise ModelError(
                f"TF Serving at {self._connection.spec.address} did not load {paths} ({failure}); "
                "it must see the files at that path, so share a folder with it and name that with "
                "--model-dir. If it has the model already, remove the model's path from the spec"
            ) from None


def _settle(is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + SETTLING_SECONDS
    with suppress(CallFailed):
        while not is_done() and time.monotonic() < deadline:
            time.sleep(FIRST_PAUSE)


def _is_numbered(files: VersionFiles) -> bool:
    return files.folder.name.isdecimal() and int(files.folder.name) == int(files.version)


def _folder_name(model: str) -> str:
    return model.replace(os.sep, "_").lstrip(".") or "model"


def _laid_out(versions: Sequence[VersionFiles], base: Path) -> Path:
    """As `<base>/<version>/`. Not symbolic links, whose targets another container may lack."""
    shutil.rmtree(base, ignore_errors=True)
    with explained(base):
        for files in versions:
            for name in files.names:
                link_or_copy(files.folder / name, base / files.version / name)
    return base

"""The models that an API serves, by name and version."""

import math
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from cortex.lib.errors import HTTPError, UnknownModel
from cortex.lib.tensor.binding import Binder
from cortex.lib.tensor.signature import Signature
from cortex.lib.wording import listing, quote

LATEST = "latest"
_NUMBER = re.compile(r"0*[0-9]{1,18}")


class Runnable(Protocol):
    """A loaded model that the server itself can run."""

    signature: Signature
    binder: Binder

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        """The outputs, in the signature's order."""


class ModelVersion:
    """With `load`, it loads on first use. With neither that nor `loaded`, user code loads it."""

    def __init__(
        self,
        name: str,
        version: str,
        folder: Path | None,
        loaded: Runnable | None = None,
        *,
        load: Callable[[], Runnable] | None = None,
        timestamp: int = 0,
    ) -> None:
        self.name = name
        self.version = version
        self.folder = folder  # None: the files are TF Serving's business
        self.loaded = loaded
        self.timestamp = timestamp  # of its newest file
        self.pace = math.inf  # the seconds that a run has lately taken
        self._load = load
        self._lock = threading.Lock()  # guards the setting of `loaded`

    @property
    def model(self) -> Runnable:
        if self.loaded is None:
            assert self._load is not None
            with self._lock:
                self.loaded = self.loaded or self._load()
        return self.loaded


class Versions(Protocol):
    """One model's."""

    def find(self, version: str) -> ModelVersion:
        """Raises HTTPError."""

    def all(self) -> list[ModelVersion]:
        """The oldest first."""

    def is_available(self) -> bool:
        """May ask another server, and wait for it."""

    def successor(self, used: ModelVersion, error: HTTPError) -> ModelVersion | None:
        """What to try instead, if `error` may be due to a change of version under us."""


class FixedVersions:
    def __init__(self, versions: Iterable[ModelVersion]) -> None:
        self._all = sorted(versions, key=lambda each: int(each.version))
        self._named = {each.version: each for each in self._all} | {LATEST: self._all[-1]}

    def find(self, version: str) -> ModelVersion:
        named = self._named
        found = (
            named.get(version)
            or named.get(version.lower())
            or named.get(str(version_number(version)))
        )
        if found is None:
            raise UnknownModel(
                f"{quote(self._all[0].name)} has no version {quote(version)}; "
                f"it serves {listing(named)}"
            )
        return found

    def all(self) -> list[ModelVersion]:
        return self._all

    def is_available(self) -> bool:
        return True

    def successor(self, used: ModelVersion, error: HTTPError) -> None:
        return None


class Catalogue:
    def __init__(self, models: Mapping[str, Versions]) -> None:
        self._models = models
        self.names = tuple(models)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._models

    def find(self, name: str, version: str = LATEST) -> ModelVersion:
        return self._models[name].find(version)

    def all(self, name: str) -> list[ModelVersion]:
        return self._models[name].all()

    def any_available(self) -> bool:
        return any(versions.is_available() for versions in self._models.values())

    def successor(self, used: ModelVersion, error: HTTPError) -> ModelVersion | None:
        return self._models[used.name].successor(used, error)


def version_number(version: str) -> int | None:
    return int(version) if len(version) < 100 and _NUMBER.fullmatch(version) else None

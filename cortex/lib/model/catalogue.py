"""The model versions that are loaded, by name."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct

from cortex.lib.errors import UnknownModel
from cortex.lib.tensor.binding import Binder
from cortex.lib.tensor.signature import Signature
from cortex.lib.wording import listing, quote

LATEST = "latest"


class Runnable(Protocol):
    """A loaded model that the server itself can run."""

    signature: Signature
    binder: Binder

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        """The outputs, in the signature's order."""


class ModelVersion(Struct, frozen=True):
    name: str
    version: str
    folder: Path
    model: Runnable | None  # None: user code loads the files


class Catalogue:
    def __init__(self, versions: Iterable[ModelVersion] = ()) -> None:
        self._models: dict[str, dict[str, ModelVersion]] = {}
        for each in sorted(versions, key=lambda each: int(each.version)):
            self._models.setdefault(each.name, {}).update({each.version: each, LATEST: each})

    def find(self, name: str, version: str = LATEST) -> ModelVersion:
        versions = self._models[name]
        found = versions.get(version) or versions.get(version.lower().lstrip("0"))
        if found is None:
            raise UnknownModel(
                f"{quote(name)} has no version {quote(version)}; it serves {listing(versions)}"
            )
        return found

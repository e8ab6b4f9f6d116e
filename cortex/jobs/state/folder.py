"""Small JSON records under one place in storage."""

from typing import TypeVar

import msgspec
from msgspec import Struct

from cortex.lib.errors import JobError, NotInStorage
from cortex.lib.storage import urls
from cortex.lib.storage.base import Entry, is_litter
from cortex.lib.storage.stores import Stores

FORMAT = 1  # of all that jobs and async requests store and send

T = TypeVar("T")


class _Versioned(Struct):
    format: int = FORMAT


def decoded(data: bytes, kind: type[T], place: str) -> T:
    """Raises JobError."""
    try:
        if (found := msgspec.json.decode(data, type=_Versioned).format) <= FORMAT:
            return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise JobError(f"{place} cannot be read: {error}") from None
    raise NewerFormat(
        f"{place} has format {found}, and this Cortex Serve reads {FORMAT}; upgrade it"
    )


class NewerFormat(JobError):
    """A later release has written it."""


class Folder:
    """Each method raises StorageError."""

    def __init__(self, stores: Stores, url: str) -> None:
        self.stores, self.url = stores, url

    def __truediv__(self, name: object) -> "Folder":
        return Folder(self.stores, self.place(name))

    def place(self, name: object) -> str:
        return urls.join(self.url, str(name))

    def read(self, name: object) -> bytes | None:
        return self.stores.writable(self.url).fetch(self.place(name))

    def get(self, name: object, kind: type[T]) -> T | None:
        data = self.read(name)
        return None if data is None else decoded(data, kind, self.place(name))

    def has(self, name: object) -> bool:
        try:
            self.stores.of(self.url).stat(self.place(name))
        except NotInStorage:
            return False
        return True

    def put(self, name: object, value: bytes | Struct) -> None:
        self.stores.writable(self.url).write(self.place(name), _bytes(value))

    def create(self, name: object, value: bytes | Struct) -> bool:
        """False if it is there already. The first stands."""
        return self.stores.writable(self.url).create(self.place(name), _bytes(value))

    def remove(self, name: object) -> None:
        self.stores.writable(self.url).remove(self.place(name))

    def entries(self) -> list[Entry]:
        return [x for x in self.stores.of(self.url).walk(self.url) if not is_litter(x.name)]

    def names(self) -> list[str]:
        return sorted(each.name for each in self.entries())


def _bytes(value: bytes | Struct) -> bytes:
    return value if isinstance(value, bytes) else msgspec.json.encode(value)

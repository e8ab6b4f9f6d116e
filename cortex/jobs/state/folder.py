"""Small JSON records under one place in storage."""

import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.errors import JobError, NotInStorage, StorageError
from cortex.lib.storage import urls
from cortex.lib.storage.base import Entry, is_junk_file
from cortex.lib.storage.stores import Stores

FORMAT = 1  # of all that jobs and async requests store and send

T = TypeVar("T")


class _Versioned(Struct):
    format: int = FORMAT


def decode_record(data: bytes, kind: type[T], place: str) -> T:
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


class StateFolder:
    """Each method raises StorageError."""

    def __init__(self, stores: Stores, url: str) -> None:
        self.stores, self.url = stores, url

    def __truediv__(self, name: object) -> "StateFolder":
        return StateFolder(self.stores, self.place(name))

    def place(self, name: object) -> str:
        return urls.join(self.url, str(name))

    def read(self, name: object) -> bytes | None:
        return self.stores.writable(self.url).fetch(self.place(name))

    def get(self, name: object, kind: type[T]) -> T | None:
        data = self.read(name)
        return None if data is None else decode_record(data, kind, self.place(name))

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
        return [x for x in self.stores.of(self.url).walk(self.url) if not is_junk_file(x.name)]

    def names(self) -> list[str]:
        return sorted(each.name for each in self.entries())


def _bytes(value: bytes | Struct) -> bytes:
    return value if isinstance(value, bytes) else msgspec.json.encode(value)


# Lets one process at a time take a step, and another when that one has died.

_BEATS = 4  # in a lease


@contextmanager
def renewing(lease: float, renew: Callable[[], object]) -> Iterator[None]:
    """From a thread of its own. A renewal that fails is left to the next."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(lease / _BEATS):
            with suppress(StorageError):
                renew()

    thread = threading.Thread(target=beat, name="cortex-lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class _Hold(Struct, frozen=True):
    holder: str
    deaths: int  # of earlier holders
    beat: int = 0
    is_released: bool = False


class Claim:
    """Each holder creates the next numbered file, and keeps changing it. One that has been seen
    not to change for a whole lease is dead, so no two clocks are compared. For one thread.
    """

    def __init__(self, folder: StateFolder, lease: float) -> None:
        self._folder, self._lease = folder, lease
        self._number, self._hold = 0, _Hold("", 0)
        self._seen: tuple[_Hold, float] | None = None  # and since when

    @property
    def deaths(self) -> int:
        return self._hold.deaths

    def take(self) -> bool:
        """Raises StorageError."""
        seen, self._seen = self._seen, None  # an outage says nothing of the holder
        last = max((int(x) for x in self._folder.names() if x.isdecimal()), default=-1)
        found = self._folder.get(last, _Hold) if last >= 0 else None
        deaths = found.deaths if found else 0
        if found and not found.is_released:
            since = seen[1] if seen and seen[0] == found else monotonic()
            if monotonic() < since + self._lease:
                self._seen = found, since
                return False
            deaths += 1
        self._number, self._hold = last + 1, _Hold(uuid.uuid4().hex, deaths)
        self._folder.create(self._number, self._hold)
        return self._folder.get(self._number, _Hold) == self._hold  # a repeated PUT says False

    @contextmanager
    def held(self, on_loss: Callable[[], None] = lambda: None) -> Iterator[None]:
        def renew() -> None:
            self._hold = replace(self._hold, beat=self._hold.beat + 1)
            self._folder.put(self._number, self._hold)
            if self._folder.has(self._number + 1):
                on_loss()

        try:
            with renewing(self._lease, renew):
                yield
        finally:
            with suppress(StorageError):
                self._folder.put(self._number, replace(self._hold, is_released=True))

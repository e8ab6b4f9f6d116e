"""Reads and writes small records in a local folder or in S3, and builds a lock out of them."""

import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cortex.jobs.state.records import decode_record
from cortex.lib.errors import NotInStorage, StorageError
from cortex.lib.storage import urls
from cortex.lib.storage.stores import Entry, Stores, is_junk_file

T = TypeVar("T")

_RENEWALS_PER_LEASE = 4


class StateFolder:
    """Reads and writes a folder's files. `folder / name` is a subfolder. Raises StorageError."""

    def __init__(self, stores: Stores, url: str) -> None:
        self.stores, self.url = stores, url

    def __truediv__(self, name: object) -> "StateFolder":
        return StateFolder(self.stores, self.url_of(name))

    def url_of(self, name: object) -> str:
        """Return the path or URL of a file in this folder."""
        return urls.join(self.url, str(name))

    def read(self, name: object) -> bytes | None:
        """Return a file's content, or None if there is no such file."""
        return self.stores.writable(self.url).fetch(self.url_of(name))

    def get(self, name: object, kind: type[T]) -> T | None:
        """Return the record in a file, or None if there is no such file. Raises JobError."""
        data = self.read(name)
        return None if data is None else decode_record(data, kind, self.url_of(name))

    def has(self, name: object) -> bool:
        """Tell whether a file exists."""
        try:
            self.stores.of(self.url).stat(self.url_of(name))
        except NotInStorage:
            return False
        return True

    def put(self, name: object, value: bytes | Struct = b"") -> None:
        """Write a file, replacing any that exists."""
        self.stores.writable(self.url).write(self.url_of(name), _encoded(value))

    def create(self, name: object, value: bytes | Struct = b"") -> bool:
        """Write a file atomically unless it exists, and tell whether it was written."""
        return self.stores.writable(self.url).create(self.url_of(name), _encoded(value))

    def remove(self, name: object) -> None:
        """Delete a file, if it exists."""
        self.stores.writable(self.url).remove(self.url_of(name))

    def entries(self) -> list[Entry]:
        """List the files at any depth, without temporary ones."""
        return [x for x in self.stores.of(self.url).walk(self.url) if not is_junk_file(x.name)]

    def names(self) -> list[str]:
        """Return the sorted names of the files."""
        return sorted(each.name for each in self.entries())


def _encoded(value: bytes | Struct) -> bytes:
    return value if isinstance(value, bytes) else msgspec.json.encode(value)


@contextmanager
def renewing(lease: float, renew: Callable[[], object]) -> Iterator[None]:
    """Call `renew` from a new thread, four times in each lease, until the block ends."""
    done = threading.Event()

    def run() -> None:
        while not done.wait(lease / _RENEWALS_PER_LEASE):
            with suppress(StorageError):  # the next renewal is still in time
                renew()

    thread = threading.Thread(target=run, name="cortex-lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class _LockRecord(Struct, frozen=True):
    """Describes one holder of a `StorageLock`."""

    holder: str
    deaths: int  # how many earlier holders have died
    beat: int = 0
    is_released: bool = False


class StorageLock:
    """Lets one process at a time take a step, and another take over when that one has died.

    Each holder creates the next numbered file in the folder, and keeps changing it. A holder whose
    file is seen not to change for a whole lease is dead, so no two machines' clocks are compared.
    One thread at a time may use an instance.
    """

    def __init__(self, folder: StateFolder, lease: float) -> None:
        self._folder, self._lease = folder, lease
        self._number, self._record = 0, _LockRecord("", 0)
        self._seen: tuple[_LockRecord, float] | None = None  # another holder, and since when

    @property
    def deaths(self) -> int:
        """Return how many earlier holders have died with the lock."""
        return self._record.deaths

    def try_acquire(self) -> bool:
        """Take the lock if it is free or its holder is dead. Raises StorageError."""
        seen, self._seen = self._seen, None  # an outage says nothing of the holder
        last = max((int(x) for x in self._folder.names() if x.isdecimal()), default=-1)
        found = self._folder.get(last, _LockRecord) if last >= 0 else None
        deaths = found.deaths if found else 0
        if found and not found.is_released:
            since = seen[1] if seen and seen[0] == found else monotonic()
            if monotonic() < since + self._lease:
                self._seen = found, since
                return False
            deaths += 1
        self._number, self._record = last + 1, _LockRecord(uuid.uuid4().hex, deaths)
        self._folder.create(self._number, self._record)
        # Read it back, as a PUT that the S3 client has repeated fails against its own first try.
        return self._folder.get(self._number, _LockRecord) == self._record

    @contextmanager
    def held(self, on_loss: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Keep an acquired lock until the block ends. Call `on_loss` if another takes it over."""

        def renew() -> None:
            self._record = replace(self._record, beat=self._record.beat + 1)
            self._folder.put(self._number, self._record)
            if self._folder.has(self._number + 1):
                on_loss()

        try:
            with renewing(self._lease, renew):
                yield
        finally:
            with suppress(StorageError):
                self._folder.put(self._number, replace(self._record, is_released=True))

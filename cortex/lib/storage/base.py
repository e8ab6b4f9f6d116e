"""The seam between Cortex Serve and a place that holds files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from msgspec import Struct
from msgspec.structs import astuple

MAX_FILES = 100_000
CHUNK_BYTES = 1024**2


class Entry(Struct, frozen=True, eq=False):
    name: str  # relative to the folder that was listed
    url: str
    size: int
    tag: str  # changes when the content does
    modified: float = 0.0  # in epoch seconds. The same content written again is the same entry

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Entry) and astuple(self)[:-1] == astuple(other)[:-1]

    def __ne__(self, other: object) -> bool:
        return not self == other  # a Struct's own would go by identity

    def __hash__(self) -> int:
        return hash(astuple(self)[:-1])


class Storage(Protocol):
    def origin(self) -> str:
        """Tells apart two stores in which the same URL means different things."""

    def stat(self, url: str) -> Entry:
        """The file at `url`. Raises NotInStorage if there is none, as for a folder."""

    def walk(self, url: str) -> Iterator[Entry]:
        """Every file below the folder `url`, and nothing of its neighbours."""

    def read(self, entry: Entry, start: int, stop: int) -> Iterator[bytes]:
        """Bytes `start` to `stop`. Raises ObjectChanged unless the file is as it was listed."""

    def write(self, url: str, data: bytes) -> None:
        """Replace the file in one step."""


class Writable(Storage, Protocol):
    """Where the server also keeps files of its own."""

    def write_private(self, url: str, data: bytes) -> None:
        """`write`, for its owner alone to read."""

    def create(self, url: str, data: bytes) -> bool:
        """`write`, unless there is a file. Of several that race, one gets True."""

    def upload(self, url: str, file: Path) -> None:
        """`write`, for what may not fit in memory."""

    def fetch(self, url: str) -> bytes | None:
        """The whole of a file that may be absent, or being replaced."""

    def starting_with(self, start: str) -> Iterator[Entry]:
        """Every file whose URL starts so."""

    def remove(self, url: str) -> None:
        """It may be gone already."""


def is_junk_file(name: str) -> bool:
    """Whether this is something that a desktop or a tool leaves beside the real files."""
    parts = name.split("/")
    return (
        "__MACOSX" in parts
        or parts[-1] in (".DS_Store", "Thumbs.db")
        or parts[-1].startswith("._")
        or parts[-1].endswith("_$folder$")
    )

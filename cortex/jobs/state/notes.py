"""The bodies of messages: a line of JSON, and after a batch's, its rows."""

from typing import cast

import msgspec
from msgspec import Struct

from cortex.jobs.state.folder import FORMAT, decoded
from cortex.jobs.state.records import CellType


class Table(Struct, frozen=True):
    """Its rows are one JSON array of arrays of cells."""

    columns: tuple[str, ...]
    has_header: bool = True
    is_text: bool = True  # each cell, as in CSV
    decimal: str = "."
    types: tuple[CellType, ...] = ()  # for a predictor
    doubts: dict[str, str] = {}  # why a column's type is unclear, unless the predictor declares it
    is_header_assumed: bool = False  # nothing in the file shows that its first row is no data
    implied: tuple[str, ...] = ()  # columns that the file does not store, such as partitions


class BatchNote(Struct, frozen=True, tag="batch"):
    api: str
    job: str
    round: int
    index: int
    first: int = 0  # the number of its first row
    count: int = 0  # 0: it is in storage
    table: Table | None = None  # None: each row is a line of JSON
    format: int = FORMAT


class RequestNote(Struct, frozen=True, tag="request"):
    api: str
    id: str
    format: int = FORMAT


Note = BatchNote | RequestNote


class Batch(Struct, frozen=True):
    note: BatchNote
    rows: bytes


def write_note(note: Struct, rest: bytes = b"") -> bytes:
    return b"%b\n%b" % (msgspec.json.encode(note), rest)


def read_note(body: bytes, place: str) -> tuple[Note, bytes]:
    """Raises JobError."""
    line, _, rest = body.partition(b"\n")
    return decoded(line, cast(type[Note], Note), place), rest

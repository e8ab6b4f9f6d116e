"""A job's records. docs/job-formats.md says where each lies."""

from typing import Any, Literal, cast

import msgspec
from msgspec import Struct

from cortex.config.spec import QueueSpec
from cortex.jobs.state.folder import FORMAT, decode_record

MAX_BATCH_ROWS = 100_000
MAX_TIMEOUT = 365 * 24 * 3600

# "values" is Cortex's way with JSON: one value after another, of which an array is just one.
InputFormat = Literal["jsonl", "json", "values", "csv", "parquet"]
Orient = Literal["records", "values", "columns", "index", "split", "table"]  # as in pandas
CellType = Literal["text", "integer", "number", "boolean"]
JobOutcome = Literal[
    "succeeded",
    "completed_with_failures",
    "enqueue_failed",
    "worker_error",
    "unexpected_error",
    "timed_out",
    "stopped",
]
COMPLETE = ("succeeded", "completed_with_failures")


class InputFile(Struct, frozen=True):
    url: str
    size: int
    tag: str
    partition: dict[str, str | None] = {}  # from the names of its folders


class InputList(Struct, frozen=True):
    files: list[InputFile]
    # Without it, an unclear header, type or orient is taken in the likeliest way. A job keeps
    # the rule that it was submitted under, as it cannot be given a flag when it resumes.
    stops_on_doubt: bool = False


class ReadOptions(Struct, frozen=True):
    """None is told from each file."""

    format: InputFormat | None = None
    usual_format: InputFormat | None = None  # of a file whose name does not tell
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    has_header: bool | None = None
    has_quotes: bool = True
    types: dict[str, CellType] = {}
    orient: Orient | None = None


class JobOptions(Struct, frozen=True):
    """What is asked for, beside the input."""

    config: dict[str, Any] = {}
    reading: ReadOptions = ReadOptions()
    columns: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    model: str | None = None
    output: str | None = None  # None: in the job's own folder
    output_format: Literal["jsonl", "csv"] = "jsonl"
    batch_size: int | None = None
    max_tries: int | None = None


class JobRecord(Struct, frozen=True):
    id: str
    api_name: str
    api_id: str
    is_task: bool
    target: str  # and `api`: where `cortex job retry` finds the predictor
    api: str | None
    queue: QueueSpec
    order: JobOptions
    inputs: str  # a digest of the files' names and versions
    batch_size: int
    max_tries: int
    format: int = FORMAT


class RoundStart(Struct, frozen=True):
    time: float
    workers: int
    timeout: float | None


class EnqueueState(Struct, frozen=True):
    batches: int = 0  # all before this one have been sent, or need not be
    is_done: bool = False
    repeats: int = 0  # how often the queue has lost some


class InputSize(Struct, frozen=True):
    batches: int
    rows: int


class RoundEnd(Struct, frozen=True):
    outcome: JobOutcome
    time: float
    error: str | None = None


class WorkerStatus(Struct, frozen=True):
    """Of one worker in one round."""

    initializing: int
    running: int
    is_busy: bool
    until: float = 0.0


class PinnedVersion(Struct, frozen=True):
    version: str
    digest: str


class PinnedModels(Struct, frozen=True):
    models: dict[str, list[PinnedVersion]]  # each one's latest first


class OutputOwner(Struct, frozen=True):
    """In an output folder."""

    job_id: str
    state: str
    format: int = FORMAT


# The bodies of messages: a line of JSON, and after a batch's, its rows.


class TableSchema(Struct, frozen=True):
    """Its rows are one JSON array of arrays of cells."""

    columns: tuple[str, ...]
    has_header: bool = True
    is_text: bool = True  # each cell, as in CSV
    decimal: str = "."
    types: tuple[CellType, ...] = ()  # for a predictor
    doubts: dict[str, str] = {}  # why a column's type is unclear, unless the predictor declares it
    is_header_assumed: bool = False  # nothing in the file shows that its first row is no data
    implied: tuple[str, ...] = ()  # columns that the file does not store, such as partitions


class BatchHeader(Struct, frozen=True, tag="batch"):
    api: str
    job: str
    round: int
    index: int
    first: int = 0  # the number of its first row
    count: int = 0  # 0: it is in storage
    table: TableSchema | None = None  # None: each row is a line of JSON
    format: int = FORMAT


class RequestHeader(Struct, frozen=True, tag="request"):
    api: str
    id: str
    format: int = FORMAT


MessageHeader = BatchHeader | RequestHeader


class JobBatch(Struct, frozen=True):
    note: BatchHeader
    rows: bytes


def encode_message(note: Struct, rest: bytes = b"") -> bytes:
    return b"%b\n%b" % (msgspec.json.encode(note), rest)


def decode_message(body: bytes, place: str) -> tuple[MessageHeader, bytes]:
    """Raises JobError."""
    line, _, rest = body.partition(b"\n")
    return decode_record(line, cast(type[MessageHeader], MessageHeader), place), rest

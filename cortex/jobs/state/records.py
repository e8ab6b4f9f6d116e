"""Defines the JSON records that jobs and async requests store, and their queue messages.

A record with no `format` field has the format of its job. Field names must not change, and a new
field needs a default under which a job that is half done resumes with the same rows.

A message's body is a header, as one line of JSON, and then any rows:

    {"type":"batch","api":"iris","job":"01a2...","round":0,"index":2,"first":200,"count":100,...}
    {"type":"request","api":"iris","id":"5b0c...","format":1}
"""

import time
from typing import Any, Literal, TypeVar, cast

import msgspec
from msgspec import Raw, Struct, field

from cortex.config.spec import QueueSpec
from cortex.lib.errors import JobError
from cortex.lib.table.cells import CellType

FORMAT = 1
MAX_BATCH_ROWS = 100_000
MAX_TIMEOUT = 365 * 24 * 3600
OWNER_FILE = "_job.json"
_MAX_ERROR_LENGTH = 20_000  # enough for a traceback

T = TypeVar("T")

# "values" is JSON values one after another, where an array is one row, as in `delimited_files`.
InputFormat = Literal["jsonl", "json", "values", "csv", "parquet"]
OutputFormat = Literal["jsonl", "csv", "parquet"]
Orient = Literal["records", "values", "columns", "index", "split", "table"]  # as in pandas
JobOutcome = Literal[
    "succeeded",
    "completed_with_failures",
    "enqueue_failed",
    "worker_error",
    "unexpected_error",
    "timed_out",
    "stopped",
]


class ReadOptions(Struct, frozen=True):
    """Says how to read a job's files. What is None is detected from each file."""

    format: InputFormat | None = None
    usual_format: InputFormat | None = None  # for a file whose name gives no format
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    has_header: bool | None = None
    has_quotes: bool = True
    types: dict[str, CellType] = {}
    orient: Orient | None = None


class JobOptions(Struct, frozen=True):
    """Holds all that a job is submitted with, apart from its input."""

    config: dict[str, Any] = {}
    reading: ReadOptions = ReadOptions()
    columns: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    model: str | None = None
    output: str | None = None  # None: in the job's state folder
    output_format: OutputFormat = "jsonl"
    batch_size: int | None = None
    max_tries: int | None = None


class JobRecord(Struct, frozen=True, rename={"options": "order", "input_digest": "inputs"}):
    """Describes a job. It is written once, as `job.json`."""

    id: str
    api_name: str
    api_id: str
    is_task: bool
    target: str  # with `api`, where `cortex job retry` finds the predictor
    api: str | None
    queue: QueueSpec
    options: JobOptions
    input_digest: str  # a hash of the files' names and versions
    batch_size: int
    max_tries: int
    format: int = FORMAT


class InputFile(Struct, frozen=True):
    """Identifies one version of an input file."""

    url: str
    size: int
    tag: str
    partition: dict[str, str | None] = {}  # the columns that its folders' names give


class InputList(Struct, frozen=True):
    """Lists a job's input files."""

    files: list[InputFile]
    # If false, an unclear header, type or orient is read in the likeliest way. A job keeps the
    # rule that it was submitted under, as it cannot be given a flag when it resumes.
    stops_on_doubt: bool = False


class InputSize(Struct, frozen=True):
    """Counts a job's batches and rows, once its input has been read to the end."""

    batches: int
    rows: int


class KeptTypes(Struct, frozen=True):
    """Says where a job's Parquet results get the types of kept columns. Others are as in JSON."""

    copied: tuple[str, ...] = ()  # those that are in kept.parquet
    decimals: tuple[str, ...] = ()  # the files' decimal marks, if all files are CSV


class PinnedVersion(Struct, frozen=True):
    """Identifies a model version and the content of its files."""

    version: str
    digest: str


class PinnedModels(Struct, frozen=True):
    """Lists the model versions that every worker of a job must use."""

    models: dict[str, list[PinnedVersion]]  # by model, the latest first


class OutputOwner(Struct, frozen=True):
    """Names the job that an output folder belongs to, and that job's state folder."""

    job_id: str
    state: str
    format: int = FORMAT


class RoundStart(Struct, frozen=True):
    """Says when a round of a job began, and with what workers and timeout."""

    time: float
    workers: int
    timeout: float | None


class RoundEnd(Struct, frozen=True):
    """Says how and when a round of a job ended."""

    outcome: JobOutcome
    time: float
    error: str | None = None

    @property
    def is_complete(self) -> bool:
        """Tell whether every row has a result or an error."""
        return self.outcome in ("succeeded", "completed_with_failures")


class EnqueueState(Struct, frozen=True):
    """Says how many of a round's batches have been queued."""

    batches: int = 0  # all before this index have been sent, or need not be
    is_done: bool = False
    repeats: int = 0  # how often the queue has lost some


class RunnerCounts(Struct, frozen=True):
    """Counts one worker's runner processes in a round. It is valid until the time `until`."""

    initializing: int
    running: int
    is_busy: bool
    until: float = 0.0


class RequestMetadata(Struct, frozen=True):
    """Holds an async request's headers and query. It is stored as the line before the body."""

    headers: dict[str, str]
    query: list[tuple[str, str]] = []
    format: int = FORMAT


class CallResult(Struct, frozen=True):
    """Holds the JSON result or the error of one call, such as an async request."""

    time: float = field(default_factory=time.time)
    result: Raw = Raw(b"null")
    version: str | None = None
    error: str | None = None  # as /predict would tell its caller
    cause: str | None = None  # the real cause, for the API's owner
    format: int = FORMAT


class FailedMessage(Struct, frozen=True):
    """Holds a copy of a queue message that could not be processed."""

    id: str
    error: str
    body: str
    format: int = FORMAT


class TableSchema(Struct, frozen=True):
    """Describes the columns of a batch whose rows are one JSON array of arrays of cells."""

    columns: tuple[str, ...]
    has_header: bool = True
    is_text: bool = True  # every cell is a string, as in CSV
    decimal: str = "."
    types: tuple[CellType, ...] = ()  # empty for a model with no code, whose signature has them
    doubts: dict[str, str] = {}  # by column, why its type is unclear
    is_header_assumed: bool = False  # nothing in the file shows that its first row is not data
    implied: tuple[str, ...] = ()  # columns that the file does not store, such as partitions


class BatchHeader(Struct, frozen=True, tag="batch"):
    """Is the first line of the message that carries a batch of rows."""

    api: str
    job: str
    round: int
    index: int
    first: int = 0  # the number of its first row
    count: int = 0  # 0: the whole message is in the job's `batches/` folder
    table: TableSchema | None = None  # None: each row is a line of JSON
    format: int = FORMAT


class RequestHeader(Struct, frozen=True, tag="request"):
    """Is the whole message for an async request, whose body is in storage."""

    api: str
    id: str
    format: int = FORMAT


MessageHeader = BatchHeader | RequestHeader


class JobBatch(Struct, frozen=True):
    """Holds a batch's header and its encoded rows."""

    header: BatchHeader
    rows: bytes


class NewerFormat(JobError):
    """A record or message was written by a later release."""


class _Versioned(Struct):
    """Reads only the format of a record."""

    format: int = FORMAT


def decode_record(data: bytes, kind: type[T], place: str) -> T:
    """Decode a record. Raises JobError, whose message names `place`."""
    try:
        if (found := msgspec.json.decode(data, type=_Versioned).format) <= FORMAT:
            return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise JobError(f"{place} cannot be read: {error}") from None
    raise NewerFormat(
        f"{place} has format {found}, and this Cortex Serve reads {FORMAT}; upgrade it"
    )


def encode_message(header: Struct, rest: bytes = b"") -> bytes:
    """Return the header as a line of JSON, followed by `rest`."""
    return b"%b\n%b" % (msgspec.json.encode(header), rest)


def decode_message(body: bytes, place: str = "the message") -> tuple[MessageHeader, bytes]:
    """Return a message's header and what follows it. Raises JobError."""
    line, _, rest = body.partition(b"\n")
    return decode_record(line, cast(type[MessageHeader], MessageHeader), place), rest


def storable(error: str) -> str:
    """Shorten an error's text, and replace the unpaired surrogates that UTF-8 cannot hold."""
    return error[:_MAX_ERROR_LENGTH].encode(errors="replace").decode()

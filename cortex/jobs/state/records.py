"""A job's records. docs/job-formats.md says where each lies."""

from typing import Any, Literal

from msgspec import Struct

from cortex.jobs.state.folder import FORMAT
from cortex.lib.spec.api_spec import QueueSpec

MAX_BATCH_ROWS = 100_000
MAX_TIMEOUT = 365 * 24 * 3600

# "values" is Cortex's way with JSON: one value after another, of which an array is just one.
InputFormat = Literal["jsonl", "json", "values", "csv", "parquet"]
Orient = Literal["records", "values", "columns", "index", "split", "table"]  # as in pandas
CellType = Literal["text", "integer", "number", "boolean"]
Outcome = Literal[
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


class Inputs(Struct, frozen=True):
    files: list[InputFile]
    # Without it, an unclear header, type or orient is taken in the likeliest way. A job keeps
    # the rule that it was submitted under, as it cannot be given a flag when it resumes.
    stops_on_doubt: bool = False


class Reading(Struct, frozen=True):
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


class Order(Struct, frozen=True):
    """What is asked for, beside the input."""

    config: dict[str, Any] = {}
    reading: Reading = Reading()
    columns: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    model: str | None = None
    output: str | None = None  # None: in the job's own folder
    output_format: Literal["jsonl", "csv"] = "jsonl"
    batch_size: int | None = None
    max_tries: int | None = None


class Record(Struct, frozen=True):
    id: str
    api_name: str
    api_id: str
    is_task: bool
    target: str  # and `api`: where `cortex job retry` finds the predictor
    api: str | None
    queue: QueueSpec
    order: Order
    inputs: str  # a digest of the files' names and versions
    batch_size: int
    max_tries: int
    format: int = FORMAT


class Start(Struct, frozen=True):
    time: float
    workers: int
    timeout: float | None


class Sent(Struct, frozen=True):
    batches: int = 0  # all before this one have been sent, or need not be
    is_done: bool = False
    repeats: int = 0  # how often the queue has lost some


class Total(Struct, frozen=True):
    batches: int
    rows: int


class Ending(Struct, frozen=True):
    outcome: Outcome
    time: float
    error: str | None = None


class Presence(Struct, frozen=True):
    """Of one worker in one round."""

    initializing: int
    running: int
    is_busy: bool
    until: float = 0.0


class Pinned(Struct, frozen=True):
    version: str
    digest: str


class Pins(Struct, frozen=True):
    models: dict[str, list[Pinned]]  # each one's latest first


class Owner(Struct, frozen=True):
    """In an output folder."""

    job_id: str
    state: str
    format: int = FORMAT

"""What a worker and its runner say to each other."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from cortex.config.options import RunOptions
from cortex.jobs.state.records import JobBatch, JobOptions, PinnedModels
from cortex.jobs.state.requests import RequestMetadata
from cortex.lib.metrics.prometheus import Snapshot

if TYPE_CHECKING:
    from cortex.config.spec import ApiSpec
    from cortex.core.context import Body
    from cortex.core.loading import Rehearsal


class Translation(Struct, frozen=True):
    """What `/predict` knows, and jobs do not. Both must be functions of a module."""

    rehearse: "Rehearsal"
    body: Callable[[bytes, Mapping[str, str], "ApiSpec"], tuple["Body", Mapping[str, str]]]


class Assignment(Struct, frozen=True):
    options: RunOptions
    translation: Translation
    seats: int  # runners that share this machine's cores
    job_spec: Mapping[str, Any] | None = None  # None: it answers async requests
    order: JobOptions = JobOptions()
    max_tries: int = 1
    pins: PinnedModels | None = None


class Work(Struct, frozen=True):
    batch: JobBatch | None  # None: the same as last time
    places: Sequence[int]


class Call(Struct, frozen=True):
    id: str
    body: bytes = b"null"
    envelope: RequestMetadata | None = None  # None: the body is JSON, and nobody wants the result
    is_last: bool = False  # it is for `on_job_complete`


class Loaded(Struct, frozen=True):
    pins: PinnedModels


class Worked(Struct, frozen=True):
    lines: bytes
    failed: int


class Called(Struct, frozen=True):
    result: bytes = b"null"
    version: str | None = None
    error: str | None = None  # fit for a caller
    cause: str | None = None


class Trouble(Struct, frozen=True):
    problem: str
    is_passing: bool  # and nothing to do with the work


class Reply(Struct, frozen=True):
    content: Loaded | Worked | Called | Trouble
    metrics: Snapshot

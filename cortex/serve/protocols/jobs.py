"""Answers the routes of jobs (submit, status and stop) and those of async requests."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from cortex.config.options import RunOptions
from cortex.config.spec import ApiSpec
from cortex.core.api import Api
from cortex.core.bodies import bounded_json, inflated
from cortex.core.http import JSON, HttpRequest, Reply, error_reply, parse_fields
from cortex.jobs.inputs.listing import Glob, as_inputs
from cortex.jobs.service import JobService, OutputTaken, stop_job
from cortex.jobs.state.jobs import Round
from cortex.jobs.state.records import (
    MAX_BATCH_ROWS,
    MAX_TIMEOUT,
    CallResult,
    InputFile,
    JobOptions,
    Orient,
    OutputFormat,
    ReadOptions,
    RequestMetadata,
    RoundStart,
)
from cortex.jobs.status import job_spec, public_status
from cortex.lib.errors import (
    Conflict,
    HTTPError,
    InputError,
    JobError,
    NoRoom,
    ServerFault,
    StorageError,
    StorageUnavailable,
    Unavailable,
)
from cortex.lib.log import timestamp
from cortex.lib.storage.stores import Entry, Stores
from cortex.lib.table.cells import CellType
from cortex.lib.tensor.json_codec import RawJson, read_json, write_json
from cortex.lib.wording import one_line, quote, redact, without_arns

MAX_CONFIG_DEPTH = 64
MAX_PATHS = 1_000_000  # the most files that one job may list

_TEXT = "text/plain; charset=utf-8"
_Names = Annotated[tuple[Annotated[str, Meta(max_length=4096)], ...], Meta(max_length=1000)]
_Globs = Annotated[tuple[str, ...], Meta(max_length=100)]


class _Source(Struct, kw_only=True, forbid_unknown_fields=True):
    """Gives the schema that every source of a job's rows shares."""

    batch_size: Annotated[int, Meta(ge=1, le=MAX_BATCH_ROWS)] | None = None


class ItemList(_Source, kw_only=True):
    """Gives the schema of rows that come in the request itself."""

    items: Annotated[list[Any], Meta(min_length=1)]


class FileList(_Source, kw_only=True):
    """Gives the schema of a choice of files."""

    s3_paths: _Names
    includes: _Globs | None = None
    excludes: _Globs | None = None


class _RedrivePolicy(Struct, forbid_unknown_fields=True):
    """Gives the schema of `sqs_dead_letter_queue`. Only the number of tries is used."""

    max_receive_count: Annotated[int, Meta(ge=1, le=100)]
    arn: str = ""


class TaskSubmission(Struct, kw_only=True, forbid_unknown_fields=True):
    """Gives the schema of the body that starts a task."""

    timeout: Annotated[int, Meta(ge=1, le=MAX_TIMEOUT)] | None = None
    config: dict[str, Any] | None = None
    workers: Literal[1] = 1


class BatchSubmission(TaskSubmission, kw_only=True):
    """Gives the schema of the body that starts a batch job."""

    workers: Annotated[int, Meta(ge=1)]  # type: ignore[assignment]
    item_list: ItemList | None = None
    file_path_lister: FileList | None = None
    delimited_files: FileList | None = None
    sqs_dead_letter_queue: _RedrivePolicy | None = None
    output: Annotated[str, Meta(max_length=4096)] | None = None
    output_format: OutputFormat = "jsonl"
    keep: _Names = ()
    columns: _Names = ()
    types: Annotated[dict[str, CellType], Meta(max_length=1000)] = {}
    header: bool | None = None
    orient: Orient | None = None
    model: Annotated[str, Meta(max_length=128)] | None = None


class JobTranslator:
    """The `Translator` of these routes. Raises StartError if the jobs' storage cannot be used."""

    def __init__(self, spec: ApiSpec, options: RunOptions, stores: Stores) -> None:
        self._service = JobService(spec, options, stores)
        self._service.check_storage()

    def answer(self, http: HttpRequest, api: Api) -> Reply:
        """Answer a request about a job or an async request."""
        with storage_errors():
            if http.route.action == "job":
                return _answer_job(http, api.spec, self._service)
            if http.route.action == "accept":
                return _accept_request(http, api.spec, self._service)
            id = http.trimmed_path().rpartition("/")[2].lower()
            return _request_status(id, self._service.requests.look_up(id))

    def encode_error(self, error: HTTPError, http: HttpRequest, api: Api) -> Reply:
        """Return the reply for an error."""
        return error_reply(error)


@contextmanager
def storage_errors() -> Iterator[None]:
    """Turn a failure of storage into a 5xx. Its cause names our paths, so it is only logged."""
    try:
        yield
    except StorageError as error:
        raise Unavailable("storage or the queue cannot be used; try again", str(error)) from None
    except JobError as error:
        raise ServerFault("a stored record cannot be read", str(error)) from None


def _accept_request(http: HttpRequest, spec: ApiSpec, service: JobService) -> Reply:
    query = parse_fields(http.query_string).multi_items()
    id = service.requests.accept(RequestMetadata(dict(http.headers), query), http.data)
    headers = [("Location", f"{http.path.rstrip('/')}/{id}")]
    if spec.kind == "async":
        return Reply(200, write_json({"id": id}), JSON, headers)
    headers.append(("Preference-Applied", "respond-async"))
    return Reply(202, write_json({"id": id}), JSON, headers)


def _request_status(id: str, found: CallResult | str | None) -> Reply:
    if found is None:
        raise HTTPError(404, "there is no such request, or its result has expired")
    body: dict[str, object] = {"id": id, "status": found}
    headers = [("Cache-Control", "no-store")]
    if isinstance(found, CallResult):
        if found.error is None:
            body |= {"status": "completed", "result": RawJson(bytes(found.result))}
        else:
            body |= {"status": "failed", "error": found.error}
        body["timestamp"] = timestamp(found.time)
        if found.version and found.version.isascii() and found.version.isprintable():
            headers.append(("X-Model-Version", found.version))
    return Reply(200, write_json(body), JSON, headers)


def _answer_job(http: HttpRequest, spec: ApiSpec, service: JobService) -> Reply:
    query = {key.lower(): value for key, value in parse_fields(http.query_string).items()}
    if http.method == "POST":
        is_dry_run = query.get("dryrun", "false").lower() not in ("false", "0")
        return _submit(bounded_json(inflated(http, spec), spec), spec, service, is_dry_run)
    if (id := query.get("jobid")) is None:
        if http.method == "DELETE":
            raise InputError("say which job to stop, with ?jobID=")
        message = (
            "submit a job by sending a POST request to this endpoint; GET ?jobID= has its status"
        )
        active = [id for id, _ in service.jobs.active()]
        return Reply(200, write_json({"name": spec.name, "message": message, "jobs": active}))
    if (job := service.jobs.find(id.strip().lower())) is None:
        raise HTTPError(404, f"there is no job {quote(id)}")
    if http.method != "DELETE":
        return Reply(200, write_json(_status(job.latest(), spec, http)))
    if not stop_job(job.latest()):
        raise InputError(f"job {job.id} has ended already")
    return Reply(200, write_json({"message": f"stopped job {job.id}"}))


def _status(round: Round, spec: ApiSpec, http: HttpRequest) -> dict[str, object]:
    status = public_status(round)
    scheme = "https" if http.headers.get("x-forwarded-proto") == "https" else "http"
    return {
        "job_status": status,
        "api_spec": {"name": spec.name, "kind": status["kind"], "id": spec.id},
        "endpoint": f"{scheme}://{http.headers.get('host') or 'localhost'}{http.trimmed_path()}",
    }


def _submit(data: bytes, spec: ApiSpec, service: JobService, is_dry_run: bool) -> Reply:
    given = _read_submission(data, TaskSubmission if spec.kind == "task" else BatchSubmission)
    if given.workers > spec.jobs.max_workers:
        raise InputError(f"workers: at most {spec.jobs.max_workers} (jobs.max_workers)")
    if not is_dry_run and len(service.jobs.active()) >= spec.jobs.max_active:
        raise Unavailable("too many jobs have not ended (jobs.max_active); try again")
    start = RoundStart(time.time(), given.workers, given.timeout)
    if isinstance(given, BatchSubmission):
        return _submit_batch(given, start, service, is_dry_run)
    if is_dry_run:
        return Reply(200, b"validations passed\n", _TEXT)
    round = service.submit_task(JobOptions(given.config or {}), start)
    return Reply(200, write_json(job_spec(round)))


def _read_submission(data: bytes, kind: type[TaskSubmission]) -> TaskSubmission:
    try:
        given = msgspec.convert(read_json(data.strip() or b"{}"), kind)
    except msgspec.ValidationError as error:
        raise InputError(one_line(str(error).replace("`", "").replace("$.", ""))) from None
    level: list[Any] = [given.config]  # the values at one depth
    for _ in range(MAX_CONFIG_DEPTH):
        inner = (x.values() if isinstance(x, dict) else x for x in level if type(x) in (dict, list))
        level = [item for items in inner for item in items]
    if level:
        raise InputError(f"config is nested more than {MAX_CONFIG_DEPTH} levels deep")
    return given


def _submit_batch(
    given: BatchSubmission, start: RoundStart, service: JobService, is_dry_run: bool
) -> Reply:
    sources = [x for x in (given.item_list, given.file_path_lister, given.delimited_files) if x]
    if len(sources) != 1:
        raise InputError('give one of "item_list", "file_path_lister" and "delimited_files"')
    source, redrive = sources[0], given.sqs_dead_letter_queue
    options = JobOptions(
        config=given.config or {},
        reading=ReadOptions(
            usual_format="values", has_header=given.header, types=given.types, orient=given.orient
        ),
        columns=given.columns,
        keep=given.keep,
        model=given.model,
        output=service.allowed_prefixes.admit(given.output).rstrip("/") if given.output else None,
        output_format=given.output_format,
        batch_size=source.batch_size,
        max_tries=redrive.max_receive_count if redrive else None,
    )
    files: list[InputFile] = []
    with _as_input_errors():
        if not isinstance(source, FileList):
            items, paths = source.items, []
        elif source is given.delimited_files:
            files = as_inputs(_list_files(source, service))
            items, paths = [], [each.url for each in files]
            service.check_input(files, options)
        else:
            items = paths = [each.url for each in _list_files(source, service)]
    if is_dry_run:
        text = "".join(f"{line}\n" for line in (*paths, "validations passed"))
        return Reply(200, text.encode(errors="replace"), _TEXT)
    try:
        if files:
            round = service.submit_files(files, options, start)
        else:
            round = service.submit_items(_lines(items), options, start)
    except JobError as error:
        kind = Conflict if isinstance(error, OutputTaken) else InputError
        raise kind(redact(str(error))) from None
    return Reply(200, write_json(job_spec(round)))


def _list_files(source: FileList, service: JobService) -> list[Entry]:
    try:
        globs = [list(map(Glob, each or ())) for each in (source.includes, source.excludes)]
    except ValueError as error:
        raise InputError(str(error)) from None
    every = service.allowed_prefixes.files(service.jobs.root.stores, source.s3_paths, *globs)
    if not (found := list(islice(every, MAX_PATHS + 1))):
        raise InputError("no file matches s3_paths, includes and excludes")
    if len(found) > MAX_PATHS:
        raise InputError(f"more than {MAX_PATHS:,} files match; submit them in several jobs")
    return found


def _lines(items: list[Any]) -> bytes:
    """Return the items as JSON lines."""
    try:
        return "\n".join(map(json.JSONEncoder(separators=(",", ":")).encode, items)).encode()
    except RecursionError:
        raise InputError("an item is nested too deeply") from None


@contextmanager
def _as_input_errors() -> Iterator[None]:
    """Turn a failure of storage into a 400 with its cause, for paths that the caller named."""
    try:
        yield
    except (StorageUnavailable, NoRoom):
        raise
    except (StorageError, JobError) as error:
        raise InputError(without_arns(str(error))) from None

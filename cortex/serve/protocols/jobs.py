"""Reads the body that submits a job."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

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
    CellType,
    InputFile,
    JobOptions,
    Orient,
    ReadOptions,
    RequestMetadata,
    RoundStart,
)
from cortex.jobs.status import job_spec, public_status, timestamp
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
from cortex.lib.storage.base import Entry
from cortex.lib.tensor.json_codec import RawJson, read_json, write_json
from cortex.lib.wording import one_line, quote, redact, without_arns

MAX_CONFIG_DEPTH = 64

T = TypeVar("T")
_Few = Annotated[tuple[Annotated[str, Meta(max_length=4096)], ...], Meta(max_length=1000)]
_Globs = Annotated[tuple[str, ...], Meta(max_length=100)]


class _Source(Struct, kw_only=True, forbid_unknown_fields=True):
    batch_size: Annotated[int, Meta(ge=1, le=MAX_BATCH_ROWS)] | None = None


class ItemList(_Source, kw_only=True):
    items: Annotated[list[Any], Meta(min_length=1)]


class Files(_Source, kw_only=True):
    s3_paths: _Few
    includes: _Globs | None = None
    excludes: _Globs | None = None


class _Redrive(Struct, forbid_unknown_fields=True):
    max_receive_count: Annotated[int, Meta(ge=1, le=100)]
    arn: str = ""


class TaskSubmission(Struct, kw_only=True, forbid_unknown_fields=True):
    timeout: Annotated[int, Meta(ge=1, le=MAX_TIMEOUT)] | None = None
    config: dict[str, Any] | None = None
    workers: Literal[1] = 1


class BatchSubmission(TaskSubmission, kw_only=True):
    workers: Annotated[int, Meta(ge=1)]  # type: ignore[assignment]
    item_list: ItemList | None = None
    file_path_lister: Files | None = None
    delimited_files: Files | None = None
    sqs_dead_letter_queue: _Redrive | None = None
    output: Annotated[str, Meta(max_length=4096)] | None = None
    output_format: Literal["jsonl", "csv"] = "jsonl"
    keep: _Few = ()
    columns: _Few = ()
    types: Annotated[dict[str, CellType], Meta(max_length=1000)] = {}
    header: bool | None = None
    orient: Orient | None = None
    model: Annotated[str, Meta(max_length=128)] | None = None


def read_submission(data: bytes, kind: type[T]) -> T:
    try:
        order = msgspec.convert(read_json(data.strip() or b"{}"), kind)
    except msgspec.ValidationError as error:
        raise InputError(one_line(str(error).replace("`", "").replace("$.", ""))) from None
    level: list[Any] = [getattr(order, "config", None)]
    for _ in range(MAX_CONFIG_DEPTH):
        inner = (x.values() if isinstance(x, dict) else x for x in level if type(x) in (dict, list))
        level = [item for items in inner for item in items]
    if level:
        raise InputError(f"config is nested more than {MAX_CONFIG_DEPTH} levels deep")
    return order


# The routes of async requests: accept one, and give its status and result.


def answer_async(http: HttpRequest, api: Api) -> Reply:
    requests, route = job_service_of(api).requests, http.trimmed_path()
    with storage_errors():
        if http.route.action != "accept":
            id = route.rpartition("/")[2].lower()
            return _request_status(id, requests.look_up(id))
        query = parse_fields(http.query_string).multi_items()
        id = requests.accept(RequestMetadata(dict(http.headers), list(query)), http.data)
    headers = [("Location", f"{route.rstrip('/')}/{id}")]
    if api.spec.kind == "async":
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


def job_service_of(api: Api) -> JobService:
    assert isinstance(api.job_service, JobService)
    return api.job_service


@contextmanager
def storage_errors() -> Iterator[None]:
    """The cause goes to the log, as it names the server's own places."""
    try:
        yield
    except StorageError as error:
        raise Unavailable("storage or the queue cannot be used; try again", str(error)) from None
    except JobError as error:
        raise ServerFault("a stored record cannot be read", str(error)) from None


# The routes of a BatchAPI and a TaskAPI: submit, status and stop.

MAX_PATHS = 1_000_000
_TEXT = "text/plain; charset=utf-8"


def answer(http: HttpRequest, api: Api) -> Reply:
    if http.route.action != "job":
        return answer_async(http, api)
    spec, service, method = api.spec, job_service_of(api), http.method
    query = {key.lower(): value for key, value in parse_fields(http.query_string).items()}
    with storage_errors():
        if method == "POST":
            is_dry = query.get("dryrun", "false").lower() not in ("false", "0")
            return _submit(bounded_json(inflated(http, spec), spec), spec, service, is_dry)
        if (id := query.get("jobid")) is None:
            if method == "DELETE":
                raise InputError("say which job to stop, with ?jobID=")
            return Reply(200, write_json(_summary(spec, service)))
        if (job := service.jobs.find(id.strip().lower())) is None:
            raise HTTPError(404, f"there is no job {quote(id)}")
        round = job.latest()
        if method != "DELETE":
            return Reply(200, write_json(_status(round, spec, http)))
        if not stop_job(round):
            raise InputError(f"job {round.job.id} has ended already")
        return Reply(200, write_json({"message": f"stopped job {round.job.id}"}))


def encode_error(error: HTTPError, http: HttpRequest, api: Api) -> Reply:
    return error_reply(error)


def _summary(spec: ApiSpec, service: JobService) -> dict[str, object]:
    message = "submit a job by sending a POST request to this endpoint; GET ?jobID= has its status"
    return {"name": spec.name, "message": message, "jobs": [id for id, _ in service.jobs.active()]}


def _status(round: Round, spec: ApiSpec, http: HttpRequest) -> dict[str, object]:
    status = public_status(round)
    scheme = "https" if http.headers.get("x-forwarded-proto") == "https" else "http"
    return {
        "job_status": status,
        "api_spec": {"name": spec.name, "kind": status["kind"], "id": spec.id},
        "endpoint": f"{scheme}://{http.headers.get('host') or 'localhost'}{http.trimmed_path()}",
    }


def _submit(data: bytes, spec: ApiSpec, service: JobService, is_dry: bool) -> Reply:
    given = read_submission(data, TaskSubmission if spec.kind == "task" else BatchSubmission)
    if given.workers > spec.jobs.max_workers:
        raise InputError(f"workers: at most {spec.jobs.max_workers} (jobs.max_workers)")
    if not is_dry and len(service.jobs.active()) >= spec.jobs.max_active:
        raise Unavailable("too many jobs have not ended (jobs.max_active); try again")
    start = RoundStart(time.time(), given.workers, given.timeout)
    if isinstance(given, BatchSubmission):
        return _submit_batch(given, start, service, is_dry)
    if is_dry:
        return Reply(200, b"validations passed\n", _TEXT)
    begun = service.submit_task(JobOptions(given.config or {}), start)
    return Reply(200, write_json(job_spec(begun)))


def _submit_batch(
    given: BatchSubmission, start: RoundStart, service: JobService, is_dry: bool
) -> Reply:
    sources = [x for x in (given.item_list, given.file_path_lister, given.delimited_files) if x]
    if len(sources) != 1:
        raise InputError('give one of "item_list", "file_path_lister" and "delimited_files"')
    source, redrive = sources[0], given.sqs_dead_letter_queue
    order = JobOptions(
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
    with _callers_fault():
        if not isinstance(source, Files):
            items, paths = source.items, []
        elif source is given.delimited_files:
            files = as_inputs(_found(source, service))
            items, paths = [], [each.url for each in files]
            service.check_input(files, order)
        else:
            items = paths = [each.url for each in _found(source, service)]
    if is_dry:
        text = "".join(f"{line}\n" for line in (*paths, "validations passed"))
        return Reply(200, text.encode(errors="replace"), _TEXT)
    try:
        if files:
            begun = service.submit_files(files, order, start)
        else:
            begun = service.submit_items(_lines(items), order, start)
    except JobError as error:
        raise (Conflict if isinstance(error, OutputTaken) else InputError)(
            redact(str(error))
        ) from None
    return Reply(200, write_json(job_spec(begun)))


def _found(source: Files, service: JobService) -> list[Entry]:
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
    try:
        return "\n".join(map(json.JSONEncoder(separators=(",", ":")).encode, items)).encode()
    except RecursionError:
        raise InputError("an item is nested too deeply") from None


@contextmanager
def _callers_fault() -> Iterator[None]:
    """For places that the caller has named, and so may be told of."""
    try:
        yield
    except (StorageUnavailable, NoRoom):
        raise
    except (StorageError, JobError) as error:
        raise InputError(without_arns(str(error))) from None

"""Defines `cortex job` and its subcommands, and `cortex worker`."""

import gc
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from cortex.cli.job_flags import job_flags, job_options_of, round_flags, worker_flags
from cortex.cli.options import (
    SERVER_DEFAULTS,
    F,
    absolute_path,
    exit_on_error,
    exit_on_interrupt,
    loading_options,
    run_options,
    running_options,
)
from cortex.config.options import ProbeOptions, RunOptions
from cortex.config.spec import ApiSpec
from cortex.config.target import load_spec
from cortex.jobs.inputs.listing import named_files
from cortex.jobs.scheduler import JobRun
from cortex.jobs.service import JobService, resume_job, stop_job
from cortex.jobs.state.folder import StateFolder
from cortex.jobs.state.jobs import JOB_ID, Job, JobStore, Round
from cortex.jobs.state.records import OWNER_FILE, OutputOwner, RoundStart
from cortex.jobs.state.requests import RequestStore
from cortex.jobs.status import failed_rows, job_status
from cortex.jobs.worker import WorkerContext
from cortex.lib.errors import JobError, StartError, StorageError
from cortex.lib.log import configure_logging, indent, logger
from cortex.lib.processes import python_command, reap_all
from cortex.lib.storage import urls
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.storage.stores import Stores
from cortex.lib.wording import quote

_ASYNC = "async"  # in place of JOB, it means the API's async requests
_PROGRESS_LINE_SECONDS = 10.0
_ABORT_SECONDS = 5.0


@click.group()
def job() -> None:
    """Run a predictor over a file of rows, or run a task.

    JOB is a job's id, or its output folder. TARGET is as for `cortex serve`; after JOB, it is
    needed only if the job's state is not in this machine's state folder.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@job.command()
@click.argument("target", required=False)
@job_flags
@round_flags
@running_options
@loading_options
@exit_on_interrupt()
def submit(target: str | None, inputs: list[str], **flags: Any) -> None:
    """Score every row of the input, and wait for the end.

    The exit status is 1 if any row has failed. If it is interrupted, the same command goes on
    where it was. A TaskAPI takes no --input or --output.
    """
    options, job_options = _run_options(target, flags), job_options_of(flags)
    with exit_on_error(options.json_log):
        context = WorkerContext(_load_spec(options), options)
        stores, output = context.store.root.stores, job_options.output
        service = JobService(context.spec, options, stores)
        start = RoundStart(time.time(), flags["workers"], flags["timeout"])
        if context.spec.kind == "task":
            if inputs or output:
                raise click.UsageError("a task has no --input or --output; give it --config")
            round = service.submit_task(job_options, start)
        elif inputs and output:
            any_suffix = job_options.reading.format is not None
            files = named_files(stores, inputs, output, any_suffix=any_suffix)
            round = service.submit_files(files, job_options, start)
        else:
            raise click.UsageError("give both --input and --output")
        _run_and_report(context, round, flags)


def _job_arguments(command: F) -> F:
    """Add the arguments JOB and TARGET, and the flags that load an API."""
    command = running_options(loading_options(command))
    command = click.argument("target", required=False)(command)
    return click.argument("name", metavar="JOB")(command)


@job.command()
@_job_arguments
@click.option("--json", "as_json", is_flag=True, help="Print the status as JSON.")
def status(name: str, target: str | None, **flags: Any) -> None:
    """Say how far a job is."""
    with exit_on_error():
        _print_status(_find_job(name, target, flags).latest(), flags["as_json"])


@job.command()
@_job_arguments
def stop(name: str, target: str | None, **flags: Any) -> None:
    """End a job at once. Its results so far stay, and `retry` goes on from them."""
    with exit_on_error():
        found = _find_job(name, target, flags)
        if not stop_job(found.latest()):
            raise JobError(f"job {found.id} has ended already")
    click.echo(f"stopped job {found.id}")


@job.command()
@_job_arguments
def failures(name: str, target: str | None, **flags: Any) -> None:
    """Print each row that has failed, with its error, as JSON lines.

    With "async" for JOB, it prints the API's async requests that have failed.
    """
    from cortex.lib.tensor.json_codec import write_json  # imports NumPy

    failed: Iterable[object]
    with exit_on_error():
        if name.lower() == _ASYNC:
            failed = _request_store(_run_options(target, flags)).failures()
        else:
            failed = failed_rows(_find_job(name, target, flags))
        for each in failed:
            click.echo(write_json(each))


@job.command()
@_job_arguments
@round_flags
def retry(name: str, target: str | None, **flags: Any) -> None:
    """Run the rows that have failed, or were never reached, with the predictor as it is now.

    With "async" for JOB, it queues the API's failed async requests again.
    """
    options = _run_options(target, flags)
    with exit_on_error(options.json_log):
        if name.lower() == _ASYNC:
            click.echo(f"requests queued again: {_request_store(options).retry()}")
            return
        found = _find_job(name, target, flags)
        if not (target or flags["spec"]):
            options = replace(options, target=found.record.target)
        options = replace(options, api=options.api or found.record.api)
        context = WorkerContext(_load_spec(options), options, root=found.store.root.url)
        if context.spec.name != found.record.api_name:
            raise JobError(f"job {found.id} is of {found.record.api_name}, not {context.spec.name}")
        round = found.latest()
        if not (end := round.ended()) or end.outcome != "succeeded":
            round = resume_job(found, RoundStart(time.time(), flags["workers"], flags["timeout"]))
        _run_and_report(context, round, flags)


@click.command(context_settings=SERVER_DEFAULTS)
@click.argument("target", required=False)
@worker_flags
@running_options
@loading_options
def worker(target: str | None, **flags: Any) -> None:
    """Work on an API's jobs and async requests, with no HTTP server, until stopped.

    TARGET is as for `cortex serve`. With an SQS queue and state in S3, any number of machines can
    share the work.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # process 1 has no default action
    from cortex.serve.queue_worker import run_queue_worker  # imports an HTTP server, for metrics

    options, port = run_options(target, flags), flags["metrics_port"]
    probes = ProbeOptions(absolute_path(flags["readiness_file"]), None, None)
    metrics = None if port is None else (flags["host"] or "127.0.0.1", port)
    try:
        with exit_on_error(options.json_log):
            run_queue_worker(_load_spec(options), options, flags["workers"], probes, metrics)
    except KeyboardInterrupt:
        logger.info("stopped before it was working")


def _run_options(target: str | None, flags: dict[str, Any]) -> RunOptions:
    """Return the options for `cortex job`, whose log is plain text unless JSON is asked for."""
    options = run_options(target, flags)
    return replace(options, json_log=flags["log_format"] == "json", keeps_stdout=True)


def _load_spec(options: RunOptions) -> ApiSpec:
    cache = DownloadCache(options.cache_dir)
    return load_spec(options.target, cache, options.variables, options.api)


def _request_store(options: RunOptions) -> RequestStore:
    if not (spec := _load_spec(options)).jobs.takes_requests:
        raise JobError(f"{spec.name} takes no async requests")
    return RequestStore(WorkerContext(spec, options).store, spec)


def _find_job(name: str, target: str | None, flags: dict[str, Any]) -> Job:
    """Find a job by its id or output folder, in the state folder or else where TARGET says."""
    options = _run_options(target, flags)
    stores, state_dir, id = Stores(), options.state_dir, name.strip().lower()
    if JOB_ID.fullmatch(id):
        roots = [str(x.parents[1]) for x in (state_dir / "jobs").glob(f"*/jobs/{id}")]
    elif owner := StateFolder(stores, urls.resolve(os.getcwd(), name)).get(OWNER_FILE, OutputOwner):
        id, roots = owner.job_id, [owner.state]
    else:
        raise JobError(f"{quote(name)} is neither a job's id nor its output folder")
    if roots and (found := JobStore(stores, roots[0], state_dir).find(id)):
        return found
    try:
        store = WorkerContext(_load_spec(options), options).store
    except StartError:
        if target:
            raise
        advice = "if its state is elsewhere, give TARGET too"
        raise JobError(f"there is no job {id} in {state_dir}; {advice}") from None
    if (found := store.find(id)) is None:
        raise JobError(f"there is no job {id} in {store.root.url}")
    return found


def _run_and_report(context: WorkerContext, round: Round, flags: dict[str, Any]) -> None:
    id, runners = round.job.id, flags["workers"]
    if round.ended():
        logger.warning("job %s was complete already; to run it anew, remove its output", id)
    elif flags["detach"]:
        logger.info("its log is %s", _detach(context, id, runners))
    else:
        logger.info("job %s", id)
        try:
            with _progress(round) as show:
                _run_round(context, round, runners, show)
        except KeyboardInterrupt:
            click.echo(f"interrupted; to go on, run `{_retry_command(id)}`", err=True)
            raise SystemExit(130) from None
    if flags["detach"] and not flags["as_json"]:
        click.echo(id)
    elif _print_status(round, flags["as_json"]) != "status_succeeded" and not flags["detach"]:
        raise SystemExit(1)


def _retry_command(id: str) -> str:
    """Return the command that retries a job, with the flags that its predictor needs to load."""
    given = click.get_current_context().params
    flags = [f"--{x.replace('_', '-')}" for x in ("allow_pickle", "install") if given.get(x)]
    return " ".join(["cortex job retry", id, *flags])


def _run_round(
    context: WorkerContext, round: Round, runners: int, show: Callable[[], None]
) -> None:
    """Work on a round until it ends. After Ctrl-C, its batches go back to the queue at once."""
    gc.freeze()  # or each collection, and the exit, would search all that has been imported
    run = JobRun(context, round, is_owner=True)
    try:
        run.add_runners(runners, runners)
        run.start()
        while not run.done.wait(max(context.store.poll_seconds, 0.25)):
            reap_all()  # a container's first process inherits the orphans
            with suppress(StorageError):
                show()
    except KeyboardInterrupt:
        run.abort()
        run.done.wait(_ABORT_SECONDS)
        raise


def _detach(context: WorkerContext, id: str, runners: int) -> Path:
    """Start `run_detached` in a session of its own, and return the path of its log."""
    log = context.options.state_dir / "logs" / f"{id}.log"
    with translate_os_errors(log):
        log.parent.mkdir(0o700, parents=True, exist_ok=True)
        with log.open("ab") as file:
            child = subprocess.Popen(
                python_command(__name__, "run_detached", ""),
                env=context.options.variables,
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
    assert child.stdin is not None
    with child.stdin:  # the options hold secrets, which must not show in `ps`
        pickle.dump((context.options, context.store.root.url, id, runners), child.stdin)
    child.returncode = 0  # it is not waited for
    return log


def run_detached() -> None:
    """Work on the job that `--detach` has described on standard input."""
    options, root, id, runners = pickle.load(sys.stdin.buffer)
    configure_logging(options.json_log)
    context = WorkerContext(_load_spec(options), options, root=root)
    found = context.store.find(id)
    assert found is not None
    _run_round(context, found.latest(), runners, lambda: None)


@contextmanager
def _progress(round: Round) -> Iterator[Callable[[], None]]:
    """Yield a function that shows progress: a bar on a terminal, or else a line now and then."""
    if round.job.record.is_task:
        yield lambda: None
    elif sys.stderr.isatty():
        from tqdm import tqdm  # slow to import

        with tqdm(unit=" rows", leave=False, dynamic_ncols=True) as bar:

            def draw() -> None:
                done, failed, bar.total = _row_counts(round)
                bar.set_postfix_str(f"{failed:,} failed" if failed else "", refresh=False)
                bar.update(done - bar.n)

            yield draw
    else:
        due = time.monotonic() + _PROGRESS_LINE_SECONDS

        def log() -> None:
            nonlocal due
            if time.monotonic() > due:
                done, failed, total = _row_counts(round)
                logger.info("%d of %s rows are done; %d failed", done, total or "?", failed)
                due = time.monotonic() + _PROGRESS_LINE_SECONDS

        yield log


def _row_counts(round: Round) -> tuple[int, int, int | None]:
    counts, total = round.progress.count(), round.job.total()
    return counts.rows, counts.failed_rows, total.rows if total else None


def _print_status(round: Round, as_json: bool) -> str:
    """Print a job's status, and return its `status` field."""
    found = job_status(round)
    id, state, rows = found["job_id"], str(found["status"]), found.get("rows")
    lines = [f"job {id}: {state.removeprefix('status_').replace('_', ' ')}"]
    if rows:
        total = "" if rows["total"] is None else f" of {rows['total']:,}"
        lines.append(f"rows: {rows['succeeded']:,}{total} succeeded, {rows['failed']:,} failed")
        lines.append(f"results: {found['output']}")
    if drift := found.get("drift"):
        lines.append(f"drift: {drift['message'].removeprefix('drifted: ')}")
    if found["error"]:
        lines.append(f"error: {found['error']}")
    if rows and rows["failed"]:
        lines.append(f"see `cortex job failures {id}`; `{_retry_command(id)}` runs them again")
    click.echo(json.dumps(found, indent=2) if as_json else "\n".join(map(indent, lines)))
    return state

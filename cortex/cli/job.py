"""`cortex job`."""

import json
import signal
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from cortex.cli.job_flags import order_of, order_options, round_options
from cortex.cli.job_report import as_text, progress
from cortex.cli.options import (
    F,
    exit_on_error,
    exit_on_interrupt,
    loading_options,
    run_options,
    running_options,
)
from cortex.config.options import RunOptions
from cortex.lib.errors import JobError
from cortex.lib.log import logger

if TYPE_CHECKING:
    from cortex.jobs.state.jobs import Round
    from cortex.jobs.state.requests import RequestStore
    from cortex.jobs.work.workplace import Workplace

_ASYNC = "async"


@click.group()
def job() -> None:
    """Run a predictor over a file of rows, or run a task.

    JOB is a job's id, or its output folder. TARGET is as for `cortex serve`; after JOB, it is
    needed only if the job's state is not in this machine's state folder.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@job.command()
@click.argument("target", required=False)
@order_options
@round_options
@running_options
@loading_options
@exit_on_interrupt()
def submit(target: str | None, inputs: list[str], **flags: Any) -> None:
    """Score every row of the input, and wait for the end.

    The exit status is 1 if any row has failed. If it is interrupted, the same command goes on
    where it was. A TaskAPI takes no --input or --output.
    """
    from cortex.jobs.attendance import spec_of
    from cortex.jobs.inputs.listing import named_files
    from cortex.jobs.service import Submission
    from cortex.jobs.state.records import RoundStart
    from cortex.jobs.work.workplace import workplace
    from cortex.serve.queued import TRANSLATION

    options, order = _options(target, flags), order_of(flags)
    with exit_on_error(options.json_log):
        place = workplace(spec_of(options), options, TRANSLATION)
        submission = Submission(place.spec, options, place.jobs)
        start = RoundStart(time.time(), flags["workers"], flags["timeout"])
        if place.spec.kind == "task":
            if inputs or order.output:
                raise click.UsageError("a task has no --input or --output; give it --config")
            round = submission.of_task(order, start)
        elif inputs and order.output:
            takes_any = order.reading.format is not None
            files = named_files(place.jobs.root.stores, inputs, order.output, takes_any=takes_any)
            round = submission.of_files(files, order, start)
        else:
            raise click.UsageError("give both --input and --output")
        _see_through(place, round, flags)


def _about_a_job(command: F) -> F:
    command = running_options(loading_options(command))
    command = click.argument("target", required=False)(command)
    return click.argument("name", metavar="JOB")(command)


@job.command()
@_about_a_job
@click.option("--json", "as_json", is_flag=True, help="Print the status as JSON.")
def status(name: str, target: str | None, **flags: Any) -> None:
    """Say how far a job is."""
    from cortex.jobs.attendance import find_job

    with exit_on_error():
        found = find_job(name, _options(target, flags), has_target=bool(target))
        _report(found.latest(), flags["as_json"])


@job.command()
@_about_a_job
def stop(name: str, target: str | None, **flags: Any) -> None:
    """End a job at once. Its results so far stay, and `retry` goes on from them."""
    from cortex.jobs import service as submission
    from cortex.jobs.attendance import find_job

    with exit_on_error():
        found = find_job(name, _options(target, flags), has_target=bool(target))
        if not submission.stop(found.latest()):
            raise JobError(f"job {found.id} has ended already")
    click.echo(f"stopped job {found.id}")


@job.command()
@_about_a_job
def failures(name: str, target: str | None, **flags: Any) -> None:
    """Print each row that has failed, with its error, as JSON lines.

    With "async" for JOB, it prints the API's async requests that have failed.
    """
    from cortex.jobs import status
    from cortex.jobs.attendance import find_job
    from cortex.lib.tensor.json_codec import write_json

    options = _options(target, flags)
    failed: Iterable[object]
    with exit_on_error():
        if name.lower() == _ASYNC:
            failed = status.failed_requests(_requests(options))
        else:
            failed = status.failures(find_job(name, options, has_target=bool(target)))
        for each in failed:
            click.echo(write_json(each))


@job.command()
@_about_a_job
@round_options
def retry(name: str, target: str | None, **flags: Any) -> None:
    """Run the rows that have failed, or were never reached, with the predictor as it is now.

    With "async" for JOB, it queues the API's failed async requests again.
    """
    from cortex.jobs.attendance import find_job, spec_of
    from cortex.jobs.service import resume_job
    from cortex.jobs.state.records import RoundStart
    from cortex.jobs.work.workplace import workplace
    from cortex.serve.queued import TRANSLATION

    options = _options(target, flags)
    with exit_on_error(options.json_log):
        if name.lower() == _ASYNC:
            click.echo(f"requests queued again: {_requests(options).retry()}")
            return
        found = find_job(name, options, has_target=bool(target))
        if not (target or flags["spec"]):
            options = replace(options, target=found.record.target)
        options = replace(options, api=options.api or found.record.api)
        place = workplace(spec_of(options), options, TRANSLATION, root=found.jobs.root.url)
        if place.spec.name != found.record.api_name:
            raise JobError(f"job {found.id} is of {found.record.api_name}, not {place.spec.name}")
        round = found.latest()
        if not (ending := round.ending()) or ending.outcome != "succeeded":
            round = resume_job(found, RoundStart(time.time(), flags["workers"], flags["timeout"]))
        _see_through(place, round, flags)


def _options(target: str | None, flags: dict[str, Any]) -> RunOptions:
    """Its log is for people, unless they ask for JSON."""
    options = run_options(target, flags)
    return replace(options, json_log=flags["log_format"] == "json", keeps_stdout=True)


def _requests(options: RunOptions) -> "RequestStore":
    from cortex.jobs.attendance import spec_of
    from cortex.jobs.state.requests import RequestStore
    from cortex.jobs.work.workplace import jobs_of

    if not (spec := spec_of(options)).jobs.takes_requests:
        raise JobError(f"{spec.name} takes no async requests")
    return RequestStore(jobs_of(spec, options), spec)


def _see_through(place: "Workplace", round: "Round", flags: dict[str, Any]) -> None:
    from cortex.jobs.attendance import attend, detach

    id = round.job.id
    if round.ending():
        logger.warning("job %s was complete already; to run it anew, remove its output", id)
    elif flags["detach"]:
        logger.info("its log is %s", detach(place, round, flags["workers"]))
    else:
        logger.info("job %s", id)
        try:
            with progress(round) as show:
                attend(place, round, flags["workers"], show)
        except KeyboardInterrupt:
            click.echo(f"interrupted; to go on, run `cortex job retry {id}`", err=True)
            raise SystemExit(130) from None
    if flags["detach"] and not flags["as_json"]:
        click.echo(id)
    elif _report(round, flags["as_json"]) != "status_succeeded" and not flags["detach"]:
        raise SystemExit(1)


def _report(round: "Round", as_json: bool) -> str:
    from cortex.jobs.status import job_status

    found = job_status(round)
    click.echo(json.dumps(found, indent=2) if as_json else as_text(found))
    return str(found["status"])

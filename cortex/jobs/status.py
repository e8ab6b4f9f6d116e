"""Reports a job's spec, status and failed rows. Each function raises StorageError."""

from collections.abc import Iterator
from typing import Any

from msgspec import to_builtins

from cortex.jobs.state.drift import stored_report
from cortex.jobs.state.jobs import Job, Round
from cortex.jobs.state.records import PinnedModels
from cortex.jobs.state.results import errors_in, part_name
from cortex.lib.log import timestamp
from cortex.lib.wording import one_line, redact


def job_spec(round: Round) -> dict[str, Any]:
    """Return the `job_spec` that a predictor's constructor and the job's submitter get."""
    record, start = round.job.record, round.start
    spec = {
        "job_id": record.id,
        "api_name": record.api_name,
        "kind": "TaskAPI" if record.is_task else "BatchAPI",
        "workers": start.workers,
        "config": record.options.config,
        "timeout": start.timeout,
        **dict.fromkeys(("api_id", "spec_id", "predictor_id"), record.api_id),
        "start_time": timestamp(start.time),
    }
    if record.is_task:
        return spec
    total = round.job.total()
    return spec | {
        "sqs_url": record.queue.url or "",
        "total_batch_count": total.batches if total else 0,
        "sqs_dead_letter_queue": None,
        "output": round.job.output.url,
    }


def job_status(round: Round) -> dict[str, Any]:
    """Return a job's spec with its state and its counts of workers, batches and rows."""
    round.end_if_overdue()  # there may be no worker to do so
    job, end, sent = round.job, round.ended(), round.sent()
    state = end.outcome if end else "running" if sent.is_done else "enqueuing"
    status = job_spec(round) | {
        "status": f"status_{state}",
        "end_time": end and timestamp(end.time),
        "error": end and end.error,
    }
    if end is None:
        workers = round.workers()
        running = sum(each.running for each in workers)
        initializing = sum(each.initializing for each in workers)
        status["worker_counts"] = {
            "pending": max(round.start.workers - running - initializing, 0),
            "initializing": initializing,
            "running": running,
            **dict.fromkeys(("succeeded", "failed", "stalled"), 0),
        }
    if job.record.is_task:
        return status
    # A retry that has ended early leaves the other rows as they were.
    is_cut_short = round.number and end and not end.is_complete
    counts = round.progress.count_all() if is_cut_short else round.progress.count()
    total = job.total()
    pins = job.folder.get("models.json", PinnedModels)
    good = counts.batches - counts.failed_batches
    average = counts.microseconds / good / 1e6 if good else None
    if drift := end and stored_report(job):
        status["drift"] = to_builtins(drift)
    known = total.batches if total else sent.batches
    return status | {
        "total_batch_count": total.batches if total else 0,
        "batches_in_queue": 0 if end else max(known - counts.batches, 0),
        "batch_metrics": {
            "succeeded": good,
            "failed": counts.failed_batches,
            "average_time_per_batch": average,
            "avg_time_per_batch": average,
        },
        "rows": {
            "total": total and total.rows,
            "succeeded": counts.rows - counts.failed_rows,
            "failed": counts.failed_rows,
        },
        "model_versions": {name: x[0].version for name, x in pins.models.items()} if pins else {},
    }


def public_status(round: Round) -> dict[str, Any]:
    """Return a job's status for HTTP callers, with no traceback or server path in its error."""
    status = job_status(round)
    if error := status["error"]:
        place, _, frames = error.partition("\nTraceback")
        last_line = frames.rpartition("\n")[2]
        status["error"] = one_line(redact(f"{place} {last_line}"))
    return status


def failed_rows(job: Job) -> Iterator[dict[str, Any]]:
    """Yield the number, error and input of each row that has failed, in order."""
    from cortex.jobs.inputs.rows import rows_of  # imports NumPy

    for marker in job.latest().progress.markers():
        if marker.failed and (batch := job.stored_batch(marker.index)):
            rows = rows_of(batch, job.options)
            for at, error in errors_in(job.parts.read(part_name(marker.index)) or b"").items():
                yield {"row": batch.header.first + at, "error": error, "input": rows.as_given(at)}

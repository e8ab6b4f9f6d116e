"""What is said of a job, in Cortex's words and a few more."""

from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Any

from cortex.jobs.state.jobs import Job, Round, part_name
from cortex.jobs.state.records import BatchHeader, JobBatch, PinnedModels, decode_message
from cortex.jobs.state.requests import RequestStore
from cortex.jobs.state.results import errors_in
from cortex.lib.wording import one_line, redact


def timestamp(seconds: float) -> str:
    time = datetime.fromtimestamp(seconds, timezone.utc)
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def job_spec(round: Round) -> dict[str, Any]:
    """As a predictor's constructor gets it. Raises StorageError."""
    record, start = round.job.record, round.start
    spec = {
        "job_id": record.id,
        "api_name": record.api_name,
        "kind": "TaskAPI" if record.is_task else "BatchAPI",
        "workers": start.workers,
        "config": record.order.config,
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
    """Raises StorageError."""
    job, ending = round.job, round.ending()
    if ending is None and round.is_overdue():  # no worker may be there to see it
        round.end("timed_out")
        ending = round.ending()
    sent = round.sent()
    state = ending.outcome if ending else "running" if sent.is_done else "enqueuing"
    status = job_spec(round) | {
        "status": f"status_{state}",
        "end_time": ending and timestamp(ending.time),
        "error": ending and ending.error,
    }
    if ending is None:
        present = round.presences()
        running = sum(each.running for each in present)
        initializing = sum(each.initializing for each in present)
        status["worker_counts"] = {
            "pending": max(round.start.workers - running - initializing, 0),
            "initializing": initializing,
            "running": running,
            **dict.fromkeys(("succeeded", "failed", "stalled"), 0),
        }
    if job.record.is_task:
        return status
    counts, total, pins = (
        round.tally.count(),
        job.total(),
        job.folder.get("models.json", PinnedModels),
    )
    good = counts.batches - counts.failed_batches
    average = counts.microseconds / good / 1e6 if good else None
    known = total.batches if total else sent.batches
    return status | {
        "total_batch_count": total.batches if total else 0,
        "batches_in_queue": 0 if ending else max(known - counts.batches, 0),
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
    """For callers, who are not to see a traceback. Raises StorageError."""
    status = job_status(round)
    if error := status["error"]:
        place, _, frames = error.partition("\nTraceback")
        status["error"] = one_line(redact(f"{place} {frames.rpartition(chr(10))[2]}"))
    return status


def stored_batch(job: Job, index: int) -> JobBatch | None:
    if (data := job.batches.read(index)) is None:
        return None
    note, rows = decode_message(data, job.batches.place(index))
    assert isinstance(note, BatchHeader)
    return JobBatch(note, rows)


def failures(job: Job) -> Iterator[dict[str, Any]]:
    """Each row that has failed, in order. Raises StorageError."""
    from cortex.jobs.inputs.rows import rows_of  # needs NumPy

    for mark in job.latest().tally.marks():
        if mark.failed and (batch := stored_batch(job, mark.index)):
            rows = rows_of(batch, job.record.order)
            for at, error in errors_in(job.parts.read(part_name(mark.index)) or b"").items():
                yield {"row": batch.note.first + at, "error": error, "input": rows.as_given(at)}


def failed_requests(requests: RequestStore) -> Iterator[dict[str, Any]]:
    for id, answer, stored in requests.failures():
        body = stored.partition(b"\n")[2]
        yield {"id": id, "error": answer.cause, "input": body.decode(errors="replace")}

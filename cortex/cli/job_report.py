"""A job's progress and status, for people."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING, Any

from cortex.lib.log import indent, logger

if TYPE_CHECKING:
    from cortex.jobs.state.jobs import Round

_LINE_SECONDS = 10.0


def as_text(status: dict[str, Any]) -> str:
    id, rows = status["job_id"], status.get("rows")
    lines = [f"job {id}: {status['status'].removeprefix('status_').replace('_', ' ')}"]
    if rows:
        total = "" if rows["total"] is None else f" of {rows['total']:,}"
        lines.append(f"rows: {rows['succeeded']:,}{total} succeeded, {rows['failed']:,} failed")
        lines.append(f"results: {status['output']}")
    if status["error"]:
        lines.append(f"error: {status['error']}")
    if rows and rows["failed"]:
        lines.append(f"see `cortex job failures {id}`; `cortex job retry {id}` runs them again")
    return "\n".join(map(indent, lines))


@contextmanager
def progress(round: "Round") -> Iterator[Callable[[], None]]:
    """Gives what shows it: a bar on a terminal, and elsewhere a line now and then."""
    if round.job.record.is_task:
        yield lambda: None
    elif sys.stderr.isatty():
        from tqdm import tqdm

        with tqdm(unit=" rows", leave=False, dynamic_ncols=True) as bar:

            def draw() -> None:
                done, failed, bar.total = _counts(round)
                bar.set_postfix_str(f"{failed:,} failed" if failed else "", refresh=False)
                bar.update(done - bar.n)

            yield draw
    else:
        due = monotonic() + _LINE_SECONDS

        def write() -> None:
            nonlocal due
            if monotonic() > due:
                due, (done, failed, total) = monotonic() + _LINE_SECONDS, _counts(round)
                logger.info("%d of %s rows are done; %d failed", done, total or "?", failed)

        yield write


def _counts(round: "Round") -> tuple[int, int, int | None]:
    counts, total = round.tally.count(), round.job.total()
    return counts.rows, counts.failed_rows, total.rows if total else None

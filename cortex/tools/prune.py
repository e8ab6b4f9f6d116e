"""Finds what `cortex prune` may remove: unused downloads, ended jobs' state and old pushes."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from pathlib import Path

from msgspec import Struct

from cortex.jobs.state.jobs import JOB_ID, Job, JobStore
from cortex.lib.errors import JobError
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.expiry import CHECK_SECONDS, find_unused, use_marker
from cortex.lib.storage.stores import Entry, Stores

_SUBMIT_SECONDS = 3600  # A job with no first round may still be on its way for so long.
_JOB_FILE = re.compile(rf"(?s)(.*)/jobs/({JOB_ID.pattern})/.+")
_SPEC = re.compile(r"apis/([^/]+)/[0-9a-f]+/spec\.(json|yaml)")
_PUSHED_PART = re.compile(r"models/[0-9a-f]{16,}/|projects/[0-9a-f]{16,}\.zip")


class Removal(Struct, frozen=True):
    """Describes something that can be removed. `remove` returns False if it is needed after all."""

    kind: str
    place: str
    size: int
    used_at: float
    remove: Callable[[], bool]


def find_removals(
    cache_dir: Path, state_dir: Path, places: Sequence[str], before: float, kept_pushes: int
) -> list[Removal]:
    """Return what was last used before that time. `places` have pushes or the state of jobs."""
    found = [
        Removal(each.kind, str(each.path), _size_of(each.path), each.used_at, each.remove)
        for each in find_unused(cache_dir, before)
    ]
    stores = Stores()
    for place in dict.fromkeys([str(state_dir / "jobs"), *(x.rstrip("/") for x in places)]):
        entries = list(stores.writable(place).walk(place))
        found += _ended_jobs(stores, entries, state_dir, before)
        found += _old_pushes(stores, entries, before, kept_pushes)
    return list({each.place: each for each in found}.values())


def _size_of(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        with suppress(OSError):
            size += sum(os.lstat(os.path.join(parent, name)).st_size for name in names)
    return size


def _ended_jobs(
    stores: Stores, entries: Iterable[Entry], state_dir: Path, before: float
) -> Iterator[Removal]:
    by_job: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in entries:
        if match := _JOB_FILE.fullmatch(entry.url):
            by_job[match[1], match[2]].append(entry)
    for (root, id), files in by_job.items():
        if (changed_at := max(each.modified for each in files)) >= before:
            continue
        try:
            job = JobStore(stores, root, state_dir).find(id)
            if job is None or not _has_ended(job, changed_at):
                continue
        except JobError as error:
            logger.warning("job %s stays: %s", id, error)
            continue
        results = _result_folders(job)
        state = [each for each in files if not each.url.startswith(results)]
        remove = partial(_remove_job, job, state, changed_at)
        yield Removal("job", job.folder.url, sum(each.size for each in state), changed_at, remove)


def _has_ended(job: Job, changed_at: float) -> bool:
    if any(id == job.id for id, _ in job.store.active()):
        return False
    if job.round(0) is None:  # Its submission or its removal was cut off.
        return changed_at < time.time() - _SUBMIT_SECONDS
    return job.latest().ended() is not None


def _result_folders(job: Job) -> tuple[str, ...]:
    """Return a job's output folder, and that of any parts which are not yet joined into a table."""
    output = f"{job.output.url.rstrip('/')}/"
    if job.parts is job.output:
        return (output,)
    end = job.latest().ended() if job.round(0) else None
    return (output,) if end and end.is_complete else (output, f"{job.parts.url}/")


def _remove_job(job: Job, files: Sequence[Entry], changed_at: float) -> bool:
    if not _has_ended(job, changed_at):
        return False
    (job.store.root / "recent").remove(job.id)
    # With no first round it cannot be resumed, and with its record a later run finds the rest.
    order = {job.folder.url_of("rounds/0/start.json"): -1, job.folder.url_of("job.json"): 1}
    _remove_all(job.folder.stores, sorted(files, key=lambda each: order.get(each.url, 0)))
    with suppress(OSError):
        (job.store.state_dir / "logs" / f"{job.id}.log").unlink()
    for folder, _, _ in os.walk(job.folder.url, topdown=False):
        with suppress(OSError):  # It has results.
            os.rmdir(folder)
    return True


def _old_pushes(
    stores: Stores, entries: Sequence[Entry], before: float, kept: int
) -> Iterator[Removal]:
    """Yield each old push, with the project and the models that no later one shares."""
    by_url, old, staying = {entry.url: entry for entry in entries}, [], []
    by_api: dict[str, list[tuple[Entry, Entry | None]]] = defaultdict(list)
    for spec in sorted(entries, key=attrgetter("modified"), reverse=True):
        if (match := _SPEC.fullmatch(spec.name)) and (url := use_marker(spec.url)):
            by_api[match[1]].append((spec, by_url.get(url)))
    for pushes in by_api.values():
        for rank, (spec, marker) in enumerate(pushes):
            used_at = max(spec.modified, marker.modified if marker else 0)
            is_in_use = marker and marker.modified > time.time() - 2 * CHECK_SECONDS
            if rank < kept or used_at >= before or is_in_use:
                staying.append(spec)
            else:
                old.append((used_at, spec, [*filter(None, [marker]), spec]))
    if not old:
        return

    def parts_named_in(entry: Entry) -> set[str]:
        text = (stores.writable(entry.url).fetch(entry.url) or b"").decode(errors="replace")
        return set(_PUSHED_PART.findall(text))

    files: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.name.startswith("files/") and entry.size < 2048:  # It names a model's file.
            for part in parts_named_in(entry):
                files[part].append(entry)
        elif match := _PUSHED_PART.match(entry.name):
            files[match[0]].append(entry)
    for part in set().union(*(parts_named_in(spec) for spec in staying)):
        files.pop(part, None)
    for used_at, spec, own in sorted(old, key=lambda each: each[0]):
        removed = [file for part in parts_named_in(spec) for file in files.pop(part, ())] + own
        size = sum(each.size for each in removed)
        yield Removal(
            "push", urls.parent(spec.url), size, used_at, partial(_remove_all, stores, removed)
        )


def _remove_all(stores: Stores, files: Iterable[Entry]) -> bool:
    for file in files:
        stores.writable(file.url).remove(file.url)
    return True

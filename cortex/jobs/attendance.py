"""Sees one job through from a shell: in this process, or in one that stays behind."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cortex.config.options import RunOptions
from cortex.config.spec import ApiSpec
from cortex.config.target import load_spec
from cortex.jobs.runner.orders import Translation
from cortex.jobs.state.folder import StateFolder
from cortex.jobs.state.jobs import JOB_ID, OWNER_FILE, Job, JobStore, Round
from cortex.jobs.state.records import OutputOwner
from cortex.jobs.work.shift import Shift
from cortex.jobs.work.workplace import Workplace, jobs_of, workplace
from cortex.lib.errors import JobError, StartError, StorageError
from cortex.lib.log import configure_logging
from cortex.lib.processes import python_command, reap_all
from cortex.lib.storage import urls
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.storage.stores import Stores
from cortex.lib.wording import quote

_LEAVING_SECONDS = 5.0


def spec_of(options: RunOptions) -> ApiSpec:
    cache = DownloadCache(options.cache_dir, Stores())
    return load_spec(options.target, cache, options.variables, options.api)


def find_job(name: str, options: RunOptions, *, has_target: bool) -> Job:
    """By its id, or its output folder. Raises StartError."""
    stores, state_dir, id = Stores(), options.state_dir, name.strip().lower()
    if JOB_ID.fullmatch(id):
        roots = [str(x.parents[1]) for x in (state_dir / "jobs").glob(f"*/jobs/{id}")]
    elif owner := StateFolder(stores, urls.resolve(os.getcwd(), name)).get(OWNER_FILE, OutputOwner):
        id, roots = owner.job_id, [owner.state]
    else:
        raise JobError(f"{quote(name)} is neither a job's id nor its output folder")
    if roots and (job := JobStore(stores, roots[0], state_dir).find(id)):
        return job
    try:
        jobs = jobs_of(spec_of(options), options)
    except StartError:
        if has_target:
            raise
        advice = "if its state is elsewhere, give TARGET too"
        raise JobError(f"there is no job {id} in {state_dir}; {advice}") from None
    if (job := jobs.find(id)) is None:
        raise JobError(f"there is no job {id} in {jobs.root.url}")
    return job


def attend(place: Workplace, round: Round, lanes: int, show: Callable[[], None]) -> None:
    """Returns once the round has ended. After KeyboardInterrupt, its batches are free at once."""
    shift = Shift(place, round, is_owner=True)
    try:
        for _ in range(min(lanes, 1) if round.job.record.is_task else lanes):
            shift.add_lane(lanes)
        shift.start()
        while not shift.done.wait(max(place.jobs.look_seconds, 0.25)):
            reap_all()  # a container's first process inherits the orphans
            with suppress(StorageError):
                show()
    except KeyboardInterrupt:
        shift.abandon()
        shift.done.wait(_LEAVING_SECONDS)
        raise


def detach(place: Workplace, round: Round, lanes: int) -> Path:
    """Gives its log."""
    log = place.options.state_dir / "logs" / f"{round.job.id}.log"
    order = place.options, place.translation, place.jobs.root.url, round.job.id, lanes
    with translate_os_errors(log):
        log.parent.mkdir(0o700, parents=True, exist_ok=True)
        with log.open("ab") as file:
            child = subprocess.Popen(
                python_command(__name__, "detached", ""),
                env=place.options.variables,
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
    assert child.stdin is not None
    with child.stdin:
        pickle.dump(order, child.stdin)  # its keys must not show in `ps`
    child.returncode = 0  # it is not waited for
    return log


def detached() -> None:
    options: RunOptions
    translation: Translation
    options, translation, root, id, lanes = pickle.load(sys.stdin.buffer)
    configure_logging(options.json_log)
    place = workplace(spec_of(options), options, translation, root=root)
    job = place.jobs.find(id)
    assert job is not None
    attend(place, job.latest(), lanes, lambda: None)

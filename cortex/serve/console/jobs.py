"""What the page shows of jobs, whether they came over HTTP or from `cortex job submit`."""

from itertools import islice
from pathlib import Path

from cortex.config.spec import ApiSpec
from cortex.jobs.state.jobs import JobStore, LatestRounds, state_root
from cortex.jobs.status import failures, public_status
from cortex.lib.errors import HTTPError
from cortex.lib.storage.stores import Stores
from cortex.lib.wording import discreet, one_line, quote
from cortex.serve.protocols.cortex.later import stored

MAX_FAILURES = 20
_SHOWN = ("job_id", "status", "start_time", "end_time", "error", "rows")


class JobBoard:
    """Each method raises HTTPError. No row's input or result is given, nor a job's config."""

    def __init__(self, spec: ApiSpec, state_dir: Path) -> None:
        self._jobs = JobStore(Stores(), state_root(spec, state_dir), state_dir)
        self._rounds = LatestRounds(self._jobs)

    def recent(self) -> list[dict[str, object]]:
        with stored():
            every = map(public_status, filter(None, map(self._rounds.of, self._jobs.recent())))
            return [{key: status.get(key) for key in _SHOWN} for status in every]

    def failures(self, id: str) -> list[dict[str, object]]:
        with stored():
            if (job := self._jobs.find(id)) is None:
                raise HTTPError(404, f"there is no job {quote(id)}")
            first = islice(failures(job), MAX_FAILURES)
            return [{"row": x["row"], "error": one_line(discreet(x["error"]))} for x in first]

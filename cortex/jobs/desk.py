"""Where a server's callers hand in work for later, and ask after it."""

from cortex.jobs.inputs.listing import Fence
from cortex.jobs.state.jobs import Jobs, LatestRounds, state_root
from cortex.jobs.state.requests import Requests
from cortex.jobs.submission import Submission
from cortex.lib.options import RunOptions
from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.storage.stores import Stores


class Desk:
    def __init__(self, spec: ApiSpec, options: RunOptions, stores: Stores) -> None:
        """Raises StartError, if its storage or its queue cannot be used."""
        self.jobs = jobs = Jobs(stores, state_root(spec, options.state_dir), options.state_dir)
        self.submission = Submission(spec, options, jobs)
        self.requests = Requests(jobs, spec)
        self.fence = Fence(spec.jobs.allowed_prefixes)
        self.rounds = LatestRounds(jobs)
        jobs.make_private()
        jobs.active()
        if spec.jobs.takes_requests:
            self.requests.queue.depth()

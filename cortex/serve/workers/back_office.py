"""The supervisor's work from queues. User code runs in runners, and never here."""

from collections.abc import Callable

from cortex.config.spec import ApiSpec
from cortex.jobs.work.staff import for_server
from cortex.jobs.work.workplace import workplace
from cortex.lib.log import logger
from cortex.lib.metrics.ledger import MetricsAggregator
from cortex.lib.metrics.prometheus import Snapshot
from cortex.serve.options import ServeOptions
from cortex.serve.queued import TRANSLATION


class BackOffice:
    """`loaded` is called from any thread, `loads` times in all."""

    def __init__(
        self,
        spec: ApiSpec,
        options: ServeOptions,
        ledger: MetricsAggregator,
        loaded: Callable[[str | None], None],
    ) -> None:
        place = workplace(spec, options, TRANSLATION, ledger)
        self.staff, self.loads = for_server(place, options.job_workers, loaded)
        self.snapshot: Callable[[], Snapshot] = place.metrics.snapshot
        logger.info("accepted work is kept in %s", place.jobs.root.url)

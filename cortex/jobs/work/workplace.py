"""What all the threads of a worker share."""

from msgspec import Struct

from cortex.config.options import RunOptions
from cortex.config.spec import ApiSpec
from cortex.core.project import export_variables
from cortex.jobs.runner.orders import Translation
from cortex.jobs.state.jobs import JobStore, state_root
from cortex.lib.metrics.jobs import JobMetrics
from cortex.lib.metrics.ledger import MetricsAggregator
from cortex.lib.storage.stores import Stores


class Workplace(Struct, frozen=True):
    spec: ApiSpec
    options: RunOptions
    translation: Translation
    jobs: JobStore
    metrics: JobMetrics
    ledger: MetricsAggregator  # of what the runners count


def jobs_of(spec: ApiSpec, options: RunOptions, root: str | None = None) -> JobStore:
    export_variables(spec.predictor)
    return JobStore(Stores(), root or state_root(spec, options.state_dir), options.state_dir)


def workplace(
    spec: ApiSpec,
    options: RunOptions,
    translation: Translation,
    ledger: MetricsAggregator | None = None,
    root: str | None = None,
) -> Workplace:
    statsd = options.statsd_host, options.statsd_port or spec.metrics.statsd_port
    ledger = ledger or MetricsAggregator(
        spec.name, spec.tracker.max_classes if spec.tracker else 100
    )
    jobs = jobs_of(spec, options, root)
    return Workplace(spec, options, translation, jobs, JobMetrics(spec, statsd), ledger)

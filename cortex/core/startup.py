"""Starts an API in a process that is to run it: a worker, a job's runner or someone's server."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from cortex.config.options import CONTAINER_STATE_DIR, STATE_DIR_VARIABLE, RunOptions
from cortex.config.spec import ApiSpec
from cortex.lib.errors import SpecError
from cortex.lib.load_watch import LoadWatch
from cortex.lib.log_config import apply_log_config
from cortex.lib.project.preparation import export_variables, prepare_process
from cortex.lib.storage.cache import DownloadCache
from cortex.models.protocol import ApplyPlans, ControllerClient
from cortex.models.records import needs_durable_state

if TYPE_CHECKING:
    from cortex.core.api import Api
    from cortex.core.loading import Rehearsal
    from cortex.lib.metrics.recorder import Recorder


def _require_place_for_verdicts(spec: ApiSpec, options: RunOptions) -> None:
    is_named = options.variables.get(STATE_DIR_VARIABLE, "") not in ("", CONTAINER_STATE_DIR)
    if needs_durable_state(spec) and not (spec.metadata_root or is_named):
        raise SpecError(
            "rollout: with remote models it needs a lasting place for its verdicts, or a new "
            f"machine or container would serve a rejected version; {options.state_dir} is only a "
            "default. Set metadata_root to an s3:// prefix, or --state-dir to a folder that lasts"
        )


def start_api(
    spec: ApiSpec,
    cache: DownloadCache,
    options: RunOptions,
    *,
    rehearsal: "Rehearsal | None",
    is_hollow: bool = False,
    processes: int = 1,
    before_loading: Callable[[], None] | None = None,
    connect: Callable[[ApplyPlans], ControllerClient] | None = None,
    job_spec: Mapping[str, object] | None = None,
) -> tuple["Api", "Recorder"]:
    """One that `is_hollow` only accepts work, and runs no user code. Raises StartError.

    `before_loading` is the first place at which the caller may import NumPy.
    """
    if job_spec is None:  # a job holds no rollout
        _require_place_for_verdicts(spec, options)
    watch = LoadWatch(spec.limits.load_timeout)
    with watch.watching():
        if is_hollow:
            export_variables(spec.predictor)
        else:
            project, threads = prepare_process(
                *(spec, cache, options.project_dir, processes),
                install=options.install,
                allow_pickle=options.allow_pickle,
            )

        # NumPy sizes its thread pool when it is imported, so all that imports it comes only now.
        from cortex.core.loading import hollow_api, load_api
        from cortex.lib.metrics.recorder import start_recorder

        if before_loading:
            before_loading()
        if options.log_config:
            apply_log_config(options.log_config)
        statsd = options.statsd_host, options.statsd_port or spec.dialect.statsd_port
        recorder = start_recorder(spec, statsd, cache.stores, options.state_dir)
        if is_hollow:
            return hollow_api(spec, recorder), recorder
        watch.project_is_ready(project)
        api = load_api(
            *(spec, cache, recorder, threads, project, options.model_dir),
            rehearsal=rehearsal,
            state_dir=options.state_dir,
            allow_pickle=options.allow_pickle,
            owns_tf_serving=options.owns_tf_serving,
            connect=connect,
            job_spec=job_spec,
        )
        return api, recorder

"""Starts APIs in this process: for a worker, a job's runner, a WSGI server or a command.

NumPy sizes its thread pool when it is imported. So this module imports nothing that needs it until
the project's variables are exported and the number of compute threads is set.
"""

import math
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace

from cortex.config.options import CONTAINER_STATE_DIR, STATE_DIR_VARIABLE, LoadOptions, RunOptions
from cortex.config.server import ServerSpec
from cortex.config.spec import ApiSpec
from cortex.core.project import Project, export_variables, prepare_project
from cortex.lib.client.runtimes import RUNTIMES
from cortex.lib.cpu import limit_threads, usable_cpus
from cortex.lib.document import Document
from cortex.lib.errors import SpecError, StartError
from cortex.lib.log import logger
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.expiry import start_expiry
from cortex.models.controller_pool import ControllerClient
from cortex.models.policy import ApplyPlans
from cortex.models.records import needs_durable_state

if TYPE_CHECKING:
    from cortex.core.group import ApiGroup

_REPORT_SECONDS = 30.0
_INTERRUPT = signal.SIGUSR2


def start_apis(
    server: ServerSpec,
    cache: DownloadCache,
    options: RunOptions,
    *,
    only_realtime: bool = False,
    processes: int = 1,
    before_loading: Callable[[], None] | None = None,
    connect: Callable[[str, ApplyPlans], ControllerClient] | None = None,
    job_spec: Mapping[str, object] | None = None,
) -> "ApiGroup":
    """Load the APIs that are to serve, and start sending their metrics. Raises StartError.

    With `only_realtime` the other kinds get no predictor, as other processes run the work that they
    accept. `processes` share the machine's cores. `before_loading` is called as soon as NumPy may
    be imported. `connect` reaches the supervisor on behalf of an API; without it this process polls
    for its own models.
    """
    if only_realtime:
        realtime = [spec.name for spec in server.served if spec.kind == "realtime"]
        needed = {*realtime, *server.called_by(realtime)}
    else:
        needed = {spec.name for spec in server.apis}
    specs = [spec for spec in server.apis if spec.name in needed or spec.name in server.names]
    running = [spec for spec in specs if spec.name in needed]
    if job_spec is None:  # a job runs no rollout
        for spec in server.apis:
            _require_place_for_verdicts(spec, options)
    with LoadWatch(server.load_timeout).watching() as watch:
        for spec in specs:
            if spec.name not in needed:
                export_variables(spec.predictor)
        project = prepare_project(running, cache, options)
        watch.project_is_ready(project)
        threads = _limit_compute_threads(running, processes)

        from cortex.core import group, loading  # both import NumPy

        if before_loading:
            before_loading()
        if options.log_config:
            apply_log_config(options.log_config)
        loaders = []
        for spec in specs:
            statsd = options.statsd_host, options.statsd_port or spec.metrics.statsd_port
            if job_spec is not None and spec.predictor.code is None:  # its worker counts the rows
                recorder = loading.silent_recorder(spec)
            else:
                recorder = loading.start_recorder(spec, statsd, cache.stores, options.state_dir)
            settings = replace(
                loading.model_options(cache, options, threads.get(spec.name, 1), options.state_dir),
                connect=connect and partial(connect, spec.name),
                is_job=job_spec is not None,
                is_called=spec.name not in server.names,
                has_own_process=bool(connect) and len(specs) == 1,
            )
            own_job = job_spec if spec.name in server.names else None
            # A BatchAPI's predictor would take an example for a batch, and act on it.
            is_gated = not spec.runs_only_in_jobs
            loaders.append(
                loading.ApiLoader(spec, project, recorder, settings, own_job, is_gated=is_gated)
            )
        started = group.GroupLoader(server, loaders, skipped=set(server.names) - needed).load()
    targets = options.target, *options.more_targets
    start_expiry(cache.root, options.cache_days, targets, cache.stores)
    return started


@contextmanager
def open_apis(
    server: ServerSpec,
    cache: DownloadCache,
    options: LoadOptions,
    *,
    is_gated: bool = True,
    is_thorough: bool = False,
    state_dir: Path | None = None,
) -> Iterator["ApiGroup"]:
    """Load APIs for this process's own use, and unload them afterwards. Raises StartError.

    They look for no new versions, and leave no metrics, captures or verdicts. With a `state_dir`,
    they obey the verdicts that a server has stored there. The predictor of an API that runs only in
    jobs is imported but not built.
    """

    def without_polling(spec: ApiSpec) -> ApiSpec:
        models = spec.predictor.models and replace(spec.predictor.models, poll_interval=None)
        predictor = replace(spec.predictor, models=models)
        return replace(spec, predictor=predictor, rollout=spec.rollout if state_dir else None)

    server = server.changed(without_polling)
    with ExitStack() as stack:
        with LoadWatch(server.load_timeout).watching() as watch:
            project = prepare_project(server.apis, cache, options)
            watch.project_is_ready(project)
            threads = _limit_compute_threads(server.apis, processes=1)

            from cortex.core import group, loading  # both import NumPy

            loaders = []
            for spec in server.apis:
                recorder = stack.enter_context(closing(loading.silent_recorder(spec)))
                settings = loading.model_options(cache, options, threads[spec.name], state_dir)
                settings = replace(settings, is_thorough=is_thorough)
                # Such an API loads no model here, so this only saves importing TensorFlow.
                if spec.runs_only_in_jobs:
                    settings = replace(settings, owns_tf_serving=True)
                loaders.append(
                    loading.ApiLoader(spec, project, recorder, settings, is_gated=is_gated)
                )
            opened = group.GroupLoader(server, loaders).load()
            for api in opened.apis.values():
                stack.callback(api.close)
                stack.callback(api.executor.close)
        yield opened


def _limit_compute_threads(specs: Sequence[ApiSpec], processes: int) -> dict[str, int]:
    """Set the variables that numeric libraries read on import, and return each API's threads.

    The APIs that have models share the cores evenly, so that a busy one leaves the others theirs.
    """
    if not specs:
        return {}
    for name in filter(None, (runtime.telemetry_opt_out for runtime in RUNTIMES.values())):
        os.environ.setdefault(name, "1")  # for user code that imports the runtime itself
    cpus, sharers = usable_cpus(), processes * max(sum(bool(x.predictor.models) for x in specs), 1)
    threads = {
        spec.name: limit_threads(dict(os.environ), spec.predictor.compute_threads, cpus, sharers)
        for spec in specs
    }
    limit_threads(os.environ, max(threads.values()), cpus)
    counts = ", ".join(map(str, sorted(set(threads.values()))))
    logger.info("compute threads: %s (usable CPUs: %g)", counts, cpus)
    return threads


def _require_place_for_verdicts(spec: ApiSpec, options: RunOptions) -> None:
    """Raise SpecError if a rollout's verdicts would be lost with the machine or container."""
    is_named = options.variables.get(STATE_DIR_VARIABLE, "") not in ("", CONTAINER_STATE_DIR)
    if needs_durable_state(spec) and not (spec.metadata_root or is_named):
        raise SpecError(
            "rollout: with remote models it needs a lasting place for its verdicts, or a new "
            f"machine or container would serve a rejected version; {options.state_dir} is only a "
            "default. Set metadata_root to an s3:// prefix, or --state-dir to a folder that lasts"
        )


def apply_log_config(path: Path) -> None:
    """Apply `CORTEX_LOG_CONFIG_FILE`, which is the `logging` module's dictConfig as YAML."""
    from logging.config import dictConfig  # slow to import, and seldom needed

    if not path.is_file():  # Cortex always set the variable, to a file in its own images
        logger.warning("CORTEX_LOG_CONFIG_FILE: there is no %s, so logging stays as it is", path)
        return
    document = Document.read(str(path), path)
    try:
        dictConfig({**document.value, "disable_existing_loggers": False})
    except (ValueError, TypeError, AttributeError, ImportError) as error:
        cause = f": {error.__cause__}" if error.__cause__ else ""
        raise document.error((), f"not a logging configuration: {error}{cause}") from None


class LoadWatch:
    """Reports what a slow start is waiting for, and ends it at `limits.load_timeout`.

    It watches the thread that creates it.
    """

    def __init__(self, limit: float | None) -> None:
        self._step = "the project and its dependencies"
        self._folder: Path | None = None
        self._thread = threading.get_ident()
        # Python can interrupt only the main thread.
        self._limit = limit if threading.current_thread() is threading.main_thread() else None
        self._is_done = threading.Event()
        self._problem: str | None = None

    @contextmanager
    def watching(self) -> Iterator["LoadWatch"]:
        """Log every 30 s until the block ends. Raise StartError from it once the limit passes."""
        before = signal.signal(_INTERRUPT, signal.default_int_handler) if self._limit else None
        reporter = threading.Thread(target=self._report, name="load-watch", daemon=True)
        reporter.start()
        try:
            yield self
        except KeyboardInterrupt:
            if self._problem is None:
                raise
            raise StartError(self._problem) from None
        finally:
            self._is_done.set()
            reporter.join()
            if before is not None and signal.getsignal(_INTERRUPT) is signal.default_int_handler:
                signal.signal(_INTERRUPT, before)

    def project_is_ready(self, project: Project | None) -> None:
        """Note that the project is fetched and installed, and that its models and code are next."""
        self._step = "the models and the predictor"
        self._folder = project.folder if project else None

    def _report(self) -> None:
        began, limit = monotonic(), self._limit or math.inf
        pause = min(_REPORT_SECONDS, limit / 2)
        while not self._is_done.wait(min(pause, began + limit - monotonic())):
            if (seconds := monotonic() - began) >= limit:
                self._problem = (
                    f"gave up loading {self._step} after {limit:g} s, {self._place()}; "
                    "if it needs longer, raise limits.load_timeout"
                )
                signal.pthread_kill(self._thread, _INTERRUPT)
                return
            logger.warning("still loading %s after %.0f s, %s", self._step, seconds, self._place())

    def _place(self) -> str:
        """Name the project's innermost running line, or else that of the watched thread."""
        frames = sys._current_frames()
        our_threads = (x.ident for x in threading.enumerate() if x.name.startswith("cortex-"))
        stacks = [
            traceback.extract_stack(frames[x]) for x in (self._thread, *our_threads) if x in frames
        ]
        in_project = [
            line
            for stack in stacks
            for line in stack
            if line.filename.startswith(f"{self._folder}/") and "-packages/" not in line.filename
        ]
        line = (in_project or stacks[0])[-1]
        return f"at {line.filename}:{line.lineno} in {line.name}"

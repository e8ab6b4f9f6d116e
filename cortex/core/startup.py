"""Says what a slow start is waiting for, and ends the start at `limits.load_timeout`."""

import math
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from cortex.config.document import Document
from cortex.config.options import CONTAINER_STATE_DIR, STATE_DIR_VARIABLE, RunOptions
from cortex.config.spec import ApiSpec
from cortex.core.project import Project, export_variables, prepare_process
from cortex.lib.errors import SpecError, StartError
from cortex.lib.log import logger
from cortex.lib.storage.cache import DownloadCache
from cortex.models.protocol import ApplyPlans, ControllerClient
from cortex.models.records import needs_durable_state

_REPORT_SECONDS = 30.0
_INTERRUPT = signal.SIGUSR2


class LoadWatch:
    """Watches the thread that creates it while that thread loads an API."""

    def __init__(self, limit: float | None) -> None:
        self._step = "the project and its dependencies"
        self._folder: Path | None = None
        self._thread = threading.get_ident()
        # Python can interrupt only the main thread.
        self._limit = limit if threading.current_thread() is threading.main_thread() else None
        self._is_done = threading.Event()
        self._problem: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Log every 30 s until the block ends. Raise StartError from it once the limit passes."""
        before = signal.signal(_INTERRUPT, signal.default_int_handler) if self._limit else None
        reporter = threading.Thread(target=self._report, name="load-watch", daemon=True)
        reporter.start()
        try:
            yield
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
        ours = (x.ident for x in threading.enumerate() if x.name.startswith("cortex-"))
        stacks = [traceback.extract_stack(frames[x]) for x in (self._thread, *ours) if x in frames]
        own = [
            line
            for stack in stacks
            for line in stack
            if line.filename.startswith(f"{self._folder}/") and "-packages/" not in line.filename
        ]
        line = (own or stacks[0])[-1]
        return f"at {line.filename}:{line.lineno} in {line.name}"


# Applies `CORTEX_LOG_CONFIG_FILE`: the `logging` module's dictConfig, as YAML.


def apply_log_config(path: Path) -> None:
    from logging.config import dictConfig

    if not path.is_file():  # Cortex always set the variable, to a file in its own images
        logger.warning("CORTEX_LOG_CONFIG_FILE: there is no %s, so logging stays as it is", path)
        return
    document = Document.read(str(path), path)
    try:
        dictConfig({**document.value, "disable_existing_loggers": False})
    except (ValueError, TypeError, AttributeError, ImportError) as error:
        cause = f": {error.__cause__}" if error.__cause__ else ""
        raise document.error((), f"not a logging configuration: {error}{cause}") from None


# Starts an API in a process that is to run it: a worker, a job's runner or someone's server.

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
        statsd = options.statsd_host, options.statsd_port or spec.metrics.statsd_port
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

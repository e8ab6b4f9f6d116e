"""Says what a slow start is waiting for, and ends the start at `limits.load_timeout`."""

import math
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

from cortex.lib.errors import StartError
from cortex.lib.log import logger
from cortex.lib.project.preparation import Project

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

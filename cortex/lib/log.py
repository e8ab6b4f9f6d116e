"""Writes the server's log to standard error, and formats users' tracebacks for it."""

import json
import logging
import re
import select
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime, timezone
from functools import cache
from pathlib import Path
from typing import Any

from cortex.lib.errors import HTTPError, PredictorError

logger = logging.getLogger("cortex")
# Has its own level, so that `?debug=true` shows something whatever `log_level` is.
debug_logger = logger.getChild("debug")
access_logger = logger.getChild("access")

# Set while user code runs, so that what it logs can be traced to its request.
REQUEST_ID: ContextVar[str | None] = ContextVar("cortex request id", default=None)

# Characters that could end a line, move a terminal's cursor or reverse the text after it.
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_PACKAGE = f"{Path(__file__).parents[1]}/"
_SERVER_FILES = (_PACKAGE, "<frozen ")  # whose frames are left out of a user's traceback
_WRITE_TIMEOUT = 0.25

# The project's dependency files that were not installed. Like the import path, it is process-wide.
_not_installed: list[str] = []


def configure_logging(
    as_json: bool = False, *, access: bool = False, worker: int | None = None
) -> None:
    """Set up this process's log. `worker` is its number, if it is one of several."""
    layout = "%(asctime)s %(levelname)s " + ("" if worker is None else f"worker {worker}: ")
    text = _TextFormatter(layout + "%(message)s", "%Y-%m-%d %H:%M:%S")
    handler, last_resort = _DroppingHandler(sys.stderr), _DroppingHandler(sys.stderr)
    for each in (handler, last_resort):
        each.setFormatter(_JsonLineFormatter(worker) if as_json else text)
    logging.captureWarnings(as_json)
    for ours in (logger, *map(logging.getLogger, ("waitress", "py.warnings"))):
        ours.handlers = [handler]
        ours.propagate = False
    # For other loggers. A handler on the root would make the user's basicConfig do nothing.
    last_resort.setLevel(logging.WARNING)
    logging.lastResort = last_resort
    logger.setLevel(logging.INFO)
    debug_logger.setLevel(logging.INFO)
    access_logger.setLevel(logging.INFO if access else logging.WARNING)


def log_request(
    to: logging.Logger, level: int, request: str, text: str, *values: object, **options: Any
) -> None:
    """Log a line about a request. A `fields` option adds keys to it in the JSON format."""
    extra = {"request_id": request, "fields": options.pop("fields", {})}
    to.log(level, "[%s] " + text, request, *values, extra=extra, **options)


def log_failure(error: HTTPError, request: str) -> None:
    """Log why a request failed, with the user's traceback if the predictor raised."""
    if isinstance(error, PredictorError):
        frames = user_traceback(error.cause)
        log_request(logger, logging.ERROR, request, "%s failed:\n%s", error.place, frames)
    else:
        detail = f" ({error.detail})" if error.detail else ""
        log_request(logger, logging.ERROR, request, "%d: %s%s", error.status, error.message, detail)


def predictor_logger(name: str, formatter: logging.Formatter) -> logging.Logger:
    """Return a logger for predictors, which writes to standard output at `log_level`."""
    child = logger.getChild(name)
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(formatter)
    child.handlers, child.propagate = [handler], False
    return child


@cache
def cx_logger() -> logging.Logger:
    """Return the logger that early Cortex predictors import. It writes to standard output."""
    return predictor_logger(
        "text", _CortexFormatter("%(asctime)s:cortex:%(levelname)s:%(message)s")
    )


def timestamp(seconds: float) -> str:
    """Format a time since 1970 as ISO 8601 in UTC, with milliseconds."""
    utc = datetime.fromtimestamp(seconds, timezone.utc)
    return utc.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def escape(text: str) -> str:
    """Return the text as one line, with control characters escaped for a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def indent(text: str) -> str:
    """Indent the text's later lines, so that none can pass for a log record of its own."""
    return "\n    ".join(map(escape, text.rstrip("\n").split("\n")))


class RateLimit:
    """Keeps callers from flooding the log: allows `burst` events, then one every `seconds`."""

    def __init__(
        self, burst: int, seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._burst = burst
        self._seconds = seconds
        self._clock = clock
        self._lock = threading.Lock()  # guards _left and _counted_at
        self._left = float(burst)
        self._counted_at = clock()

    def allows(self) -> bool:
        """Tell whether one more event is allowed now, and count it if so."""
        with self._lock:
            now = self._clock()
            self._left = min(self._burst, self._left + (now - self._counted_at) / self._seconds)
            self._counted_at = now
            if allowed := self._left >= 1:
                self._left -= 1
            return allowed


def user_traceback(error: BaseException) -> str:
    """Format an error's traceback without the server's own frames."""
    summary = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = summary
    while link is not None:
        link.stack[:] = [
            frame for frame in link.stack if not frame.filename.startswith(_SERVER_FILES)
        ]
        link = link.__cause__ or link.__context__
    return "".join(summary.format()).rstrip() + _import_advice(error)


def user_stack(thread: int) -> str:
    """Format the stack of a running thread without the server's own frames."""
    frame = sys._current_frames().get(thread)
    frames = traceback.extract_stack(frame) if frame else []
    ours = [at for at, each in enumerate(frames) if each.filename.startswith(_PACKAGE)]
    called_by_us = frames[ours[0] :] if ours else frames
    users = [each for each in called_by_us if not each.filename.startswith(_SERVER_FILES)]
    return "".join(traceback.format_list(users)).rstrip()


def advise_on_imports(not_installed: Sequence[str]) -> None:
    """Record the dependency files that were not installed, for a failed import's advice."""
    _not_installed[:] = not_installed


def _import_advice(error: BaseException) -> str:
    if not isinstance(error, ModuleNotFoundError):
        return ""
    if _not_installed:
        return (
            f"\nThe project has {' and '.join(_not_installed)}, which is acted on only with "
            f"--install. Add that flag, or install {error.name} for {sys.executable}."
        )
    return (
        f"\nInstall {error.name} for {sys.executable}, list it in requirements.txt and start with "
        "--install, or set predictor.python_path."
    )


class _TextFormatter(logging.Formatter):
    """Formats a record as text, with its later lines indented."""

    def format(self, record: logging.LogRecord) -> str:
        return indent(super().format(record))


class _CortexFormatter(_TextFormatter):
    """Formats a record as `cx_logger` did in Cortex, with microseconds in its time."""

    def formatTime(self, record: logging.LogRecord, datefmt: str | None = None) -> str:
        return datetime.fromtimestamp(record.created).isoformat(" ", "microseconds")


class _JsonLineFormatter(logging.Formatter):
    """Formats a record as one line of JSON."""

    def __init__(self, worker: int | None) -> None:
        super().__init__()
        self._worker = {} if worker is None else {"worker": worker}

    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)
        request = getattr(record, "request_id", None) or REQUEST_ID.get()
        line = {
            "time": timestamp(record.created),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": message.removeprefix(f"[{request}] "),
            **({"request_id": str(request)} if request else {}),
            **self._worker,
            "pid": record.process,
        }
        return json.dumps(line | getattr(record, "fields", {}))


class _DroppingHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Drops lines while nobody reads them, so that a stalled reader cannot stop the server."""

    _dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError, ValueError):  # the stream is not a file
            seconds = 0 if self._dropped else _WRITE_TIMEOUT
            if not select.select([], [self.stream], [], seconds)[1]:
                self._dropped += 1
                return
        if dropped := self._dropped:
            self._dropped, text = 0, "lines dropped while the log was not being read: %d"
            self.emit(
                logger.makeRecord(logger.name, logging.WARNING, "", 0, text, (dropped,), None)
            )
        super().emit(record)

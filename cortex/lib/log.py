"""The server's log, on standard error, and the loggers that predictors import."""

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

# All that could end a line, move a terminal's cursor or reverse the text after it.
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape(text: str) -> str:
    """The text as one line that a terminal shows and does not obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def indent(text: str) -> str:
    """The text with its later lines set in, so that none can pass for a record of its own."""
    return "\n    ".join(map(escape, text.rstrip("\n").split("\n")))


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return indent(super().format(record))


@cache
def cx_logger() -> logging.Logger:
    """For predictors that imported it from Cortex up to 0.25. It writes to standard output."""
    return predictor_logger(
        "text", _CortexFormatter("%(asctime)s:cortex:%(levelname)s:%(message)s")
    )


class _CortexFormatter(_Formatter):
    def formatTime(self, record: logging.LogRecord, datefmt: str | None = None) -> str:
        return datetime.fromtimestamp(record.created).isoformat(" ", "microseconds")


def predictor_logger(name: str, formatter: logging.Formatter) -> logging.Logger:
    """It follows `log_level`."""
    child = logger.getChild(name)
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(formatter)
    child.handlers, child.propagate = [handler], False
    return child


def log_request(
    to: logging.Logger, level: int, request: str, text: str, *values: object, **options: Any
) -> None:
    """`fields` go into a JSON line beside the message."""
    extra = {"request_id": request, "fields": options.pop("fields", {})}
    to.log(level, "[%s] " + text, request, *values, extra=extra, **options)


class JsonFormatter(logging.Formatter):
    def __init__(self, worker: int | None) -> None:
        super().__init__()
        self._worker = {} if worker is None else {"worker": worker}

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, timezone.utc)
        message = super().format(record)
        request = getattr(record, "request_id", None) or REQUEST_ID.get()
        line = {
            "time": time.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": message.removeprefix(f"[{request}] "),
            **({"request_id": str(request)} if request else {}),
            **self._worker,
            "pid": record.process,
        }
        return json.dumps(line | getattr(record, "fields", {}))


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    """Drops lines that nobody reads, or a stalled log collector would stop the server."""

    _PATIENCE_SECONDS = 0.25
    _dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError, ValueError):  # it is no file
            seconds = 0 if self._dropped else self._PATIENCE_SECONDS
            if not select.select([], [self.stream], [], seconds)[1]:
                self._dropped += 1
                return
        if dropped := self._dropped:
            self._dropped, text = 0, "lines dropped while the log was not being read: %d"
            self.emit(
                logger.makeRecord(logger.name, logging.WARNING, "", 0, text, (dropped,), None)
            )
        super().emit(record)


def configure_logging(
    as_json: bool = False, *, access: bool = False, worker: int | None = None
) -> None:
    """`worker` is this process's number, if it is one of several."""
    layout = "%(asctime)s %(levelname)s " + ("" if worker is None else f"worker {worker}: ")
    text = _Formatter(layout + "%(message)s", "%Y-%m-%d %H:%M:%S")
    handler, warnings = _Handler(sys.stderr), _Handler(sys.stderr)
    for each in (handler, warnings):
        each.setFormatter(JsonFormatter(worker) if as_json else text)
    logging.captureWarnings(as_json)
    for ours in (logger, *map(logging.getLogger, ("waitress", "py.warnings"))):
        ours.handlers = [handler]
        ours.propagate = False
    # For other loggers. A handler on the root would make the user's basicConfig do nothing.
    warnings.setLevel(logging.WARNING)
    logging.lastResort = warnings
    logger.setLevel(logging.INFO)
    debug_logger.setLevel(logging.INFO)
    access_logger.setLevel(logging.INFO if access else logging.WARNING)


# Keeps what callers can cause from flooding the log.


class RateLimit:
    """Allows `burst` at once, and one more for every `seconds` that pass."""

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
        with self._lock:
            now = self._clock()
            self._left = min(self._burst, self._left + (now - self._counted_at) / self._seconds)
            self._counted_at = now
            if allowed := self._left >= 1:
                self._left -= 1
            return allowed


# Tracebacks of user code, without the server's own frames.

_SERVER = (str(Path(__file__).parents[1]) + "/", "<frozen ")
# Like the import path, this belongs to the process.
_not_installed: list[str] = []


def advise_on_imports(not_installed: Sequence[str]) -> None:
    """Names the project's dependency files that were not acted on."""
    _not_installed[:] = not_installed


def log_failure(error: HTTPError, request: str) -> None:
    if isinstance(error, PredictorError):
        frames = user_traceback(error.cause)
        log_request(logger, logging.ERROR, request, "%s failed:\n%s", error.place, frames)
    else:
        detail = f" ({error.detail})" if error.detail else ""
        log_request(logger, logging.ERROR, request, "%d: %s%s", error.status, error.message, detail)


def user_traceback(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = summary
    while link is not None:
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(_SERVER)]
        link = link.__cause__ or link.__context__
    return "".join(summary.format()).rstrip() + _import_advice(error)


def user_stack(thread: int) -> str:
    """Where the thread is now."""
    frame = sys._current_frames().get(thread)
    frames = traceback.extract_stack(frame) if frame else []
    ours = [at for at, each in enumerate(frames) if each.filename.startswith(_SERVER[0])]
    users = [x for x in frames[ours[0] if ours else 0 :] if not x.filename.startswith(_SERVER)]
    return "".join(traceback.format_list(users)).rstrip()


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

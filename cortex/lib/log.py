"""The server's log, on standard error, and the loggers that predictors import."""

import logging
import re
import sys
from datetime import datetime
from functools import cache

logger = logging.getLogger("cortex")
# Has its own level, so that `?debug=true` shows something whatever `log_level` is.
debug_logger = logger.getChild("debug")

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


def configure_logging() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for each in (logger, logging.getLogger("waitress")):
        each.handlers = [handler]
        each.propagate = False
    logger.setLevel(logging.INFO)
    debug_logger.setLevel(logging.INFO)

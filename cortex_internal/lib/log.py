"""Provides `logger`, with which a predictor writes JSON lines to standard output."""

import json
import logging

from cortex.lib.errors import UnwritableResult
from cortex.lib.log import predictor_logger
from cortex.lib.tensor.json_codec import write_json

_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "asctime", "message"}


class _JsonFormatter(logging.Formatter):
    """Formats a record as Cortex did: one line of JSON, with the keys of `extra=`."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "asctime": self.formatTime(record),
            "levelname": record.levelname,
            "message": record.getMessage(),
            "process": record.process,
        }
        if record.exc_info:
            line["exc_info"] = self.formatException(record.exc_info)
        extra = {key: _plain(x) for key, x in vars(record).items() if key not in _NOT_EXTRA}
        return json.dumps(line | extra)


def _plain(value: object) -> object:
    try:
        return json.loads(write_json(value))
    except UnwritableResult:
        return str(value)


logger = predictor_logger("json", _JsonFormatter())

"""Durations and sizes as configuration files write them."""

import re

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_SECONDS["d"] = 24 * _SECONDS["h"]
_NUMBER = r"(\d{1,15}(?:\.\d{1,15})?|\.\d{1,15})"
_TERM = re.compile(rf"{_NUMBER} *(ns|us|µs|ms|s|m|h|d) *")
_SIZE = re.compile(rf"{_NUMBER} *(?:([kmgt])(i?))?b?")
MAX_DURATION = 365 * 24 * 3600


class Duration(float):
    """Seconds, written as in Go, and with days: `50ms`, `1m30s`, `7d`."""

    @classmethod
    def parse(cls, value: object) -> "Duration":
        text = str(value).strip().lower()
        if text != "0" and (not text or _TERM.sub("", text)):
            raise ValueError("expected a duration with its unit, such as 500ms, 60s or 1m30s")
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in _TERM.findall(text))
        if seconds > MAX_DURATION:
            raise ValueError("expected a duration of at most a year")
        return cls(seconds)

    def written(self) -> str:
        return f"{self:.9f}".rstrip("0").rstrip(".") + "s"


class Size(int):
    """Bytes, written as in Kubernetes: `64Mi` is 64 * 1024**2, and `64M` is 64 * 1000**2."""

    @classmethod
    def parse(cls, value: object) -> "Size":
        if match := _SIZE.fullmatch(str(value).strip().lower()):
            number, prefix, binary = match.groups()
            power = "kmgt".index(prefix) + 1 if prefix else 0
            if size := cls(float(number) * (1024 if binary else 1000) ** power):
                return size
        raise ValueError("expected a size above zero, such as 512Ki, 64Mi or 1G")

"""Reads a model's settings for OpenVINO, which are spelt as OVMS spells them."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from cortex.config.document import Document
from cortex.config.keys import BadKey
from cortex.lib.client.settings import AUTO, Extent, Extents, OpenVinoSpec
from cortex.lib.errors import SpecError
from cortex.lib.wording import quote

T = TypeVar("T")

MAX_RANK = 32
MAX_NIREQ = 100_000

_EXTENT = re.compile(r"(-1|\?)|([1-9][0-9]{0,8})(?::([1-9][0-9]{0,8}))?")
_LAYOUT = re.compile(r"([A-Z?.]{1,32})(?::([A-Z?.]{1,32}))?")
_DEVICE = re.compile(r"[A-Z][A-Z0-9_.,:() -]{0,199}")
# OpenVINO has dropped these, and OVMS translates them.
_RENAMED = {
    "CPU_THROUGHPUT_STREAMS": "NUM_STREAMS",
    "GPU_THROUGHPUT_STREAMS": "NUM_STREAMS",
    "CPU_THREADS_NUM": "INFERENCE_NUM_THREADS",
    "CPU_BIND_THREAD": "ENABLE_CPU_PINNING",
}
_AUTO_STREAMS = ("CPU_THROUGHPUT_AUTO", "GPU_THROUGHPUT_AUTO")


def read_settings(given: Mapping[str, object]) -> OpenVinoSpec:
    """Read the keys of `OpenVinoKeys`, and pass over any other. Raises BadKey."""
    settings: dict[str, Any] = {}
    for key, read in _READERS.items():
        try:
            if given.get(key) not in (None, ""):
                settings[key] = read(given[key])
        except ValueError as error:
            raise BadKey(key, str(error)) from None
    return OpenVinoSpec(**settings)


def _batch_size(value: object) -> Extent | str | None:
    if (text := str(value).strip().lower()) in (AUTO, "0"):
        return AUTO if text == AUTO else None
    if (extent := _extent(text)) is None:
        raise ValueError(f'expected a number, -1, "1:8" or "auto", got {quote(value)}')
    return extent


def _shape(value: object) -> Extents | str:
    if isinstance(value, str) and value.strip().lower() == AUTO:
        return AUTO
    parts = value if isinstance(value, list) else str(value).strip().strip("()[]").split(",")
    extents = tuple(filter(None, map(_extent, parts)))
    if not 0 < len(extents) == len(parts) <= MAX_RANK:
        form = f'"auto", or up to {MAX_RANK} sizes such as "(1,3,-1,200:400)"'
        raise ValueError(f"expected {form}, got {quote(value)}")
    return extents


def _extent(value: object) -> Extent | None:
    if (match := _EXTENT.fullmatch("".join(str(value).split()))) is None:
        return None
    if match[1]:
        return -1, -1
    least, most = int(match[2]), int(match[3] or match[2])
    return (least, most) if least <= most else None


def _layout(value: object) -> tuple[str, str]:
    if not (
        isinstance(value, str) and (match := _LAYOUT.fullmatch("".join(value.upper().split())))
    ):
        raise ValueError(f'expected the axes, such as "NCHW" or "NHWC:NCHW", got {quote(value)}')
    return match[1], match[2] or match[1]


def _by_name(read: Callable[[object], T]) -> Callable[[object], tuple[tuple[str, T], ...]]:
    """Extend a reader of one tensor's value to a mapping of them by the tensors' names."""

    def by_name(value: object) -> tuple[tuple[str, T], ...]:
        if (given := as_mapping(value)) is None:
            return (("", read(value)),)
        return tuple((str(name), read(each)) for name, each in given.items())

    return by_name


def _nireq(value: object) -> int | None:
    if not re.fullmatch("[0-9]{1,6}", text := str(value).strip()) or int(text) > MAX_NIREQ:
        raise ValueError(f"expected a whole number from 0 to {MAX_NIREQ}, got {quote(value)}")
    return int(text) or None


def _target_device(value: object) -> str:
    if not (isinstance(value, str) and _DEVICE.fullmatch(device := value.strip().upper())):
        raise ValueError(f'expected a device such as "CPU" or "AUTO:GPU,CPU", got {quote(value)}')
    return device


def _plugin_config(value: object) -> str:
    if (given := as_mapping(value)) is None:
        raise ValueError(f"expected a mapping of OpenVINO's properties, got {quote(value)}")
    return json.dumps(_properties(given), sort_keys=True)


def _properties(given: Mapping[object, object]) -> dict[str, object]:
    properties: dict[str, object] = {}
    for key, value in given.items():
        name = str(key).strip().upper()
        if isinstance(value, dict):
            properties[name] = _properties(value)
        elif value in _AUTO_STREAMS:
            properties["PERFORMANCE_HINT"] = "THROUGHPUT"
        elif isinstance(value, str | int | float):
            text = ("YES" if value else "NO") if isinstance(value, bool) else str(value).strip()
            properties[_RENAMED.get(name, name)] = text
        elif value is not None:
            raise ValueError(f"{quote(key)}: expected text or a number, got {quote(value)}")
    return properties


def as_mapping(value: object) -> Mapping[object, object] | None:
    """Return a mapping, which may be JSON in a string as in OVMS's flags, or else None."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(SpecError):
            value = Document.parse(".json", value.encode(errors="replace")).value
    return value if isinstance(value, dict) else None


_READERS: dict[str, Callable[[object], object]] = {
    "batch_size": _batch_size,
    "shape": _by_name(_shape),
    "layout": _by_name(_layout),
    "nireq": _nireq,
    "target_device": _target_device,
    "plugin_config": _plugin_config,
}

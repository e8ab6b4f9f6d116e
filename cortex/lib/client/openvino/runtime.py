"""OpenVINO, imported with its telemetry off, and its errors put plainly."""

import os
import re
from functools import cache
from typing import Any

os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # or the import itself is reported

import openvino as ov

from cortex.lib.wording import one_line

__all__ = ["core", "ov", "reason"]

_INTERNALS = re.compile(
    r"(?m)^(Exception from|Check '.*' failed at) \S+:\d+:$"
    r"|(?<=^While validating node )'.*' with friendly_name "
)


@cache
def core(threads: int) -> Any:
    """With defaults that a model's plugin_config may overrule."""
    made = ov.Core()
    made.set_property({"ENABLE_MMAP": False})  # a local file may be overwritten while it serves
    # Each worker would pin its threads to the same cores.
    made.set_property("CPU", {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False})
    return made


def reason(error: Exception) -> str:
    return one_line(_INTERNALS.sub("", str(error)))

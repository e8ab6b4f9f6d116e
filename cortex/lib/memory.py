"""How much memory this process holds."""

import resource
import sys


def resident_bytes() -> int:
    """Now, on Linux. Elsewhere, at its peak."""
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * resource.getpagesize()
    except OSError:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024

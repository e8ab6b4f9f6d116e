"""How much memory this process holds."""

import resource
import sys

_LARGE_BLOCK = 8 * 1024**2 + 1


def keep_freed_blocks() -> None:
    """Freeing one large block raises glibc's thresholds (see mallopt(3)). Otherwise it gives each
    large body's pages back to the kernel, and the next body faults them in again.
    """
    bytes(_LARGE_BLOCK)


def give_back_freed_memory() -> None:
    """glibc keeps what a model has freed, in the heap of each thread that has loaded one."""
    if sys.platform == "linux":
        import ctypes

        getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)  # musl has none, and needs none


def resident_bytes() -> int:
    """Now, on Linux. Elsewhere, at its peak."""
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * resource.getpagesize()
    except OSError:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024

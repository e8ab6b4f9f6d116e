"""How much memory this process holds."""

import os
import resource
import sys

_LARGE_BLOCK = 8 * 1024**2 + 1
_M_ARENA_MAX = -8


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


def make_no_more_heaps() -> None:
    """glibc gives a new thread a new heap, up to 8 for each of the host's cores, and the end of
    each keeps up to 64 MiB that no trim gives back. This has later threads share those there are.
    """
    if sys.platform == "linux" and "MALLOC_ARENA_MAX" not in os.environ:
        import ctypes

        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_M_ARENA_MAX, 2)


def resident_bytes() -> int:
    """Now, on Linux. Elsewhere, at its peak."""
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * resource.getpagesize()
    except OSError:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024

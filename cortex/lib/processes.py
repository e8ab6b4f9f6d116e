"""Child processes: how each ended, though one thread reaps them all, and how they end with us."""

import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

_PR_SET_PDEATHSIG = 1

# Like the table of children itself, these belong to the process.
_lock = threading.Lock()  # guards _started, and every wait
_started: dict[int, subprocess.Popen[bytes]] = {}


def python_command(module: str, function: str, argument: str) -> list[str]:
    """With this process's import path, and not the working directory that `-c` puts first."""
    code = f"import sys; sys.path[:] = sys.argv[2:]; from {module} import {function}; {function}()"
    return [sys.executable, "-c", code, argument, *sys.path]


def start_child(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    with _lock:
        child = subprocess.Popen(command, **options)
        _started[child.pid] = child
    return child


def exit_code(child: subprocess.Popen[bytes]) -> int | None:
    with _lock:
        if (code := child.poll()) is not None:
            _started.pop(child.pid, None)
    return code


def reap_all() -> list[tuple[int, int]]:
    """The id and exit code of each that has ended, and that `start_child` did not start."""
    others = []
    with _lock, suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(found[1])
            if child := _started.pop(found[0], None):
                child.returncode = code
            else:
                others.append((found[0], code))
    return others


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"


def end_with_parent(parent: int) -> None:
    """On Linux, with the thread that started this process. It needs no turn at the GIL."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        sys.exit(1)


# How much memory this process holds.

_LARGE_BLOCK = 8 * 1024**2 + 1
_M_ARENA_MAX = -8


def keep_freed_blocks() -> None:
    """Freeing one large block raises glibc's thresholds (see mallopt(3)). Otherwise it gives each
    large body's pages back to the kernel, and the next body faults them in again.
    """
    bytes(_LARGE_BLOCK)


def release_freed_memory() -> None:
    """glibc keeps what a model has freed, in the heap of each thread that has loaded one."""
    if sys.platform == "linux":
        import ctypes

        getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)  # musl has none, and needs none


def limit_malloc_arenas() -> None:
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

"""Starts and reaps child processes, and measures and tunes this process's memory."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

_PR_SET_PDEATHSIG = 1  # from <sys/prctl.h>
_M_ARENA_MAX = -8  # from <malloc.h>
_LARGE_BLOCK = 8 * 1024**2 + 1

# One thread reaps all children, so it has to pass their exit codes on to the `Popen` objects.
_lock = threading.Lock()  # guards _started, and every wait
_started: dict[int, subprocess.Popen[bytes]] = {}


def python_command(module: str, function: str, argument: str) -> list[str]:
    """Return the command that calls a function in a new Python process.

    The child gets this process's import path, without the working directory that `-c` puts first.
    """
    code = f"import sys; sys.path[:] = sys.argv[2:]; from {module} import {function}; {function}()"
    return [sys.executable, "-c", code, argument, *sys.path]


def start_child(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a child whose exit code is kept even if `reap_all` is what reaps it."""
    with _lock:
        child = subprocess.Popen(command, **options)
        _started[child.pid] = child
    return child


def exit_code(child: subprocess.Popen[bytes]) -> int | None:
    """Return the exit code of a child from `start_child`, or None if it is still running."""
    with _lock:
        if (code := child.poll()) is not None:
            _started.pop(child.pid, None)
    return code


def reap_all() -> list[tuple[int, int]]:
    """Reap every child that has ended. Return the id and code of those not from `start_child`."""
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
    """Describe an exit code, as the end of a sentence about the process."""
    if code >= 0:
        return f"exited with status {code}"
    hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"


def end_with_parent(parent: int) -> None:
    """Have Linux kill this process when the thread that started it ends.

    The kernel does it, so it works even while native code holds the GIL.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        sys.exit(1)


def keep_freed_blocks() -> None:
    """Make glibc keep large freed blocks, so that each large body does not fault its pages in.

    Freeing one large block raises glibc's thresholds for good: see mallopt(3).
    """
    bytes(_LARGE_BLOCK)


def release_freed_memory() -> None:
    """Return freed memory to the kernel. glibc would keep what an unloaded model has used."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)  # musl has none, and needs none


def limit_malloc_arenas() -> None:
    """Make later threads share glibc's existing heaps.

    By default each new thread gets a heap, up to 8 for each of the host's cores, and each heap
    keeps up to 64 MiB that no trim releases.
    """
    if sys.platform == "linux" and "MALLOC_ARENA_MAX" not in os.environ:
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_M_ARENA_MAX, 2)


def resident_bytes() -> int:
    """Return this process's resident memory: the current figure on Linux, elsewhere the peak."""
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * resource.getpagesize()
    except OSError:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024


def allow_open_files(count: int) -> int:
    """Raise this process's limit, often 1,024, to `count` files. Return how many it may open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= count:
        return count
    allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    except (ValueError, OSError):
        return soft
    return allowed

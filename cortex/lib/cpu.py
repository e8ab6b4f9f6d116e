"""Decides how many compute threads a process uses, and how its threads are scheduled."""

import os
import sys
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from pathlib import Path

from cortex.lib.errors import StartError
from cortex.lib.wording import quote

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
MAX_THREADS = 1024


def usable_cpus(root: Path = Path("/")) -> float:
    """Return the cores that this process may run on, or its cgroup's quota if that is less."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min([cores, *_quotas(root)])


def threads_per_worker(cpus: float, workers: int = 1) -> int:
    """Return each worker's share of the CPUs, rounded down.

    Threads beyond a quota would be throttled together, and all of them would wait.
    """
    return max(1, int(cpus / workers))


def limit_threads(
    environ: MutableMapping[str, str], configured: int | None, cpus: float, workers: int = 1
) -> int:
    """Choose a thread count, and set the variables that libraries read when they are imported."""
    given = environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if not given:
        count = configured or threads_per_worker(cpus, workers)
        environ["OMP_NUM_THREADS"] = str(count)
    elif given.isdecimal() and 1 <= int(given) <= MAX_THREADS:
        count = int(given)
    else:
        raise StartError(f"OMP_NUM_THREADS: expected 1 to {MAX_THREADS}, got {quote(given)}")
    for name in THREAD_VARIABLES:
        environ.setdefault(name, str(count))
    return count


def use_batch_scheduling() -> None:
    """Set SCHED_BATCH, so that a waking thread does not preempt a running one.

    This cuts context switches under load. Threads that this one starts inherit it.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _quotas(root: Path) -> Iterator[float]:
    """Yield every quota from this process's cgroup up to the root, in cgroup v2 and v1."""
    groups = {Path()}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            groups.update([group, *group.parents])
    mount = root / "sys/fs/cgroup"
    for group in groups:
        v1 = mount / "cpu" / group
        for pair in (
            _read(mount / group / "cpu.max").split(),
            [_read(v1 / "cpu.cfs_quota_us"), _read(v1 / "cpu.cfs_period_us")],
        ):
            if len(pair) == 2 and all(number.isdecimal() and int(number) for number in pair):
                yield int(pair[0]) / int(pair[1])


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

"""Gives ONNX Runtime's sessions their threads, so that these do not grow with their number.

ONNX Runtime has one pool for the process, but it has two costs. Its threads spin for some tens of
milliseconds after each run that wakes them. And once it exists, a session with the default options
fails to open, which would break users' code. So the first sessions keep pools of their own.
"""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakSet

from cortex.lib.client.files import external_files
from cortex.lib.client.onnx.runtime import ort

OWN_POOLS = 4  # open sessions that have one whatever their size
LARGE_BYTES = 8 * 2**20  # beside a model of this size, a pool costs little


class ThreadPools:
    """Opens the sessions of one process, from any thread.

    Past the first few they use the process's pool, if `may_share` says that no user's code runs
    here. Otherwise a small model runs on the thread that calls it.
    """

    def __init__(self, threads: int, *, may_share: bool) -> None:
        self._threads, self._may_share = threads, may_share
        self._lock = threading.Lock()  # guards the three below
        self._with_own_pool = WeakSet[Any]()
        self._opening = 0  # sessions that would fail if the process's pool started meanwhile
        self._is_shared = False

    def open(self, path: Path, start: Callable[[Any], Any]) -> Any:
        """Return the session that `start` makes from `SessionOptions` for the graph at `path`."""
        options = ort.SessionOptions()
        options.inter_op_num_threads = 1
        # Threads may spin between the steps of a run, but not after it, when ours need the cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with self._lock:
            is_early = len(self._with_own_pool) + self._opening < OWN_POOLS
            if self._may_share and not (is_early or self._opening or self._is_shared):
                ort.set_global_thread_pool_sizes(self._threads, 1)
                self._is_shared = True
            is_shared = self._is_shared
            if not is_shared:
                self._opening += 1
        if is_shared:
            options.use_per_session_threads = False
            return start(options)
        try:
            has_pool = is_early or _size(path) >= LARGE_BYTES
            options.intra_op_num_threads = self._threads if has_pool else 1
            session = start(options)
            if has_pool:
                with self._lock:
                    self._with_own_pool.add(session)
            return session
        finally:
            with self._lock:
                self._opening -= 1


def _size(graph: Path) -> int:
    """Return the bytes of a graph and of its external weights."""
    files = (graph, *(graph.parent / name for name in external_files(graph)))
    return sum(file.stat().st_size for file in files)

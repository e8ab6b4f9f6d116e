"""Unloads each version once its last lease has ended, on a thread that no caller waits for."""

import gc
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from cortex.lib.log import logger
from cortex.lib.memory import give_back_freed_memory
from cortex.lib.model.catalogue import Lease, ModelVersion

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
_MOMENTS = (0.0, 0.001, 0.004, 0.015)  # for the call that had the last lease to be on its way


class Janitor:
    """`freed` gets the edition's key."""

    def __init__(self, freed: Callable[[str], None]) -> None:
        self._freed = freed
        # A lease may end on any thread and under any lock, and only this kind of queue allows that.
        self._chores: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._awaited = 0  # versions that are retired and still leased; for the thread alone
        self._has_freed = False
        threading.Thread(target=self._run, name="cortex-unload", daemon=True).start()

    def after(
        self, lease: Lease, version: ModelVersion, close: Callable[[ModelVersion], None]
    ) -> None:
        chore = partial(self._unload, [version], close)
        weakref.finalize(lease, self._chores.put, chore).atexit = False

    def expect(self) -> None:
        """A version has been retired."""
        self._chores.put(self._await_one)

    def soon(self, chore: Callable[[], None]) -> None:
        self._chores.put(chore)

    def _await_one(self) -> None:
        self._awaited += 1

    def _unload(self, box: list[ModelVersion], close: Callable[[ModelVersion], None]) -> None:
        version = box.pop()
        assert version.edition is not None
        key, remains = version.edition.key, [weakref.ref(version)]
        may_have_cycles = version.predictor is not None or hasattr(version.loaded, "has_cycles")
        with suppress(TypeError):
            remains.append(weakref.ref(version.own))
        try:
            close(version)
        finally:
            del version
            for moment in _MOMENTS:
                if remains[0]() is not None:
                    time.sleep(moment)
            if may_have_cycles or any(each() is not None for each in remains):
                gc.collect()
            self._awaited, self._has_freed = self._awaited - 1, True
            self._freed(key)

    def _run(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            try:
                is_due = self._awaited > 0 or self._has_freed
                self._chores.get(timeout=pause if is_due else None)()
                pause = _FIRST_PAUSE
            except Empty:
                if self._awaited > 0:  # a failed call's traceback may be all that has the lease
                    gc.collect()
                    pause = min(2 * pause, _LONGEST_PAUSE)
                if self._has_freed:
                    self._has_freed = False
                    give_back_freed_memory()
            except Exception as error:
                logger.error("a version was not unloaded cleanly: %a", error)

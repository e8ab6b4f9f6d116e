"""Unloads each version once its last lease has ended, on a thread that no caller waits for."""

import gc
import itertools
import math
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Protocol

from cortex.lib.client.files import external_files
from cortex.lib.errors import HTTPError, ModelError, StartError, TimedOut, Unavailable, WouldBlock
from cortex.lib.log import logger
from cortex.lib.processes import release_freed_memory
from cortex.lib.storage.artifact import has_changed
from cortex.lib.storage.cache import CachedCopy, DownloadCache
from cortex.lib.tensor.signature import Signature
from cortex.models.version import Holder, Lease, ModelVersion, Revision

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
        may_have_cycles = version.predictor is not None or bool(
            version.loaded and version.loaded.has_cycles
        )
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
                    release_freed_memory()
            except Exception as error:
                logger.error("a version was not unloaded cleanly: %a", error)


# The versions that one worker has in memory and on disk, within the cache's limits.

# Calls that each hold one version and want another could wait for each other for ever.
ROOM_SECONDS = 30.0
_BLOCKED_SECONDS = 0.02
_LEAVING_SECONDS = 0.25  # then a long call may have the one that was to make room


class Opener(Protocol):
    has_signatures: bool

    def open(self, edition: Revision, folder: Path) -> ModelVersion:
        """Raises StartError."""

    def close(self, version: ModelVersion) -> None:
        """After its last lease."""


class Withdrawn(Exception):
    """The plan has moved on since the caller read it."""


class ModelCache:
    """For any thread. A version counts against the limits from before it is fetched until after
    its last lease, so they are passed only where waiting would block an event loop for ever.
    """

    opener: Opener  # once the runtime is known, which takes the first plans

    def __init__(self, bundles: DownloadCache, in_memory: int | None, on_disk: int | None) -> None:
        self.warm: dict[str, ModelVersion] = {}  # by key, as all below are. Read without the lock
        self.signatures: dict[str, Signature | None] = {}  # of all that have been loaded
        self.loads = 0
        self.bundles = bundles
        self._most_in_memory, self._most_on_disk = in_memory or math.inf, on_disk or math.inf
        self._kept_warm = (in_memory or 0) // 2
        self._uses = itertools.count(1)
        self._janitor = Janitor(self._freed)
        self._changed = threading.Condition()  # guards all below, and changes to those above
        self._wanted: Counter[str] = Counter()
        self._loading: dict[str, futures.Future[tuple[ModelVersion, Lease]]] = {}
        self._in_memory: Counter[str] = Counter()  # loading, warm or leaving
        self._leaving = self._in_need = self._blocked_loops = 0
        self._files: dict[
            str, CachedCopy | None
        ] = {}  # the least recently used first; None: coming

    def want(self, editions: Iterable[Revision]) -> None:
        with self._changed:
            self._wanted.update(each.key for each in editions)

    def unwant(self, editions: Iterable[Revision]) -> None:
        """Undoes one `want`. Calls that have such a version keep it to their end."""
        with self._changed:
            for key in (each.key for each in editions):
                self._wanted[key] -= 1
                if not self._wanted[key]:
                    del self._wanted[key]
                    self.signatures.pop(key, None)
                    if key in self.warm:
                        self._retire(key)
                    if key in self._files:
                        self._janitor.soon(self._drop_unwanted_files)

    def fetch(self, edition: Revision) -> None:
        """Where there is no cache. Raises StartError."""
        self._folder(edition)
        if edition.key not in self._wanted:
            self._drop_unwanted_files()

    def take(
        self, edition: Revision, holder: Holder, loaded: Callable[[Revision], None] | None = None
    ) -> ModelVersion:
        """The first caller loads it, and the others wait. Raises StartError or HTTPError."""
        version = self.warm.get(edition.key)
        if version is None or (lease := version.lease) is None:
            if not holder.may_block:
                raise WouldBlock
            with self._noting_a_blocked_loop():
                version, lease = self._take_cold(edition, holder, loaded)
        version.used_at = next(self._uses)
        holder.held.append(lease)
        return version

    def drop_own_copies(self) -> None:
        """Removes the copies of local files that this process has made, unless another has them."""
        with self._changed:
            copies = [held for held in self._files.values() if held and held.is_new]
        for held in copies:
            if held.artifact.folder is not None:
                held.release()

    def counts(self) -> tuple[int, int]:
        """In memory, and on disk."""
        with self._changed:
            return self._in_memory.total(), len(self._files)

    @contextmanager
    def _noting_a_blocked_loop(self) -> Iterator[None]:
        """An async predictor's calls cannot end, and give up their leases, while one is here."""
        asyncio = sys.modules.get("asyncio")
        is_on_a_loop = bool(asyncio and asyncio._get_running_loop())
        with self._changed:
            self._blocked_loops += is_on_a_loop
        try:
            yield
        finally:
            with self._changed:
                self._blocked_loops -= is_on_a_loop

    def _take_cold(
        self, edition: Revision, holder: Holder, loaded: Callable[[Revision], None] | None
    ) -> tuple[ModelVersion, Lease]:
        key = edition.key
        while True:
            with self._changed:
                if (version := self.warm.get(key)) and version.lease:
                    return version, version.lease
                if key not in self._wanted:
                    raise Withdrawn
                if (load := self._loading.get(key)) is None:
                    load = self._loading[key] = futures.Future()
                    break
            if self._most_in_memory < math.inf:  # its leader may be waiting for our room
                holder.let_go()
            try:
                problem = load.exception(holder.deadline and holder.deadline - monotonic())
            except futures.TimeoutError:
                raise TimedOut from None
            if not isinstance(problem, HTTPError):  # which would be the leader's own affair
                return load.result()
        try:
            load.set_result(self._load(edition, holder))
        except BaseException as error:
            load.set_exception(error)
            raise
        finally:
            with self._changed:
                del self._loading[key]
        if loaded:
            loaded(edition)
        return load.result()

    def _load(self, edition: Revision, holder: Holder) -> tuple[ModelVersion, Lease]:
        key = edition.key
        self._make_room(key, holder)
        try:
            version = self.opener.open(edition, self._folder(edition))
        except BaseException as error:
            self._freed(key, was_leaving=False)
            if isinstance(error, StartError) or not isinstance(error, Exception):
                raise
            raise ModelError(f"version {edition.version} did not load: {error!a}") from None
        lease = version.lease
        assert lease is not None
        self._janitor.after(lease, version, self.opener.close)
        with self._changed:
            version.used_at, self.warm[key] = next(self._uses), version
            self.loads += 1
            if key not in self._wanted:
                self._retire(key)
            else:
                self.signatures[key] = version.loaded.signature if version.loaded else None
            if len(self.warm) > self._most_in_memory:  # an event loop could not wait
                self._retire(self._by_use()[0])
            self._changed.notify_all()
        return version, lease

    def _make_room(self, key: str, holder: Holder) -> None:
        deadline = min(holder.deadline or math.inf, monotonic() + ROOM_SECONDS)
        with self._changed:
            self._in_need += 1
            try:
                is_overdue = False
                while self._in_memory.total() >= self._most_in_memory:
                    if is_overdue and self._blocked_loops:
                        break
                    if monotonic() >= deadline:
                        raise Unavailable(
                            "every model in the cache is in use (models.cache_size); try again"
                        )
                    # A crowd of cold callers is not to turn out every warm model at once.
                    is_short = self._leaving < self._in_need and len(self.warm) > self._kept_warm
                    if not ((is_short or (is_overdue and self._leaving)) and self._evict_idle()):
                        holder.let_go()
                        if is_short:  # or constant use would never leave room
                            self._retire(self._by_use()[0])
                    patience = _BLOCKED_SECONDS if self._blocked_loops else _LEAVING_SECONDS
                    is_overdue = not self._changed.wait(min(deadline - monotonic(), patience))
            finally:
                self._in_need -= 1
            self._in_memory[key] += 1

    def _evict_idle(self) -> bool:
        if idle := next((key for key in self._by_use() if _end_if_idle(self.warm[key])), None):
            self._retire(idle)
        return idle is not None

    def _by_use(self) -> list[str]:
        """The least recently used first."""
        return sorted(self.warm, key=lambda key: self.warm[key].used_at)

    def _retire(self, key: str) -> None:
        self.warm.pop(key).lease = None
        self._leaving += 1
        if key in self._files:
            self._files[key] = self._files.pop(key)
        self._janitor.expect()

    def _freed(self, key: str, *, was_leaving: bool = True) -> None:
        with self._changed:
            self._in_memory[key] -= 1
            if not self._in_memory[key]:
                del self._in_memory[key]
            self._leaving -= was_leaving
            self._changed.notify_all()
        if key not in self._wanted:
            self._drop_unwanted_files()

    def _folder(self, edition: Revision) -> Path:
        """Fetches it, after making room. A copy whose original has been overwritten has to stay."""
        key, oldest = edition.key, []
        with self._changed:
            if (held := self._files.get(key)) is None:
                unloaded = (
                    each
                    for each, copy in list(self._files.items())
                    if each not in self._in_memory and copy and not has_changed(copy.artifact)
                )
                while len(self._files) >= self._most_on_disk and (each := next(unloaded, None)):
                    oldest.append(self._files.pop(each))
                self._files[key] = None
        for gone in filter(None, oldest):
            gone.release()
        if held is None:
            try:
                held = self.bundles.fetch(edition.bundle, external_files)
            finally:
                with self._changed:
                    self._files[key] = held
                    if held is None:
                        del self._files[key]
        return held.folder / edition.prefix

    def _drop_unwanted_files(self) -> None:
        with self._changed:
            keys = self._files.keys() - self._wanted.keys() - self._in_memory.keys()
            dropped = [self._files.pop(key) for key in keys if self._files[key]]
        for held in filter(None, dropped):
            held.release()


def _end_if_idle(version: ModelVersion) -> bool:
    """Under the lock, for which a call that comes in between will wait."""
    assert version.lease is not None
    lease, version.lease = weakref.ref(version.lease), None
    version.lease = lease()
    return version.lease is None

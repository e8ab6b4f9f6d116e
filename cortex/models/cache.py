"""Holds one worker's model versions in memory and on disk, within the cache's limits."""

import gc
import itertools
import math
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent import futures
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic, sleep

from cortex.lib.client.files import external_files
from cortex.lib.errors import HTTPError, ModelError, StartError, TimedOut, Unavailable, WouldBlock
from cortex.lib.log import logger
from cortex.lib.metrics.prometheus import Family, Snapshot, gauge
from cortex.lib.processes import release_freed_memory
from cortex.lib.storage.cache import CachedCopy, DownloadCache, has_changed
from cortex.lib.tensor.signature import Signature
from cortex.models.context import ModelContext
from cortex.models.loader import ModelLoader
from cortex.models.version import Lease, ModelVersion, Revision

# The longest wait for room. Requests that each hold one version and want another could deadlock.
ROOM_SECONDS = 30.0
# How long an evicted version may take to leave before another is evicted, as a long request may be
# holding the first. The wait is shorter while it blocks an event loop.
_UNLOAD_SECONDS, _BLOCKED_LOOP_SECONDS = 0.25, 0.02
_FIRST_GC_PAUSE, _LONGEST_GC_PAUSE = 0.25, 30.0
_RETURN_PAUSES = (0.0, 0.001, 0.004, 0.015)  # for the request that had the last lease to return


class Withdrawn(Exception):
    """The revision has left the plan since the caller chose it."""


class ModelCache:
    """Loads versions on demand, evicts the least recently used, and unloads them on its own thread.

    Any thread may call it. A version counts against the limits from before it is fetched until
    after its last lease ends. The limits are passed only if waiting would deadlock an event loop.
    """

    loader: ModelLoader  # set once the first plans have shown which runtime the models need

    def __init__(
        self, downloads: DownloadCache, max_in_memory: int | None, max_on_disk: int | None
    ) -> None:
        self.downloads = downloads
        self._max_in_memory, self._max_on_disk = max_in_memory or math.inf, max_on_disk or math.inf
        self._min_loaded = (max_in_memory or 0) // 2  # so that a burst of loads cannot evict all
        self._uses = itertools.count(1)
        # A lease may end on any thread and under any lock, and only a SimpleQueue allows that.
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None ends the thread
        # Each version that is yet to be unloaded, with its key. `weakref.finalize` would hold them
        # in a global table, and so keep a closed cache in memory.
        self._by_lease: dict[weakref.ref[Lease], tuple[str, ModelVersion]] = {}
        self._has_freed = False  # since memory was last given back; for the unloading thread alone
        # This guards changes to all below. Their keys are those of revisions.
        self._changed = threading.Condition()
        self.loaded: dict[str, ModelVersion] = {}  # read without the lock
        self.signatures: dict[str, Signature | None] = {}  # kept after an eviction
        self._wanted: Counter[str] = Counter()
        self._loading: dict[str, futures.Future[tuple[ModelVersion, Lease]]] = {}
        self._in_memory: Counter[str] = Counter()  # loading, loaded, or evicted and still leased
        self._files: dict[str, CachedCopy | None] = {}  # the oldest first; None while fetched
        self._evicted = 0  # versions that are evicted, and not yet unloaded
        self._waiting_for_room = 0  # loads
        self._blocked_loops = 0  # event loops that are waiting for a load
        self._loads = 0
        threading.Thread(target=self._run_tasks, name="cortex-unload", daemon=True).start()

    def want(self, revisions: Iterable[Revision]) -> None:
        """Allow these revisions to be loaded, until a matching call of `unwant`."""
        with self._changed:
            self._wanted.update(each.key for each in revisions)

    def unwant(self, revisions: Iterable[Revision]) -> None:
        """Undo one `want`. A request that has one of these versions keeps it to its end."""
        with self._changed:
            for key in (each.key for each in revisions):
                self._wanted[key] -= 1
                if not self._wanted[key]:
                    del self._wanted[key]
                    self.signatures.pop(key, None)
                    if key in self.loaded:
                        self._evict(key)
                    if key in self._files:
                        self._tasks.put(self._drop_unwanted_files)

    def acquire(
        self,
        revision: Revision,
        context: ModelContext,
        on_load: Callable[[Revision], None] | None = None,
    ) -> ModelVersion:
        """Return a version that is leased to the context, and load it first if need be.

        Callers share a load, and the first one's `on_load` is called after it. Raises Withdrawn,
        StartError or HTTPError.
        """
        version = self.loaded.get(revision.key)
        if version is None or (lease := version.lease) is None:
            if not context.may_block:
                raise WouldBlock
            # While an async predictor waits here, its other requests cannot end their leases.
            is_on_loop = _is_on_event_loop()
            with self._changed:
                self._blocked_loops += is_on_loop
            try:
                version, lease = self._load_once(revision, context, on_load)
            finally:
                with self._changed:
                    self._blocked_loops -= is_on_loop
        version.used_at = next(self._uses)
        context.leases.append(lease)
        return version

    def fetch(self, revision: Revision) -> None:
        """Download a revision without loading it. Raises StartError."""
        self._folder(revision)
        if revision.key not in self._wanted:
            self._drop_unwanted_files()

    def drop_local_copies(self) -> None:
        """Remove the copies of local files that this process has made, unless another uses them."""
        with self._changed:
            copies = [each for each in self._files.values() if each and each.is_new]
        for copy in copies:
            if copy.artifact.folder is not None:
                copy.release()

    def close(self) -> None:
        """Cancel downloads and end the unloading thread, so that the cache can be collected."""
        self.downloads.close()
        self._tasks.put(None)

    def metrics(self) -> Snapshot:
        """Return the cache's size, and how many versions it has loaded."""
        with self._changed:
            in_memory, on_disk = self._in_memory.total(), len(self._files)
        return {
            "cortex_models_in_memory": gauge("Versions loaded, loading or leaving.", in_memory),
            "cortex_models_on_disk": gauge("Versions whose files are held.", on_disk),
            "cortex_model_loads": Family(
                "counter", "Versions that have been loaded.", {("_total", ()): self._loads}
            ),
        }

    # Loading.

    def _load_once(
        self, revision: Revision, context: ModelContext, on_load: Callable[[Revision], None] | None
    ) -> tuple[ModelVersion, Lease]:
        """Load a revision, or wait for the caller that is loading it."""
        key = revision.key
        while True:
            with self._changed:
                if (version := self.loaded.get(key)) and version.lease:
                    return version, version.lease
                if key not in self._wanted:
                    raise Withdrawn
                if (load := self._loading.get(key)) is None:
                    load = self._loading[key] = futures.Future()
                    break
            if self._max_in_memory < math.inf:  # That load may need the room that we hold.
                context.release()
            try:
                problem = load.exception(context.deadline and context.deadline - monotonic())
            except futures.TimeoutError:
                raise TimedOut from None
            # An HTTPError, such as a timeout, concerns only the other caller, so try again.
            if not isinstance(problem, HTTPError):
                return load.result()
        try:
            load.set_result(self._load(revision, context))
        except BaseException as error:
            load.set_exception(error)
            raise
        finally:
            with self._changed:
                del self._loading[key]
        if on_load:
            on_load(revision)
        return load.result()

    def _load(self, revision: Revision, context: ModelContext) -> tuple[ModelVersion, Lease]:
        key = revision.key
        self._make_room(key, context)
        try:
            version = self.loader.open(revision, self._folder(revision))
        except BaseException as error:
            self._free_room(key, was_evicted=False)
            if isinstance(error, StartError) or not isinstance(error, Exception):
                raise
            raise ModelError(f"version {revision.version} did not load: {error!a}") from None
        lease = version.lease
        assert lease is not None
        self._by_lease[weakref.ref(lease, self._on_lease_end)] = key, version
        with self._changed:
            version.used_at, self.loaded[key] = next(self._uses), version
            self._loads += 1
            if key in self._wanted:
                self.signatures[key] = version.loaded.signature if version.loaded else None
            else:
                self._evict(key)
            if len(self.loaded) > self._max_in_memory:  # An event loop could not wait for room.
                self._evict(self._oldest_first()[0])
            self._changed.notify_all()
        return version, lease

    def _make_room(self, key: str, context: ModelContext) -> None:
        """Wait until one more version fits in memory, and reserve its place."""
        deadline = min(context.deadline or math.inf, monotonic() + ROOM_SECONDS)
        with self._changed:
            self._waiting_for_room += 1
            try:
                is_stalled = False  # nothing left memory during the last pause
                while self._in_memory.total() >= self._max_in_memory:
                    if is_stalled and self._blocked_loops:
                        break
                    if monotonic() >= deadline:
                        raise Unavailable(
                            "every model in the cache is in use (models.cache_size); try again"
                        )
                    must_evict = (
                        self._evicted < self._waiting_for_room
                        and len(self.loaded) > self._min_loaded
                    )
                    may_evict = must_evict or (is_stalled and self._evicted)
                    if not (may_evict and self._evict_idle()):
                        context.release()
                        if must_evict:  # Versions in constant use would never become idle.
                            self._evict(self._oldest_first()[0])
                    pause = _BLOCKED_LOOP_SECONDS if self._blocked_loops else _UNLOAD_SECONDS
                    is_stalled = not self._changed.wait(min(deadline - monotonic(), pause))
            finally:
                self._waiting_for_room -= 1
            self._in_memory[key] += 1

    def _free_room(self, key: str, *, was_evicted: bool) -> None:
        with self._changed:
            self._in_memory -= Counter([key])
            self._evicted -= was_evicted
            self._changed.notify_all()
        if key not in self._wanted:
            self._drop_unwanted_files()

    # Evicting, under the lock.

    def _oldest_first(self) -> list[str]:
        return sorted(self.loaded, key=lambda key: self.loaded[key].used_at)

    def _evict_idle(self) -> bool:
        """Evict the least recently used version that no request has. Return whether one was."""
        for key in self._oldest_first():
            # Drop our own reference to the lease, and take it back if it survives. A request that
            # comes in between finds no lease, and waits for the lock.
            version = self.loaded[key]
            lease, version.lease = weakref.ref(version.lease), None
            version.lease = lease()
            if version.lease is None:
                self._evict(key)
                return True
        return False

    def _evict(self, key: str) -> None:
        """Give a version to no new request. It is unloaded when its last lease ends."""
        self.loaded.pop(key).lease = None
        self._evicted += 1
        if key in self._files:
            self._files[key] = self._files.pop(key)  # Its files are the most recently used.
        self._tasks.put(lambda: None)  # Wake the thread, so that it starts its timer.

    # Unloading, on a thread that no request waits for.

    def _on_lease_end(self, lease: weakref.ref[Lease]) -> None:
        self._tasks.put(partial(self._unload, lease))

    def _run_tasks(self) -> None:
        """Run the queued tasks. Between them, collect garbage and give memory back to the OS."""
        pause = _FIRST_GC_PAUSE
        while True:
            try:
                task = self._tasks.get(timeout=pause if self._evicted or self._has_freed else None)
                if task is None:
                    return
                task()
                pause = _FIRST_GC_PAUSE
            except Empty:
                if self._evicted:  # A failed request's traceback may be all that has the lease.
                    gc.collect()
                    pause = min(2 * pause, _LONGEST_GC_PAUSE)
                if self._has_freed:
                    self._has_freed = False
                    release_freed_memory()
            except Exception as error:
                logger.error("a version was not unloaded cleanly: %a", error)

    def _unload(self, lease: weakref.ref[Lease]) -> None:
        """Close the version whose lease has ended, and free its memory before its place."""
        key, version = self._by_lease.pop(lease)
        references = [weakref.ref(version)]
        with suppress(TypeError):
            references.append(weakref.ref(version.user_model))
        has_cycles = version.predictor is not None or bool(
            version.loaded and version.loaded.has_cycles
        )
        try:
            self.loader.close(version)
        finally:
            del version
            for pause in _RETURN_PAUSES:
                if references[0]() is not None:
                    sleep(pause)
            if has_cycles or any(each() is not None for each in references):
                gc.collect()
            self._has_freed = True
            self._free_room(key, was_evicted=True)

    # Files.

    def _folder(self, revision: Revision) -> Path:
        """Return the folder of a revision's files, after making room and fetching them."""
        key, dropped = revision.key, []
        with self._changed:
            if (copy := self._files.get(key)) is None:
                droppable = (  # A copy whose original has been overwritten cannot be made again.
                    other
                    for other, each in list(self._files.items())
                    if other not in self._in_memory and each and not has_changed(each.artifact)
                )
                while len(self._files) >= self._max_on_disk and (other := next(droppable, None)):
                    dropped.append(self._files.pop(other))
                self._files[key] = None
        for each in filter(None, dropped):
            each.release()
        if copy is None:
            try:
                copy = self.downloads.fetch(revision.artifact, external_files)
            finally:
                with self._changed:
                    self._files[key] = copy
                    if copy is None:
                        del self._files[key]
        return copy.folder / revision.prefix

    def _drop_unwanted_files(self) -> None:
        with self._changed:
            keys = self._files.keys() - self._wanted.keys() - self._in_memory.keys()
            dropped = [self._files.pop(key) for key in keys if self._files[key]]
        for each in filter(None, dropped):
            each.release()


def _is_on_event_loop() -> bool:
    with suppress(KeyError, RuntimeError):  # asyncio is slow to import, and most APIs never do.
        return bool(sys.modules["asyncio"].get_running_loop())
    return False

"""Groups the executor's waiting requests into batches, and decides when each batch runs."""

import math
import threading
from collections import deque
from collections.abc import Callable, Hashable
from time import monotonic

from msgspec import Struct

from cortex.config.spec import BatchingSpec
from cortex.core.context import RequestContext
from cortex.lib.log import logger
from cortex.lib.threads import WorkQueue

# How long a batch waits for each further request. A shorter wait costs more than it can save.
_SHORTEST_LINGER, _LONGEST_LINGER = 0.0002, 0.005
_RETURN_SECONDS = 0.02  # the callers of a batch are expected back for so long after it
_QUICK_SECONDS = 0.0002  # after a batch as quick as this, `run_here` may run the next request
_SHORTEST_HOLD = 0.01  # the least time for which a running batch holds back the next of its key


class Batch(Struct, eq=False):
    """Holds requests that run together. With no key it holds a single one."""

    key: Hashable | None
    requests: list[RequestContext]
    size: int  # in rows. A request that is withdrawn does not give its room back


class LastBatch(Struct, frozen=True):
    """Describes the batch that ended last, from which the queue judges the load."""

    key_hash: int | None = None  # the key itself would keep a retired model in memory
    ended: float = -math.inf
    seconds: float = 0.0  # in the predictor
    callers: int = 0  # its requests, plus those of the same key that were waiting when it ended


def linger_until(batch: Batch, last: LastBatch) -> float:
    """Return until when a batch should wait for the callers of the last one to come back.

    Without the wait, the callers would split into two groups that take turns at half the size.
    """
    first, newest = batch.requests[0].since, batch.requests[-1].since
    seconds = min(last.seconds / 2, _LONGEST_LINGER)
    is_expecting = len(batch.requests) < last.callers and first < last.ended + _RETURN_SECONDS
    if seconds < _SHORTEST_LINGER or not is_expecting or hash(batch.key) != last.key_hash:
        return 0.0
    return max(last.ended, newest) + seconds


class BatchQueue(WorkQueue):
    """Gives batches to `run`, oldest first, on up to `threads` threads.

    A batch that has room is held back, so that more requests can join it:

    - until its first request has waited for `batching.max_wait`;
    - until `linger_until`, if it has at least `min_to_linger` requests;
    - with `one_per_key`, while another batch of its key runs, but for at most twice the time that
      the last batch took.
    """

    def __init__(
        self,
        run: Callable[[Batch], None],
        threads: int,
        batching: BatchingSpec | None,
        *,
        one_per_key: bool,
        min_to_linger: int,
    ) -> None:
        super().__init__("cortex-executor", threads)
        self._run = run
        self._max_size = batching.max_batch_size if batching else 1
        self._max_wait = batching.max_wait if batching else 0.0
        self._one_per_key = one_per_key
        self._min_to_linger = min_to_linger
        # The lock guards all below.
        self._batches: deque[Batch] = deque()
        self._open: dict[Hashable, Batch] = {}  # those that have room, by key
        self._busy_until: dict[Hashable, float] = {}  # by the keys of running batches
        self._last = LastBatch()
        self._is_waking = False  # a thread has been woken, and will wake the next if need be

    def __len__(self) -> int:
        return len(self._batches)

    def waiting(self) -> list[RequestContext]:
        """Return the requests that no thread has taken yet."""
        with self._lock:
            return [request for batch in self._batches for request in batch.requests]

    def put(self, context: RequestContext, key: Hashable | None = None, size: int = 1) -> None:
        """Queue a request. It may share a batch with others that have the same key."""
        context.queue = self
        with self._lock:
            batch = self._open.get(key)
            if batch is not None and batch.size + size <= self._max_size:
                batch.requests.append(context)
                batch.size += size
                if batch.size == self._max_size:
                    del self._open[key]
                elif len(batch.requests) != self._last.callers:
                    return  # the batch is neither full nor has all expected callers: wake nobody
            else:
                self._batches.append(batch := Batch(key, [context], size))
                if key is not None and size < self._max_size:
                    self._open[key] = batch
            if not self._is_waking:
                self._is_waking = self._wake()

    def run_here(self, context: RequestContext, key: Hashable | None, size: int) -> bool:
        """Run a request on this thread, if that is quicker than waking another. Tell if it was.

        It is quicker if the queue is idle, and the last batch had this key and took little time.
        """
        with self._lock:
            is_idle = not (self._batches or self._busy_until or self._max_wait)
            is_quick = self._last.seconds < _QUICK_SECONDS and hash(key) == self._last.key_hash
            if not (is_idle and is_quick and size < self._max_size):
                return False
            self._busy_until[key] = monotonic() + _SHORTEST_HOLD
        try:
            self._run(batch := Batch(key, [context], size))
        finally:
            self._record_end(batch)
            with self._lock:
                if self._batches and not self._is_waking:  # They were held back for this one.
                    self._is_waking = self._wake()
        return True

    def withdraw(self, context: RequestContext) -> None:
        """Take a request out, if no thread has taken it yet."""
        with self._lock:
            if batch := next((x for x in self._batches if context in x.requests), None):
                batch.requests.remove(context)
                if not batch.requests:
                    self._remove(batch)

    def _work(self) -> None:
        while (batch := self._take()) is not None:
            try:
                self._run(batch)
            except BaseException as error:
                logger.error("a request could not be answered", exc_info=error)
            if batch.key is not None:
                self._record_end(batch)
            del batch  # its requests hold their bodies

    def _take(self) -> Batch | None:
        """Wait for a batch that is ready to run. Return None once the queue is closed."""
        while True:
            with self._lock:
                self._is_waking = False
                batch, seconds = self._next_ready()
                if batch is not None:
                    self._remove(batch)
                    if self._one_per_key and batch.key is not None:
                        hold = max(2 * self._last.seconds, _SHORTEST_HOLD)
                        self._busy_until[batch.key] = monotonic() + hold
                    if self._batches:
                        self._is_waking = self._wake()
                    return batch
                if self._is_closed and not self._batches:
                    return None
                (wake := threading.Lock()).acquire()
                self._idle.append(wake)
            if not wake.acquire(timeout=seconds):
                with self._lock:
                    if wake in self._idle:
                        self._idle.remove(wake)

    def _next_ready(self) -> tuple[Batch | None, float]:
        """Return the oldest batch that may run, or else the seconds to wait: -1 is no limit."""
        soonest = math.inf
        for batch in self._batches:
            if self._open.get(batch.key) is not batch:
                return batch, 0
            start = batch.requests[0].since + self._max_wait
            if len(batch.requests) >= self._min_to_linger:
                start = max(start, linger_until(batch, self._last))
            left = max(start, self._busy_until.get(batch.key, 0.0)) - monotonic()
            if left <= 0:
                return batch, 0
            soonest = min(soonest, left)
        return None, -1 if soonest == math.inf else soonest

    def _remove(self, batch: Batch) -> None:
        self._batches.remove(batch)
        if self._open.get(batch.key) is batch:
            del self._open[batch.key]

    def _record_end(self, batch: Batch) -> None:
        """Remember a batch that has ended for `linger_until`, and let the next of its key run."""
        now, seconds = monotonic(), batch.requests[0].timings.predict
        with self._lock:
            waiting = self._open[batch.key].requests if batch.key in self._open else ()
            self._last = LastBatch(
                hash(batch.key), now, seconds, len(batch.requests) + len(waiting)
            )
            self._busy_until.pop(batch.key, None)

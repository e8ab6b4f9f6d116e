"""Runs requests for one model together, where its rows are independent."""

import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, perf_counter
from weakref import WeakKeyDictionary

from msgspec import Struct, field

from cortex.lib.batching.gathering import Batch, Gatherer
from cortex.lib.batching.policy import label, why_unbatched
from cortex.lib.batching.rows import (
    Inputs,
    Layout,
    NotByRow,
    Outputs,
    join,
    layout_of,
    row_inputs,
    split,
)
from cortex.lib.context import CURRENT, CallContext, latest_of
from cortex.lib.crew import let_another_work, waiting
from cortex.lib.errors import TimedOut, Unavailable
from cortex.lib.log import logger
from cortex.lib.model.catalogue import ModelVersion
from cortex.lib.spec.api_spec import BatchingSpec

MAX_LAYOUTS = 512  # for one version; the first seen is the first forgotten
MAX_BATCH_BYTES = 32 * 1024**2
_GATHERING_SECONDS = 0.00005  # A model that runs in less gains nothing from `batching: auto`.


class Member(Struct):
    """One request in a batch. With no `outputs` after it, the request is to run alone.

    So an error is always a request's own, raised in its own context and within its own deadline.
    """

    inputs: Inputs
    rows: int
    deadline: float | None
    wake: Callable[[], object]
    joined: float = field(default_factory=perf_counter)
    outputs: Outputs | None = None
    seconds: float = 0.0  # of the run that gave them

    def leave(self, context: CallContext) -> Outputs | None:
        context.timings.model += self.seconds
        context.waited += perf_counter() - self.joined - self.seconds
        return self.outputs


class ModelBatchers:
    """An API's. Each version has its own, which goes when the version does."""

    def __init__(self, spec: BatchingSpec, record: Callable[[int], None]) -> None:
        self.open: set[object] = set()  # the batches that are filling
        self.least_pace = _GATHERING_SECONDS if spec.is_auto else -1.0
        self._spec = spec
        self._record = record
        self._lock = threading.Lock()  # guards additions to _batchers
        self._batchers = WeakKeyDictionary[ModelVersion, "_Batcher"]()

    def run(self, version: ModelVersion, inputs: Inputs, context: CallContext) -> Outputs | None:
        """With others. None if it is to run alone."""
        if not self._spec.max_wait and not context.company():
            return None
        batcher = self._batcher(version)
        gatherer, rows = batcher.gatherer_for(inputs)
        return None if gatherer is None else batcher.run(gatherer, inputs, rows, context)

    def follow(
        self,
        version: ModelVersion,
        inputs: Inputs,
        context: CallContext,
        wake: Callable[[], object],
    ) -> bool:
        """Joins a batch that another thread will run, if one is open. After `wake`, the
        context's `followed` has the outcome.
        """
        gatherer, rows = self._batcher(version).gatherer_for(inputs)
        if gatherer is None:
            return False
        context.followed = member = Member(inputs, rows, context.deadline, wake)
        if not (has_joined := gatherer.follow(member, rows)):
            context.followed = None
        return has_joined

    def _batcher(self, version: ModelVersion) -> "_Batcher":
        if (batcher := self._batchers.get(version)) is None:
            with self._lock:
                if (batcher := self._batchers.get(version)) is None:
                    batcher = _Batcher(version, self._spec, self._record, self.open)
                    self._batchers[version] = batcher
        return batcher


class _Batcher:
    """Gathers and runs the batches of one version. Requests of one layout can share a batch."""

    def __init__(
        self,
        version: ModelVersion,
        spec: BatchingSpec,
        record: Callable[[int], None],
        open: set[object],
    ) -> None:
        self._model, self._label = version.model, label(version)
        self._spec = spec
        self._record = record
        self._open = open
        self._is_off = why_unbatched(version.model, spec) is not None
        self._by_row = row_inputs(version.model.signature)
        self._gatherers: dict[Layout, Gatherer[Member]] = {}

    def gatherer_for(self, inputs: Inputs) -> tuple[Gatherer[Member] | None, int]:
        """Return what gathers such requests, or None if it runs alone, and its number of rows."""
        if self._is_off:
            return None, 0
        layout, rows = layout_of(inputs, self._by_row)
        if not rows:
            return None, 0
        if (gatherer := self._gatherers.get(layout)) is None:
            row_bytes = sum(array.nbytes for array in inputs.values()) // rows or 1
            most = min(self._spec.max_batch_size, MAX_BATCH_BYTES // row_bytes)
            gatherer = self._gatherers.setdefault(layout, Gatherer(self._spec, most, in_turns=True))
            for oldest in list(self._gatherers)[:-MAX_LAYOUTS]:
                self._gatherers.pop(oldest, None)
        return gatherer if rows < gatherer.most else None, rows

    def run(
        self, gatherer: Gatherer[Member], inputs: Inputs, rows: int, context: CallContext
    ) -> Outputs | None:
        (ready := threading.Lock()).acquire()
        member = Member(inputs, rows, context.deadline, ready.release)
        if batch := gatherer.join(member, rows, context.company):
            self._lead(gatherer, batch)
            return member.leave(context)
        deadline = None if context.slots else context.deadline  # user code runs to its end
        seconds = -1 if deadline is None else max(deadline - monotonic(), 0)
        with waiting():
            if not ready.acquire(timeout=seconds):
                raise TimedOut
        return member.leave(context)

    def _lead(self, gatherer: Gatherer[Member], batch: Batch[Member]) -> None:
        self._open.add(batch)
        members = gatherer.close(batch)
        self._open.remove(batch)
        try:
            if len(members) > 1 and not self._is_off:
                self._run_shielded(gatherer, members)
        finally:
            gatherer.ended(batch)
            for member in members:
                member.wake()

    def _run_shielded(self, gatherer: Gatherer[Member], members: list[Member]) -> None:
        """In a context of its own, so that no member's deadline cuts it short for the others."""
        context = CallContext(deadline=latest_of([member.deadline for member in members]))
        token = CURRENT.set(context)
        let_another_work()
        try:
            with suppress(Unavailable, TimedOut):  # no member is to blame, so halves would fail too
                self._run_or_halve(gatherer, members, context)
        except NotByRow as reason:
            self._is_off = True
            logger.warning("batching is off for %s: %s", self._label, reason)
            for member in members:
                member.outputs = None
        finally:
            CURRENT.reset(token)

    def _run_or_halve(
        self, gatherer: Gatherer[Member], members: list[Member], context: CallContext
    ) -> None:
        if len(members) < 2:
            return
        started = perf_counter()
        try:
            outputs = self._model.run(join([member.inputs for member in members]))
        except (Unavailable, TimedOut):
            raise
        except Exception:
            outputs = None
        if outputs is None:
            for half in (members[: len(members) // 2], members[len(members) // 2 :]):
                self._run_or_halve(gatherer, half, context)
            return
        gatherer.timed(len(members), seconds := perf_counter() - started)
        parts = split(outputs, [member.rows for member in members], self._model.signature)
        if context.overruled:  # Each request is then run alone, so that it reports that version.
            raise Unavailable("TF Serving has answered the batch with another version")
        self._record(len(members))
        for member, part in zip(members, parts, strict=True):
            member.outputs, member.seconds = part, seconds

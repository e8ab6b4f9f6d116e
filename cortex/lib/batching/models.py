"""Runs requests for one model together, where the evidence allows it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, perf_counter
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct, field

from cortex.lib.batching.evidence import Mismatch, compare
from cortex.lib.batching.examiner import LEAST_SAVING, Examiner, Group
from cortex.lib.batching.gathering import Batch, Gatherer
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
from cortex.lib.model.catalogue import ModelVersion, Runnable
from cortex.lib.spec.api_spec import BatchingSpec
from cortex.lib.wording import quote

MAX_LAYOUTS = 512  # for one version; the first seen is the first forgotten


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
        self.least_pace = LEAST_SAVING if spec.is_auto else -1.0
        self._spec = spec
        self._record = record
        self._lock = threading.Lock()  # guards additions to _batchers
        self._batchers = WeakKeyDictionary[ModelVersion, "_Batcher"]()

    def run(self, version: ModelVersion, inputs: Inputs, context: CallContext) -> Outputs | None:
        """With others. None if it is to run alone."""
        if not self._spec.max_wait and not context.company():
            return None
        batcher = self._batcher(version)
        group, rows = batcher.group_of(inputs)
        if group is None:
            return None
        if (gatherer := group.gatherer) is not None:
            return batcher.run(group, gatherer, inputs, rows, context)
        if monotonic() >= group.sample_at:
            batcher.examiner.offer(group, inputs)
        return None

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
        group, rows = self._batcher(version).group_of(inputs)
        if group is None or (gatherer := group.gatherer) is None:
            return False
        context.followed = member = Member(inputs, rows, context.deadline, wake)
        if not (has_joined := gatherer.follow(member, rows)):
            context.followed = None
        return has_joined

    def _batcher(self, version: ModelVersion) -> "_Batcher":
        if (batcher := self._batchers.get(version)) is None:
            with self._lock:
                if (batcher := self._batchers.get(version)) is None:
                    label = f"{quote(version.name)}, version {version.version}"
                    batcher = _Batcher(version.model, label, self._spec, self._record, self.open)
                    self._batchers[version] = batcher
        return batcher


class _Batcher:
    def __init__(
        self,
        model: Runnable,
        label: str,
        spec: BatchingSpec,
        record: Callable[[int], None],
        open: set[object],
    ) -> None:
        self.examiner = Examiner(model, label, spec)
        self._open = open
        self._model = model
        self._record = record
        self._most_rows = spec.max_batch_size
        self._by_row = row_inputs(model.signature)
        self._groups: dict[Layout, Group] = {}
        required = (each.name for each in model.signature.inputs if each.required)
        if fixed := [quote(name) for name in required if name not in self._by_row]:
            self.examiner.is_off = True
            logger.info(
                "batching is off for %s: the input %s has no open first axis", label, fixed[0]
            )

    def group_of(self, inputs: Inputs) -> tuple[Group | None, int]:
        if self.examiner.is_off:
            return None, 0
        layout, rows = layout_of(inputs, self._by_row)
        if not 0 < rows < self._most_rows:
            return None, 0
        if (group := self._groups.get(layout)) is None:
            group = self._groups.setdefault(layout, Group(layout))
            for oldest in list(self._groups)[:-MAX_LAYOUTS]:
                self._groups.pop(oldest, None)
        return group, rows

    def run(
        self, group: Group, gatherer: Gatherer[Any], inputs: Inputs, rows: int, context: CallContext
    ) -> Outputs | None:
        (ready := threading.Lock()).acquire()
        member = Member(inputs, rows, context.deadline, ready.release)
        if batch := gatherer.join(member, rows, context.company):
            self._lead(group, gatherer, batch)
            return member.leave(context)
        deadline = None if context.slots else context.deadline  # user code runs to its end
        seconds = -1 if deadline is None else max(deadline - monotonic(), 0)
        with waiting():
            if not ready.acquire(timeout=seconds):
                raise TimedOut
        return member.leave(context)

    def _lead(self, group: Group, gatherer: Gatherer[Member], batch: Batch[Member]) -> None:
        self._open.add(batch)
        members = gatherer.close(batch)
        self._open.remove(batch)
        try:
            if len(members) > 1 and not self.examiner.is_off:
                self._run_shielded(group, gatherer, members)
        finally:
            gatherer.ended(batch)
            for member in members:
                member.wake()

    def _run_shielded(
        self, group: Group, gatherer: Gatherer[Member], members: list[Member]
    ) -> None:
        """In a context of its own, so that no member's deadline cuts it short for the others."""
        context = CallContext(deadline=latest_of([member.deadline for member in members]))
        token = CURRENT.set(context)
        let_another_work()
        try:
            with suppress(Unavailable, TimedOut):  # no member is to blame, so halves would fail too
                self._run_or_halve(group, gatherer, members, context)
                if len(members) >= 4 and all(member.outputs is None for member in members):
                    self.examiner.set_back(group, "its batches fail")
        except (Mismatch, NotByRow) as reason:
            self.examiner.turn_off(reason)
            for member in members:
                member.outputs = None
        finally:
            CURRENT.reset(token)

    def _run_or_halve(
        self, group: Group, gatherer: Gatherer[Member], members: list[Member], context: CallContext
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
                self._run_or_halve(group, gatherer, half, context)
            return
        gatherer.timed(len(members), seconds := perf_counter() - started)
        parts = split(outputs, [member.rows for member in members], self._model.signature)
        self._check(group, members, parts, context)
        self._record(len(members))
        for member, part in zip(members, parts, strict=True):
            member.outputs, member.seconds = part, seconds

    def _check(
        self, group: Group, members: list[Member], parts: list[Outputs], context: CallContext
    ) -> None:
        """Before any of the batch is answered. Raises Mismatch."""
        rows, started = sum(member.rows for member in members), perf_counter()
        is_due = group.needs_check(members[0].inputs, members[-1].inputs, rows)
        for at in (0, -1) if is_due else ():
            try:
                alone = self._model.run(members[at].inputs)
            except (Unavailable, TimedOut):
                raise
            except Exception:
                raise Mismatch("a request that fails alone succeeds in a batch") from None
            if not context.overruled:
                compare(self._model, alone, parts[at])
        if context.overruled:
            raise Unavailable("TF Serving has moved to a version that has had no trial")
        if is_due:
            group.checked(rows, perf_counter() - started)

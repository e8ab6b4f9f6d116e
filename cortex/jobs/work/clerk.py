"""Answers async requests from their queue."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from msgspec import Raw

from cortex.jobs.queues.base import Queue, QueueMessage
from cortex.jobs.runner.orders import Assignment, Call, Called
from cortex.jobs.state.records import RequestHeader
from cortex.jobs.state.requests import AsyncResult, RequestMetadata, RequestStore
from cortex.jobs.work.mailbox import DELIVERED_TOO_OFTEN, MAX_DELIVERIES, Mailbox, leased
from cortex.jobs.work.patience import Left, Patience
from cortex.jobs.work.seat import CannotLoad, Seat
from cortex.jobs.work.workplace import Workplace
from cortex.lib.errors import StorageError, StorageUnavailable
from cortex.lib.log import logger

_SWEEP_SECONDS = 600.0
_COUNT_SECONDS = 5.0


class Tray(Protocol):
    """Where requests lie. Each method but `take` raises StorageError."""

    @property
    def queue(self) -> Queue: ...

    def take(self, patiently: Patience) -> tuple[QueueMessage, str] | None:
        """With its request's id. Raises Left."""

    def begin(self, id: str) -> tuple[RequestMetadata, bytes] | None: ...

    def finish(self, id: str, answer: AsyncResult) -> bool: ...

    def sweep(self) -> None: ...


class OwnTray(RequestStore):
    def __init__(self, place: Workplace) -> None:
        super().__init__(place.jobs, place.spec)
        self._place = place

    def take(self, patiently: Patience) -> tuple[QueueMessage, str] | None:
        queue = patiently(lambda: self.queue)
        mailbox = Mailbox(self._place, queue, self._place.spec.jobs.queue.lease, patiently)
        taken = mailbox.take(queue.poll_seconds, lambda note: isinstance(note, RequestHeader))
        return (taken[0], taken[1].id) if taken and isinstance(taken[1], RequestHeader) else None


class Clerk:
    """`loaded` hears of each lane's first load: None, or why it has failed. Without it, a lane
    loads only once a request has come.
    """

    def __init__(
        self,
        place: Workplace,
        tray: Tray,
        lanes: int,
        loaded: Callable[[str | None], None] | None,
    ) -> None:
        self.done = threading.Event()
        self._place, self._tray, self._loaded = place, tray, loaded
        self._patiently = Patience(place.metrics)
        self._generation = 0
        tries = place.spec.jobs.max_tries
        assignment = Assignment(place.options, place.translation, lanes, max_tries=tries)
        self._seats = [Seat(place, self._patiently, at, lambda: assignment) for at in range(lanes)]

    def start(self) -> None:
        threading.Thread(target=self._run, name="cortex-clerk", daemon=True).start()

    def reload(self) -> None:
        self._generation += 1

    def leave(self) -> None:
        self._patiently.leaving.set()

    def abandon(self) -> None:
        self._patiently.give_up()
        for seat in self._seats:
            seat.kill()

    def _run(self) -> None:
        lanes = [threading.Thread(None, self._lane, None, [x], daemon=True) for x in self._seats]
        for lane in lanes:
            lane.start()
        between, sweep_at = min(self._place.spec.jobs.result_ttl, _SWEEP_SECONDS), 0.0
        while not self._patiently.leaving.is_set():
            with suppress(StorageError):
                self._place.metrics.backlog = self._tray.queue.depth()
                if time.monotonic() > sweep_at:
                    self._tray.sweep()
                    sweep_at = time.monotonic() + between
            self._patiently.leaving.wait(min(max(between, 1.0), _COUNT_SECONDS))
        for lane in lanes:
            lane.join()
        self.done.set()

    def _lane(self, seat: Seat) -> None:
        generation = self._generation
        try:
            if self._loaded:
                seat.load()
                self._loaded(None)
            while not self._patiently.leaving.is_set():
                if generation != self._generation:
                    generation = self._generation
                    self._replace(seat)
                if taken := self._tray.take(self._patiently):
                    self._guarded(seat, *taken)
        except CannotLoad as error:
            assert self._loaded is not None
            self._loaded(str(error))
        except Left:
            pass
        finally:
            seat.close()

    def _replace(self, seat: Seat) -> None:
        try:
            if seat.is_loaded:
                seat.load(anew=True)
        except CannotLoad as error:
            logger.error("async requests stay with the old predictor: %s", error)

    def _guarded(self, seat: Seat, message: QueueMessage, id: str) -> None:
        try:
            with leased(self._tray.queue, message, self._place.spec.jobs.queue.lease):
                self._answer(seat, message, id)
        except Left:
            raise
        except Exception:
            logger.exception("request %s goes back to the queue", id)
            self._patiently.leaving.wait(1.0)

    def _answer(self, seat: Seat, message: QueueMessage, id: str) -> None:
        patiently, tray = self._patiently, self._tray
        if patiently.leaving.is_set():
            raise Left
        if request := patiently(tray.begin, id):
            if message.deliveries > MAX_DELIVERIES:
                called = Called(error=DELIVERED_TOO_OFTEN, cause=DELIVERED_TOO_OFTEN)
            else:
                called = patiently(self._call, seat, Call(id, request[1], request[0]))
            answer = AsyncResult(
                time.time(), Raw(called.result), called.version, called.error, called.cause
            )
            if patiently(tray.finish, id, answer):
                self._place.metrics.request(has_failed=called.error is not None)
        patiently(tray.queue.delete, message)

    def _call(self, seat: Seat, order: Call) -> Called:
        try:
            return seat.call(order)
        except CannotLoad as error:  # no fault of this request's
            raise StorageUnavailable(str(error)) from None

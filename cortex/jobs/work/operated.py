"""A batch job or a task that Cortex's own operator has set up."""

import hashlib
import re
import threading
import time
from contextlib import nullcontext, suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cortex.config.document import Document
from cortex.jobs.queues.base import Queue, QueueMessage
from cortex.jobs.runner.orders import Assignment, Call, Called, Loaded
from cortex.jobs.state.folder import Claim, StateFolder
from cortex.jobs.state.records import PinnedModels, RoundEnd
from cortex.jobs.work.lane import agrees
from cortex.jobs.work.mailbox import DELIVERED_TOO_OFTEN, MAX_DELIVERIES, keep, leased
from cortex.jobs.work.patience import Left, Patience
from cortex.jobs.work.seat import Seat
from cortex.jobs.work.workplace import Workplace
from cortex.lib.errors import JobError, SpecError, StorageError, StorageUnavailable
from cortex.lib.log import logger
from cortex.lib.storage import urls

_MARKER = "job_complete"
_MARKER_SECONDS = 1.0


class OperatedJob:
    """It stores its marks beside the job's spec, so that the end does not rest on SQS's counts."""

    def __init__(self, place: Workplace, url: str) -> None:
        """Raises StartError."""
        self.done = threading.Event()
        self.problem: str | None = None
        self._place, self._patiently = place, Patience(place.metrics)
        self._lease = place.spec.jobs.queue.lease
        home = StateFolder(place.jobs.root.stores, urls.parent(url))
        self._spec = spec = _job_spec(home, urls.basename(url), place.spec.kind == "batch")
        self._id = str(spec.get("job_id"))
        self._folder = home / "cortex-serve" / _plain(self._id)
        redrive = spec.get("sqs_dead_letter_queue")
        self._receipts = int(redrive.get("max_receive_count") or 1) if redrive else None
        tries = 1 if redrive else place.spec.jobs.max_tries
        self._assignment = Assignment(place.options, place.translation, 1, spec, max_tries=tries)
        self._seat = Seat(place, self._patiently, 0, self._assign, self._agrees)
        self._signs: tuple[object, float] = None, 0.0  # of life, and since when they are the same

    def start(self) -> None:
        threading.Thread(target=self._run, name="cortex-lane", daemon=True).start()

    def reload(self) -> None:
        """A job keeps the code that it has."""

    def leave(self) -> None:
        self._patiently.leaving.set()

    def abandon(self) -> None:
        self._patiently.give_up()
        self._seat.kill()

    def _run(self) -> None:
        try:
            if self._place.spec.kind == "task":
                self.problem = self._seat.call(Call(self._id)).cause
            else:
                self._drain()
        except Left:
            self.problem = "it was stopped before the job was complete"
        except (JobError, StorageError) as error:
            self.problem = str(error)
        except BaseException as error:
            self.problem = ascii(error)
            raise
        finally:
            self._seat.close()
            self.done.set()

    def _assign(self) -> Assignment:
        if self._place.spec.kind == "task":
            return self._assignment
        return replace(self._assignment, pins=self._folder.get("models.json", PinnedModels))

    def _agrees(self, loaded: Loaded) -> bool:
        return self._place.spec.kind == "task" or agrees(self._folder, loaded)

    def _drain(self) -> None:
        from cortex.jobs.queues.sqs import SqsQueue

        patiently = self._patiently
        self._choose_folder()
        if patiently(self._folder.has, "end.json"):
            return
        queue, claim = (
            SqsQueue(self._spec["sqs_url"]),
            Claim(self._folder / "finishing", self._lease),
        )
        self._seat.load()
        while not patiently(self._folder.has, "end.json"):
            if patiently.leaving.is_set():
                raise Left
            message = patiently(queue.receive, self._lease, queue.poll_seconds)
            if message and _MARKER not in message.attributes:
                with leased(queue, message, self._lease, self._show_life):
                    self._work(queue, message)
            elif patiently(self._is_complete, queue) and patiently(claim.take):
                with leased(queue, message, self._lease) if message else nullcontext():
                    self._complete(claim)
            elif message:  # as a new one, or it would end in the dead-letter queue
                patiently.leaving.wait(min(_MARKER_SECONDS, self._lease / 2))
                patiently(queue.send, [message.body], message.attributes)
            if message and _MARKER in message.attributes:
                patiently(queue.delete, message)
        with suppress(StorageError):  # the operator waits for an empty queue, and then removes it
            while message := queue.receive(self._lease, queue.poll_seconds):
                if _MARKER in message.attributes:
                    queue.delete(message)
                else:
                    with leased(queue, message, self._lease):
                        self._work(queue, message)

    def _choose_folder(self) -> None:
        try:
            self._show_life()
        except StorageUnavailable:
            self._patiently(self._show_life)
        except StorageError as error:
            self._folder = self._place.jobs.root / "operated" / _plain(self._id)
            logger.warning("marks go to %s: %s", self._folder.url, error)

    def _show_life(self) -> None:
        self._folder.put("busy", b"%f" % time.time())

    def _work(self, queue: Queue, message: QueueMessage) -> None:
        patiently, done, name = self._patiently, self._folder / "done", _plain(message.id)
        if not patiently(done.has, name):
            began = time.perf_counter()
            if message.deliveries > max(MAX_DELIVERIES, self._receipts or 0):
                called = Called(error=DELIVERED_TOO_OFTEN, cause=DELIVERED_TOO_OFTEN)
            else:
                called = self._seat.call(Call(message.id, message.body))
            has_failed = called.error is not None
            if has_failed and self._receipts and message.deliveries < self._receipts:
                patiently(queue.hide, message, 0)
                return
            if has_failed:
                patiently(keep, self._folder / "failures", message, str(called.cause))
            if patiently(done.create, name, b""):
                seconds = time.perf_counter() - began
                self._place.metrics.batch(self._id, 0, 0, seconds, has_failed=has_failed)
            if has_failed and self._receipts:  # its next receipt moves it to the dead-letter queue
                patiently(queue.hide, message, 0)
                return
        patiently(queue.delete, message)

    def _is_complete(self, queue: Queue) -> bool:
        """Marks may be missing for good, as after a purge. Then it takes a long silence."""
        done, total = len((self._folder / "done").names()), self._spec.get("total_batch_count")
        if total and done >= total:
            return True
        signs, now = (done, self._folder.read("busy")), time.monotonic()
        if signs != self._signs[0] or queue.depth() > 1:
            self._signs = signs, now
        return now > self._signs[1] + queue.lag_seconds + self._lease

    def _complete(self, claim: Claim) -> None:
        with claim.held(self.abandon):
            if not self._patiently(self._folder.has, "end.json"):
                self.problem = self._seat.call(Call(self._id, is_last=True)).cause
                ending = RoundEnd("worker_error" if self.problem else "succeeded", time.time())
                self._patiently(self._folder.create, "end.json", ending)


def _plain(id: str) -> str:
    """Fit to name a file."""
    return id if re.fullmatch(r"[\w-]{1,100}", id) else hashlib.sha256(id.encode()).hexdigest()


def _job_spec(home: StateFolder, name: str, needs_queue: bool) -> dict[str, Any]:
    if (data := home.read(name)) is None:
        raise SpecError(f"the job's spec, {home.place(name)}, does not exist")
    spec = Document.parse(home.place(name), data).value
    try:
        msgspec.convert(spec, _BatchSpec if needs_queue else _TaskSpec)
    except msgspec.ValidationError as error:
        raise SpecError(f"{home.place(name)}: {error}".replace("`", "")) from None
    return dict(spec)


class _TaskSpec(Struct, kw_only=True):
    job_id: str
    config: dict[str, Any] | None = None


class _Redrive(Struct):
    max_receive_count: int = 1


class _BatchSpec(_TaskSpec, kw_only=True):
    sqs_url: str
    total_batch_count: int | None = None
    sqs_dead_letter_queue: _Redrive | None = None

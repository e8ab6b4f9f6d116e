"""Defines the one loop that takes messages from a queue, for job batches and async requests."""

import hashlib
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Generic, TypeVar

from cortex.jobs.queues import MessageQueue, QueueMessage
from cortex.jobs.runner.process import RunCall, RunnerProcess
from cortex.jobs.state.folder import StateFolder, renewing
from cortex.jobs.state.records import (
    BatchHeader,
    CallResult,
    FailedMessage,
    NewerFormat,
    decode_message,
    storable,
)
from cortex.lib.errors import JobError, StorageError
from cortex.lib.log import logger

Work = TypeVar("Work")

# A message that comes more often than this is taken to kill its workers, and fails.
MAX_DELIVERIES = 20
DELIVERED_TOO_OFTEN = f"its workers have died, or left, {MAX_DELIVERIES} times"
_REQUEUE_PAUSE = 0.05


class Consumer(ABC, Generic[Work]):
    """Receives messages on one thread, processes each under its lease, and acknowledges it.

    A message may come twice, and a worker may die at any step. So `process` stores its result only
    if there is none, and the message is deleted only after that. The predictor is in the runner's
    process, so the lease is renewed even while it holds the GIL.
    """

    def __init__(self, runner: RunnerProcess, queue: MessageQueue, lease: float) -> None:
        self.runner, self.queue, self.lease = runner, queue, lease
        self.worker, self.context = runner.worker, runner.worker.context
        self.retry = runner.worker.retry
        self.strays = self.context.store.strays

    def run(self) -> None:
        """Consume messages until the worker stops. Raises Stopped or JobError."""
        while not self.worker.stopping.is_set():
            self.consume_one()

    def consume_one(self) -> None:
        """Receive a message and process it, or call `on_idle` if no work has come."""
        message = self.receive()
        if message and (work := self._parse_or_discard(message)) is not None:
            self.process_with_lease(work, message)
        else:
            self.on_idle()

    def receive(self) -> QueueMessage | None:
        """Wait a while for the next message."""
        return self.retry(self.queue.receive, self.lease, self.queue.poll_seconds)

    @abstractmethod
    def parse(self, message: QueueMessage) -> Work | None:
        """Return the work in a message, or None if it is another consumer's.

        Raises JobError if the message cannot be read.
        """

    @abstractmethod
    def process(self, work: Work, message: QueueMessage) -> bool:
        """Do the work and store its result. Return False to have the message delivered again."""

    def on_idle(self) -> None:
        """Do whatever is due when a receive has brought no work. By default, nothing is."""

    def renew(self, message: QueueMessage) -> None:
        """Extend the lease of the message in hand. It is called from another thread."""
        self.queue.hide(message, self.lease)

    def call(self, call: RunCall, message: QueueMessage, max_deliveries: int = 0) -> CallResult:
        """Make a message's call in the runner, or fail it if it has been delivered too often."""
        if message.deliveries > max(MAX_DELIVERIES, max_deliveries):
            return CallResult(error=DELIVERED_TOO_OFTEN, cause=DELIVERED_TOO_OFTEN)
        return self.runner.call(call)

    def process_with_lease(self, work: Work, message: QueueMessage) -> None:
        """Call `process` while renewing the lease. Then delete the message, or give it back."""
        try:
            with renewing(self.lease, lambda: self.renew(message)):
                if self.process(work, message):
                    self.retry(self.queue.delete, message)
                    return
        except BaseException:
            with suppress(StorageError):
                self.queue.hide(message, 0)
            raise
        self.retry(self.queue.hide, message, 0)

    def _parse_or_discard(self, message: QueueMessage) -> Work | None:
        """Return the work in a message. If it has none for this consumer, dispose of it.

        One SQS queue may carry all of an API's work, and messages of other APIs and releases too.
        """
        try:
            if (work := self.parse(message)) is not None:
                return work
            if not self.retry(self._belongs_to_ended_round, message):
                self._requeue(message)
        except NewerFormat:
            self._requeue(message)
        except JobError as error:
            self.retry(store_failed_message, self.strays, message, str(error))
        self.retry(self.queue.delete, message)
        return None

    def _belongs_to_ended_round(self, message: QueueMessage) -> bool:
        header, _ = decode_message(message.body)
        if not isinstance(header, BatchHeader) or not (job := self.context.store.find(header.job)):
            return False
        round = job.round(header.round)
        return round is not None and round.ended() is not None

    def _requeue(self, message: QueueMessage) -> None:
        """Send a copy to the back of the queue. As a new message, it has used up no delivery."""
        self.retry(self.queue.send, [message.body])
        self.worker.stopping.wait(_REQUEUE_PAUSE)


def store_failed_message(folder: StateFolder, message: QueueMessage, error: str) -> None:
    """Store a copy of a message with its error, and log where it is."""
    name = hashlib.sha256(message.id.encode()).hexdigest()[:32] + ".json"
    body = message.body.decode(errors="replace")
    folder.put(name, FailedMessage(message.id, storable(error), body))
    logger.error("a message is kept in %s: %s", folder.url_of(name), error)

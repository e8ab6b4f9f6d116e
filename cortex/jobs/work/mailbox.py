"""Takes messages from a queue that may also hold those of others, and holds their leases."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from cortex.jobs.queues.base import Queue, QueueMessage
from cortex.jobs.state.folder import FORMAT, NewerFormat, StateFolder, renewing
from cortex.jobs.state.records import BatchHeader, MessageHeader, decode_message
from cortex.jobs.state.results import storable
from cortex.jobs.work.patience import Patience
from cortex.jobs.work.workplace import Workplace
from cortex.lib.errors import JobError, StorageError
from cortex.lib.log import logger

# A message that comes more often than this has taken its workers down with it.
MAX_DELIVERIES = 20
DELIVERED_TOO_OFTEN = f"its workers have died, or left, {MAX_DELIVERIES} times"
_TURN_SECONDS = 0.05


class Kept(Struct, frozen=True):
    """A message that could not be worked on."""

    id: str
    error: str
    body: str
    format: int = FORMAT


def keep(folder: StateFolder, message: QueueMessage, error: str) -> None:
    name = hashlib.sha256(message.id.encode()).hexdigest()[:32] + ".json"
    folder.put(name, Kept(message.id, storable(error), message.body.decode(errors="replace")))
    logger.error("a message is kept in %s: %s", folder.place(name), error)


@contextmanager
def leased(
    queue: Queue, message: QueueMessage, lease: float, also: Callable[[], object] = lambda: None
) -> Iterator[None]:
    """`also` goes with each renewal. After an exception, the message is free for others at once."""

    def renew() -> None:
        queue.hide(message, lease)
        also()

    try:
        with renewing(lease, renew):
            yield
    except BaseException:
        with suppress(StorageError):
            queue.hide(message, 0)
        raise


class Mailbox:
    def __init__(self, place: Workplace, queue: Queue, lease: float, patiently: Patience) -> None:
        self._place, self._queue, self._lease, self._patiently = place, queue, lease, patiently

    def take(
        self, wait: float, is_ours: Callable[[MessageHeader], bool]
    ) -> tuple[QueueMessage, MessageHeader, bytes] | None:
        """Raises Left."""
        patiently, queue = self._patiently, self._queue
        if (message := patiently(queue.receive, self._lease, wait)) is None:
            return None
        try:
            note, rest = decode_message(message.body, "it")
            if note.api == self._place.spec.name and is_ours(note):
                return message, note, rest
            if not patiently(self._is_stale, note):
                self._pass_on(message)
        except NewerFormat:
            self._pass_on(message)
        except JobError as error:
            patiently(keep, self._place.jobs.root / "strays", message, str(error))
        patiently(queue.delete, message)
        return None

    def _is_stale(self, note: MessageHeader) -> bool:
        if not isinstance(note, BatchHeader) or not (job := self._place.jobs.find(note.job)):
            return False
        round = job.round(note.round)
        return round is not None and round.ending() is not None

    def _pass_on(self, message: QueueMessage) -> None:
        """To the back of the queue, and as a new message: it has used up no delivery."""
        self._patiently(self._queue.send, [message.body])
        self._patiently.leaving.wait(_TURN_SECONDS)

"""A worker's end of the link: its orders, as they stand."""

import itertools
import math
import os
import socket
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from cortex.lib.errors import Unavailable
from cortex.lib.metrics.prometheus import Snapshot
from cortex.serve.workers.board import Board, Row
from cortex.serve.workers.errands import RemoteSteward
from cortex.serve.workers.link import (
    Begin,
    Counts,
    Done,
    Drain,
    Keep,
    Link,
    Message,
    NewPlans,
    Report,
    Scrape,
    Scraped,
    Switch,
)

_SCRAPE_SECONDS = 5.0
_LAST_REPORT_SECONDS = 0.5
_LAST_ROUND = 2**62


class Duty:
    """The link's thread writes the attributes, and then calls `changed`."""

    def __init__(self, end: socket.socket, board: Board, row: Row) -> None:
        self.board = board
        self.row = row
        self.has_orders = threading.Event()
        self.refused = 0
        self.keep: int | None = None
        self.deadline: float | None = None  # None: it is not draining
        self.changed: Callable[[], None] = lambda: None
        self.snapshot: Callable[[], Snapshot] = dict
        self.obey: Callable[[Switch], None] = lambda order: None
        self._scrapes = itertools.count()
        self._scraped: SimpleQueue[Scraped] = SimpleQueue()
        self._rounds: SimpleQueue[int] = SimpleQueue()
        self.link = Link(end, self._receive)
        self.steward = RemoteSteward(self.link.send)
        self.link.start()
        self._reporter = threading.Thread(target=self._report, name="cortex-counts", daemon=True)
        self._reporter.start()

    def scrape(self) -> bytes:
        """For one thread at a time."""
        self.link.send(Scrape(number := next(self._scrapes)))
        try:
            while (answer := self._scraped.get(timeout=_SCRAPE_SECONDS)).number != number:
                pass
        except Empty:
            raise Unavailable("the supervisor did not answer") from None
        return answer.text

    def report_last(self) -> None:
        self._rounds.put(_LAST_ROUND)
        self._reporter.join(_LAST_REPORT_SECONDS)

    def _report(self) -> None:
        """Apart from the link's thread, as a collector of the user's may be slow or stuck."""
        latest = 0
        while latest != _LAST_ROUND:
            latest = self._rounds.get()
            while not self._rounds.empty():
                latest = max(latest, self._rounds.get())
            self.link.send(Counts(latest, self.snapshot()))

    def _receive(self, message: Message | None) -> None:
        match message:
            case None:  # the supervisor was killed
                os._exit(1)
            case Report(round):
                self._rounds.put(round)
                return
            case Scraped():
                self._scraped.put(message)
                return
            case Done() | NewPlans():
                self.steward.receive(message)
                return
            case Switch():
                self.obey(message)
                return
            case Begin(refused):
                self.refused = refused
            case Keep(connections):
                self.keep = connections
            case Drain(deadline):
                self.deadline = min(deadline, self.deadline or math.inf)
        self.has_orders.set()
        self.changed()

"""Gathers the workers' metrics, so that a scrape holds every request answered before it."""

import threading
from collections import Counter
from collections.abc import Callable

from cortex.config.spec import ApiSpec
from cortex.lib.metrics.ledger import MetricsAggregator
from cortex.lib.metrics.prometheus import Snapshot, counter, gauge
from cortex.serve.workers.board import Board
from cortex.serve.workers.link import Counts, Link, Report, Scraped

_PATIENCE_SECONDS = 0.5  # then a frozen worker's last counts will do
_REASONS = ("crash", "hang", "memory", "reload", "requests", "signal")


class Census:
    """For any thread."""

    def __init__(self, spec: ApiSpec, board: Board, models: Callable[[], Snapshot]) -> None:
        self.replacements = Counter(dict.fromkeys(_REASONS, 0))
        self._board = board
        self._models = models
        self.ledger = MetricsAggregator(
            spec.name, spec.tracker.max_classes if spec.tracker else 100
        )
        self._changed = threading.Condition()  # guards the three below
        self._links: dict[int, Link] = {}
        self._answered: dict[int, int] = {}
        self._round = 0

    def join(self, pid: int, link: Link) -> None:
        with self._changed:
            self._links[pid], self._answered[pid] = link, self._round

    def leave(self, pid: int) -> None:
        with self._changed:
            self._links.pop(pid, None)
            self._answered.pop(pid, None)
            self.ledger.end(pid)
            self._changed.notify_all()

    def take(self, pid: int, seat: int, counts: Counts) -> None:
        with self._changed:
            if pid in self._links:
                self.ledger.update(pid, seat, counts.snapshot)
                self._answered[pid] = max(self._answered[pid], counts.round)
                self._changed.notify_all()

    def ask(self) -> int:
        with self._changed:
            self._round += 1
            for link in self._links.values():
                link.send(Report(self._round))
            return self._round

    def text(self) -> bytes:
        asked = self.ask()
        with self._changed:
            self._changed.wait_for(
                lambda: min(self._answered.values(), default=asked) >= asked, _PATIENCE_SECONDS
            )
        return self.ledger.text(
            self._models()
            | {
                "cortex_ready": gauge("1 while /readyz says so.", self._board.unready() is None),
                "cortex_workers": gauge("Workers that take requests.", len(self._board.taking())),
                "cortex_worker_replacements": counter(
                    "Workers that were replaced, by cause.", "reason", self.replacements
                ),
            }
        )

    def answer(self, link: Link, number: int) -> None:
        """Not on the link's own thread, which has to be free to take that worker's counts."""
        threading.Thread(
            target=lambda: link.send(Scraped(number, self.text())), daemon=True
        ).start()

"""Lists an API's models in storage, again and again. A listing that fails changes nothing."""

import threading
from collections.abc import Callable
from time import monotonic, sleep

from cortex.lib.errors import StartError
from cortex.lib.log import logger
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.stores import Stores
from cortex.models.discovery import Listing, ModelSource
from cortex.models.protocol import ControllerConfig

# The longest wait for the second listing, which shows whether an upload has ended.
SETTLING_SECONDS = 2.0
_CLOSING_SECONDS = 1.0


class Poller:
    """`listed(listing, gone_too, is_settled)` gives whether to look again soon."""

    def __init__(
        self, terms: ControllerConfig, stores: Stores, listed: Callable[[Listing, bool, bool], bool]
    ) -> None:
        models = terms.models
        self.has_started = False
        self.errors: dict[str | None, str] = {}  # of the last poll, by model; None for a `dir`
        self.results = {"good": 0, "failed": 0}
        self.seconds = 0.0  # that the last poll took
        self.good_at = monotonic()
        self._interval = models.poll_interval
        self._listed = listed
        self._bundles = DownloadCache(terms.cache_dir, stores)
        places: list[tuple[str | None, str | None, str | None]] = [(None, models.folder, None)]
        places += [(x.name, x.path, x.sha256) for x in models.named if not models.folder]
        self._sources = {
            name: ModelSource(
                *(name, url, sha256, terms.tensorflow, models.caching, stores, self._bundles),
                has_code=terms.has_code,
                records=terms.records,
            )
            for name, url, sha256 in places
            if url
        }
        self.is_polling = bool(self._interval and self._sources)
        self._polling = threading.Lock()  # guards the sources
        self._wake = threading.Event()
        self._is_closed = False

    def start(self) -> None:
        """Raises StartError."""
        with self._polling:
            found = {name: source.look_or_recall() for name, source in self._sources.items()}
            for name, listing in found.items():
                self._listed(listing, name is None, True)
        self.has_started = True
        if self.is_polling:
            threading.Thread(target=self._run, name="cortex-poll", daemon=True).start()

    def poll(self, *, is_settled: bool = False) -> bool:
        """Gives whether to look again soon."""
        with self._polling:
            started, soon = monotonic(), False
            errors: dict[str | None, str] = {}
            for name, source in self._sources.items():
                try:
                    listing = source.look()
                except Exception as error:  # a storage library's own, too
                    errors[name] = str(error) if isinstance(error, StartError) else ascii(error)
                else:
                    soon |= self._listed(listing, name is None, is_settled)
                    errors.update(source.problems)
            for name, problem in errors.items():
                if problem != self.errors.get(name) and not self._is_closed:
                    logger.warning("the models stay as they are: %s", problem)
            if not errors:
                if self.errors:
                    logger.info("the models can be listed again")
                self.good_at = started
            self.errors, self.seconds = errors, monotonic() - started
            self.results["failed" if errors else "good"] += 1
            return soon

    def hurry(self) -> None:
        self._wake.set()

    def close(self, *, tidy: bool) -> None:
        """Without `tidy`, what it has fetched stays in the cache for the next start."""
        self._is_closed = True
        self._bundles.close()
        self._wake.set()
        if self._polling.acquire(timeout=_CLOSING_SECONDS):  # a download removes what it has begun
            for source in self._sources.values() if tidy else ():
                source.close()
            self._polling.release()

    def _run(self) -> None:
        assert self._interval is not None
        soon, settling = False, min(self._interval, SETTLING_SECONDS)
        while True:
            # Two listings are always apart, however many requests ask to hurry.
            sleep(settling)
            self._wake.wait(0 if soon else self._interval - settling)
            self._wake.clear()
            if self._is_closed:
                return
            soon = self.poll()

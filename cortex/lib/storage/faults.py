"""What remote sources do about a call that fails or hangs."""

import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import TypeVar

from cortex.lib.errors import StorageUnavailable
from cortex.lib.storage.download import RETRY_WAITS

T = TypeVar("T")

MAX_WAIT_SECONDS = 3600


class RateLimits:
    """Remembers how long each server has asked, in a 429, not to be called."""

    def __init__(self) -> None:
        # By server: the end of the wait, and its length. Threads only replace whole values.
        self._waits: dict[str, tuple[float, int]] = {}

    def note(self, server: str, headers: Mapping[str, str]) -> None:
        """Start the wait that a 429's `Retry-After` or `RateLimit` header gives in seconds."""
        match = re.fullmatch(r"([0-9]{1,9})", headers.get("Retry-After", "").strip())
        if match := match or re.search(r";\s*t=([0-9]{1,9})", headers.get("RateLimit", "")):
            seconds = min(int(match[1]), MAX_WAIT_SECONDS)
            self._waits[server] = time.monotonic() + seconds, seconds

    def check(self, server: str, shown: str) -> None:
        """Raise StorageUnavailable if the server's wait has not ended."""
        until, seconds = self._waits.get(server, (0.0, 0))
        if time.monotonic() < until:
            raise StorageUnavailable(
                f"{shown}: {server} answered 429; it is not asked again for {seconds} s"
            )


def retried(call: Callable[[], T], sleep: Callable[[float], object]) -> T:
    """For a look at storage. `download` retries its reads itself."""
    for wait in RETRY_WAITS:
        try:
            return call()
        except StorageUnavailable:
            sleep(wait)
    return call()


def within(seconds: float, call: Callable[[], T]) -> T:
    """Raises TimeoutError, and leaves the call behind: not every library can be told a limit."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="cortex-storage", daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError
    return outcome.result()


def is_passing(status: int) -> bool:
    return status >= 500 or status in (408, 429)


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error and those that led to it, the outermost first."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        seen.append(cause)
        yield cause
        cause = cause.__cause__ or cause.__context__


def certificate_fault(error: BaseException) -> str | None:
    """What is wrong with the server's certificate or with those trusted, if that is the cause."""
    for cause in causes(error):
        if message := getattr(cause, "verify_message", None):
            return str(message).rstrip(".")
        if type(cause).__name__ == "CertificateError":  # urllib3's own check of the name
            return "it is for another host"
        if getattr(cause, "library", None) in ("X509", "PEM"):
            return "the file of trusted certificates cannot be read"
    return None

"""Waits for a TF Serving that may start after us, or be loading a model."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

from cortex.config.spec import TfServingSpec
from cortex.lib.client.tensorflow.connection import CallFailed
from cortex.lib.errors import Inconclusive, ModelError
from cortex.lib.log import logger
from cortex.lib.wording import quote

T = TypeVar("T")

FIRST_PAUSE, LONGEST_PAUSE = 0.05, 2.0
REMINDER_SECONDS = 30.0
_IF_ABSENT = "check its log and predictor.tf_serving.model_name"

# gRPC reports these as UNAVAILABLE, though no wait will cure them.
_HOPELESS = {
    r"http1\.x server": "that is its REST port; give its gRPC port, usually 8500",
    r"WRONG_VERSION_NUMBER": "it does not speak TLS; remove predictor.tf_serving.tls",
    r"CERTIFICATE": "check predictor.tf_serving.tls",
    r"Peer name|[Hh]ostname [Vv]erification": "use the name in its certificate as the address",
}


class Patience:
    """One allowance of time for all that one load asks of TF Serving."""

    def __init__(
        self,
        spec: TfServingSpec,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], object] = time.sleep,
    ) -> None:
        self._server = f"TF Serving at {spec.address}"
        self._seconds = spec.startup_timeout
        self._clock = clock
        self._sleep = sleep
        self._deadline = clock() + spec.startup_timeout

    def remaining(self) -> float:
        """Never so little that a last try would fail for lack of it."""
        return max(self._deadline - self._clock(), 1.0)

    def until(self, attempt: Callable[[float], T], model: str, if_absent: str = _IF_ABSENT) -> T:
        """Repeat `attempt(timeout)`, which is about `model`, while it may yet succeed.

        `if_absent` is the advice to give if the model never appears.
        """
        pause, said, remind_at = FIRST_PAUSE, "", 0.0
        while True:
            try:
                return attempt(self.remaining())
            except CallFailed as failure:
                awaited, advice = self._awaited(failure, model, if_absent)
                now = self._clock()
                if now >= self._deadline:
                    raise Inconclusive(
                        f"waited {self._seconds:g} s for {awaited} ({failure}); {advice}, "
                        "or raise predictor.tf_serving.startup_timeout"
                    ) from None
            if awaited != said or now >= remind_at:
                logger.info("waiting for %s, for up to %.0f s", awaited, self._deadline - now)
                said, remind_at = awaited, now + REMINDER_SECONDS
            self._sleep(min(pause, self._deadline - now))
            pause = min(pause * 2, LONGEST_PAUSE)

    def _awaited(self, failure: CallFailed, model: str, if_absent: str) -> tuple[str, str]:
        """What is missing, and what to do if it stays so."""
        if failure.code == "NOT_FOUND":
            return f"{self._server} to load the model {quote(model)}", if_absent
        advice = next((x for cue, x in _HOPELESS.items() if re.search(cue, failure.details)), None)
        if advice or failure.code not in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED"):
            advice = advice or "check that the address is a TF Serving's gRPC port"
            raise ModelError(f"{self._server} cannot be used ({failure}); {advice}") from None
        return f"{self._server} to answer", "start it, check the address"

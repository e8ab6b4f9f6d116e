"""Callers that choose among many models, and check that each answer is from the one chosen."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.caller import Caller, Refusal
from benchmarks.models import marked

WEIGHTS = 16_384  # of 4 bytes
_BODY = marked.request(WEIGHTS)
_PAUSE_SECONDS = 0.005


def name(mark):
    return f"m{mark:04}"


class Callers:
    """Each request has a connection of its own, which is open before its clock starts."""

    def __init__(self, port):
        self._port = port
        self._lock = threading.Lock()  # guards the two below
        self.outcomes = Counter()
        self.answered = set()

    def ask(self, mark, before=lambda: None):
        """Gives the seconds that it took."""
        started = time.perf_counter()
        try:
            with Caller(self._port, f"/predict?model={name(mark)}") as caller:
                before()
                reply, seconds = caller.post(_BODY)
            outcome = "right" if marked.is_from(reply, mark) else "wrong"
        except (Refusal, OSError) as error:
            outcome, seconds = f"failed: {error}", time.perf_counter() - started
        with self._lock:
            self.outcomes[outcome] += 1
            if outcome == "right":
                self.answered.add(mark)
        return seconds

    def ask_all(self, marks, callers):
        with ThreadPoolExecutor(callers) as pool:
            list(pool.map(self.ask, marks))

    def ask_together(self, mark, callers):
        start = threading.Barrier(callers, timeout=30)
        with ThreadPoolExecutor(callers) as pool:
            list(pool.map(lambda _: self.ask(mark, start.wait), range(callers)))

    def latencies(self, mark, seconds, cold=(), cold_callers=0):
        """Of one model, and of the `cold` ones that others ask for meanwhile.

        It pauses before each request. Otherwise most would fall between the stalls, and hide them.
        """
        pauses, deadline = random.Random(0), time.monotonic() + seconds
        warm, others = [], []

        def load():
            while time.monotonic() < deadline:
                others.append(self.ask(next(cold)))

        with ThreadPoolExecutor(cold_callers or 1) as pool:
            loading = [pool.submit(load) for _ in range(cold_callers)]
            while time.monotonic() < deadline:
                warm.append(self.ask(mark, lambda: time.sleep(pauses.uniform(0, _PAUSE_SECONDS))))
            for each in loading:
                each.result()
        return warm, others

"""What became of the requests of one run, in memory that does not grow with their number."""

import math
from collections import Counter

LATE_SECONDS = 0.01
_BUCKETS_PER_E = 1000  # so each is 0.1% wide, and 25,000 span a microsecond to a day


class Tally:
    def __init__(self) -> None:
        self.statuses: Counter[int] = Counter()
        self.failures: Counter[str] = Counter()  # of requests that got no status
        self.sent = 0
        self.late = 0
        self.unsent = 0
        self.ran_out_of_connections = False
        self.seconds = 0.0
        self.cpu_share = 0.0
        self.starved_share = 0.0
        # The rest is of successes only: quick refusals would make an overload look fast.
        self.successes = 0
        self.total_latency = 0.0
        self.total_delay = 0.0  # the part of it before sending
        self.max_latency = 0.0
        self._buckets: Counter[int] = Counter()

    def succeeded(self, latency: float, delay: float) -> None:
        self.successes += 1
        self.total_latency += latency
        self.total_delay += delay
        self.max_latency = max(self.max_latency, latency)
        self._buckets[math.ceil(math.log(max(latency, 1e-6)) * _BUCKETS_PER_E)] += 1

    def percentile(self, percent: int) -> float:
        """By nearest rank, and at most 0.1% too high."""
        left = math.ceil(self.successes * percent / 100)
        for bucket, count in sorted(self._buckets.items()):
            left -= count
            if left <= 0:
                return min(math.exp(bucket / _BUCKETS_PER_E), self.max_latency)
        return 0.0

"""One worker's counts for Prometheus. No label's value comes from a request."""

from collections import Counter
from collections.abc import Mapping, Sequence

from cortex.lib.metrics.prometheus import (
    STAGES,
    Family,
    Histogram,
    Outcome,
    Series,
    Snapshot,
    counter,
    steps,
)

CLASSES = "cortex_predictions"
_SECONDS = steps(-4, 2)


class Tally:
    """Used by one thread at a time."""

    def __init__(self) -> None:
        # These start at zero, or Prometheus would not see the first of them as an increase.
        self._statuses = Counter(dict.fromkeys((200, 400, 500, 503, 504), 0))
        self._latency = Histogram(_SECONDS)
        self._stages = [Histogram(_SECONDS) for _ in STAGES]
        self._batches = Histogram([2.0**power for power in range(11)])
        self._classes: Counter[str] = Counter()
        self._values, self._sum = 0, 0.0

    def requests(self, statuses: Mapping[int, int], outcomes: Sequence[Outcome]) -> None:
        self._statuses.update(statuses)
        # Instant refusals would make an overload look fast.
        self._latency.observe_all([each.seconds for each in outcomes if each.was_admitted])
        columns = zip(*[each.stages for each in outcomes if each.stages], strict=True)
        for stage, seconds in zip(self._stages, columns, strict=False):
            stage.observe_all(seconds)

    def batch(self, requests: int) -> None:
        self._batches.observe(requests)

    def predicted_class(self, name: str, count: int) -> None:
        self._classes[name] += count

    def predicted_value(self, value: float) -> None:
        self._values += 1
        self._sum += value

    def snapshot(self) -> Snapshot:
        codes = {str(status): count for status, count in self._statuses.items()}
        stages = Family("histogram", "Time in each stage of an answer. predict includes model.")
        for name, stage in zip(STAGES, self._stages, strict=True):
            stages.samples |= stage.samples((("stage", name),))
        snapshot = {
            "cortex_requests": counter("Prediction requests, by status.", "code", codes),
            "cortex_request_duration_seconds": Family(
                "histogram",
                "From an admitted request's headers to its reply.",
                self._latency.samples(),
            ),
            "cortex_stage_duration_seconds": stages,
            "cortex_batch_size": Family(
                "histogram", "Requests in each batch.", self._batches.samples()
            ),
            CLASSES: counter("Rows predicted as each class.", "class", self._classes),
        }
        if self._values:
            sums: dict[Series, float] = {("_count", ()): self._values, ("_sum", ()): self._sum}
            snapshot["cortex_predicted_value"] = Family("summary", "Tracked values.", sums)
        return snapshot

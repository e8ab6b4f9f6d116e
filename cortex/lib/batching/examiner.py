"""Decides, for one model version, which layouts of input are batched."""

import threading
from time import monotonic

from cortex.lib.batching.evidence import Mismatch, Trial, altered_copies, are_same, try_out
from cortex.lib.batching.gathering import Gatherer
from cortex.lib.batching.rows import Inputs, Layout, NotByRow, count_rows, show
from cortex.lib.log import logger
from cortex.lib.model.catalogue import Runnable
from cortex.lib.rate_limit import RateLimit
from cortex.lib.spec.api_spec import BatchingSpec
from cortex.lib.wording import one_line

SAMPLES = 4  # distinct requests for a trial
ALIKE = 16  # after so many with too few distinct ones, altered copies make up the rest
MAX_BATCH_BYTES = 32 * 1024**2
_MAX_SAMPLE_BYTES = 32 * 1024**2  # of all layouts together
# A batch must save so much for each request, which it costs to gather, and so much of the time.
LEAST_SAVING, _LEAST_SHARE = 0.00005, 0.15
_TRIAL_PAUSE = 9  # times the last trial's length, so that trials take a tenth of the time at most
_FIRST_RETRY, _LAST_RETRY = 1.0, 600.0
_FIRST_CHECK, _LAST_CHECK = 0.25, 30.0
_CHECK_PAUSE = 50


class Group:
    """The requests of one layout. Those that race over its fields cause at worst one more check."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.gatherer: Gatherer[object] | None = None  # None: they run alone
        self.sample_at = 0.0
        self.samples: list[Inputs] = []
        self.offered = 0
        self.retry = _FIRST_RETRY
        self.has_seen_distinct = False
        self.checked_rows = 0
        self.check_at = 0.0
        self.check_pause = _FIRST_CHECK

    def needs_check(self, first: Inputs, last: Inputs, rows: int) -> bool:
        """Now and then, and whenever a batch is of a kind that has not been checked."""
        if not self.has_seen_distinct and not are_same(first, last):
            self.has_seen_distinct = True
            return True
        return rows > self.checked_rows or monotonic() >= self.check_at

    def checked(self, rows: int, seconds: float) -> None:
        now = monotonic()
        if now >= self.check_at:
            self.check_pause = min(2 * self.check_pause, _LAST_CHECK)
            self.check_at = now + max(self.check_pause, _CHECK_PAUSE * seconds)
        self.checked_rows = max(self.checked_rows, rows)


class Examiner:
    def __init__(self, model: Runnable, label: str, spec: BatchingSpec) -> None:
        self.is_off = False  # for good
        self._model = model
        self._label = label
        self._spec = spec
        self._lines = RateLimit(10, 60.0)  # texts of every length make many layouts
        self._lock = threading.Lock()  # guards those below, and each group's samples
        self._sampled: list[Group] = []
        self._bytes = 0
        self._trial_at = 0.0

    def offer(self, group: Group, inputs: Inputs) -> None:
        """A request that is to run alone, among others. It does not wait for the trial."""
        size = _size(inputs)
        if (now := monotonic()) < self._trial_at or 2 * size > MAX_BATCH_BYTES:
            return
        with self._lock:
            if now < max(self._trial_at, group.sample_at) or group.gatherer:
                return
            group.offered += 1
            if not any(are_same(inputs, other) for other in group.samples):
                self._keep(group, inputs, size)
            if len(group.samples) < self._wanted(size) and group.offered < ALIKE:
                return
            samples, group.samples, group.offered = group.samples, [], 0
            self._bytes -= sum(map(_size, samples))
            self._sampled.remove(group)
            self._trial_at = float("inf")
        threading.Thread(
            None, self._examine, "cortex-trial", (group, samples), daemon=False
        ).start()

    def turn_off(self, reason: Exception) -> None:
        if not self.is_off:
            self.is_off = True
            logger.warning("batching is off for %s: %s", self._label, reason)
        with self._lock:
            self._drop_samples()

    def set_back(self, group: Group, reason: str) -> None:
        """It runs alone until a later trial."""
        if group.retry == _FIRST_RETRY:
            self._say(group, "off", reason)
        group.sample_at = monotonic() + group.retry
        group.gatherer, group.retry = None, min(4 * group.retry, _LAST_RETRY)

    def _keep(self, group: Group, inputs: Inputs, size: int) -> None:
        if self._bytes + size > _MAX_SAMPLE_BYTES:
            self._drop_samples()
        if not group.samples:
            self._sampled.append(group)
        group.samples.append({name: array.copy() for name, array in inputs.items()})
        self._bytes += size

    def _drop_samples(self) -> None:
        for group in self._sampled:
            group.samples, group.offered = [], 0
        self._sampled, self._bytes = [], 0

    def _wanted(self, size: int) -> int:
        return min(SAMPLES, MAX_BATCH_BYTES // (size or 1))

    def _examine(self, group: Group, samples: list[Inputs]) -> None:
        started = monotonic()
        try:
            group.has_seen_distinct = len(samples) >= SAMPLES
            if len(usable := self._usable(samples)) < 2:
                self.set_back(group, "the model took no two distinct requests")
            else:
                self._judge(group, usable, try_out(self._model, usable))
        except (Mismatch, NotByRow) as reason:
            self.turn_off(reason)
        except Exception as error:  # its text may quote a caller's values
            self.set_back(group, f"the trial failed with {one_line(type(error).__name__)}")
        finally:
            self._trial_at = monotonic() + _TRIAL_PAUSE * (monotonic() - started)

    def _usable(self, samples: list[Inputs]) -> list[Inputs]:
        """Those that the model takes, and altered copies to make up the number."""
        wanted, usable = self._wanted(_size(samples[0])), list(filter(self._runs, samples))
        if 0 < len(usable) < wanted:
            usable += filter(self._runs, altered_copies(usable[0]))
        return usable[:wanted]

    def _runs(self, inputs: Inputs) -> bool:
        try:
            self._model.run(inputs)
        except Exception:
            return False
        return True

    def _judge(self, group: Group, samples: list[Inputs], trial: Trial) -> None:
        count, saved = trial.count, trial.alone - trial.together
        times = (
            f"{count} requests take {trial.together * 1000:.3g} ms together "
            f"and {trial.alone * 1000:.3g} ms apart"
        )
        pays = saved >= max(LEAST_SAVING * count, _LEAST_SHARE * trial.alone)
        if self._spec.is_auto and not pays:
            self.set_back(group, f"it would save too little: {times}")
            return
        row_bytes = _size(samples[0]) // count_rows(samples[0]) or 1
        most = min(self._spec.max_batch_size, MAX_BATCH_BYTES // row_bytes)
        gatherer = Gatherer[object](self._spec, most, in_turns=True)
        gatherer.timed(1, trial.alone / count)
        gatherer.timed(count, trial.together)
        group.checked_rows, group.check_at = sum(map(count_rows, samples)), 0.0
        group.gatherer = gatherer
        self._say(group, "on", f"the answers agree, and {times}")

    def _say(self, group: Group, state: str, reason: str) -> None:
        if self._lines.allows():
            layout = show(group.layout)
            logger.info("batching is %s for %s, with %s: %s", state, self._label, layout, reason)


def _size(inputs: Inputs) -> int:
    """Text counts by its length, which an array of objects does not know."""
    return sum(
        array.nbytes + (sum(map(len, array.flat)) if array.dtype.kind == "O" else 0)
        for array in inputs.values()
    )

"""Whether two versions' outputs for one input would mean the same to a caller."""

import copy
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from time import monotonic, perf_counter, sleep
from typing import Any

import numpy as np

from cortex.config.spec import RolloutSpec
from cortex.lib.errors import HTTPError, StartError, Unavailable
from cortex.lib.log import logger
from cortex.lib.tensor.signature import Array
from cortex.models.cache import ModelCache, Withdrawn
from cortex.models.context import ModelContext
from cortex.models.policy import Score
from cortex.models.protocol import ControllerClient
from cortex.models.version import Revision, Watch

_SUM_TOLERANCE = 1e-3


def compare(
    current: Mapping[str, Any], candidate: Mapping[str, Any], spec: RolloutSpec
) -> tuple[bool, float]:
    """Also gives the largest difference between two finite numbers. A new output does not count."""
    agrees, largest = True, 0.0
    for name, value in current.items():
        for pair in _arrays(value, candidate.get(name)):
            if pair is None:
                agrees = False
            elif "f" in (pair[0].dtype.kind, pair[1].dtype.kind):
                old, new = (each.astype(np.float64) for each in pair)
                with np.errstate(invalid="ignore", over="ignore"):
                    differences = np.abs(old - new)
                largest = max(largest, differences[np.isfinite(differences)].max(initial=0))
                agrees &= _floats_agree(old, new, spec)
            else:
                agrees &= np.array_equal(*pair)
    return bool(agrees), float(largest)


def _arrays(old: Any, new: Any) -> Iterator[tuple[Array, Array] | None]:
    """Of equal shapes, or None where there is no such pair. A map is an array of its values."""
    if isinstance(old, dict):
        if isinstance(new, dict) and old.keys() == new.keys():
            yield from _arrays(np.array(list(old.values())), np.array([new[key] for key in old]))
        else:
            yield None
    elif isinstance(old, list):
        if isinstance(new, list) and len(old) == len(new):
            for pair in zip(old, new, strict=True):
                yield from _arrays(*pair)
        else:
            yield None
    elif old is None or new is None or isinstance(new, dict | list):
        yield from () if old is new else [None]
    else:
        one, other = np.asarray(old), np.asarray(new)
        are_numbers = {one.dtype.kind in "biuf", other.dtype.kind in "biuf"}
        yield (one, other) if one.shape == other.shape and len(are_numbers) == 1 else None


def _floats_agree(old: Array, new: Array, spec: RolloutSpec) -> bool:
    if np.allclose(old, new, rtol=0, atol=spec.tolerance, equal_nan=True):
        return True
    if spec.compare == "values" or not old.ndim or old.shape[-1] < 2 or np.isnan(old + new).any():
        return False
    if spec.compare == "auto" and not (_are_probabilities(old) and _are_probabilities(new)):
        return False
    return np.array_equal(old.argmax(-1), new.argmax(-1))


def _are_probabilities(rows: Array) -> bool:
    return bool((rows >= 0).all() and (np.abs(rows.sum(-1) - 1) < _SUM_TOLERANCE).all())


# One worker's part in a rollout: giving the candidate its copy or share, and keeping score.

MAX_SAMPLES, MAX_SAMPLE_BYTES = 256, 64 * 1024**2  # that wait for spare capacity, in a worker
_REPORT_SECONDS = 0.1
_LOOK_SECONDS = 0.002
_CELL_BYTES = 64  # counted for each string, and each item of a list or map


class Rollout:
    def __init__(
        self, current: Revision, candidate: Revision, spec: RolloutSpec, shadow: "Shadow"
    ) -> None:
        self.current, self.candidate = current, candidate
        self.is_over = False
        self._spec = spec
        self._shadow = shadow
        self._random = random.Random()  # user code may seed the shared one
        self._lock = threading.Lock()  # guards _score
        self._score = Score()

    def route(self) -> tuple[Revision, Watch | None]:
        """For a live call that asks for "latest"."""
        is_drawn = self._random.random() < self._spec.share
        mirror = partial(self._shadow.offer, self) if is_drawn else None
        if self._spec.mode == "shadow":
            return self.current, Watch(self.current.key, mirror, None) if is_drawn else None
        edition = self.candidate if is_drawn else self.current
        return edition, Watch(edition.key, mirror, partial(self._count, is_drawn))

    def add(self, score: Score) -> None:
        with self._lock:
            self._score.add(score)
        self._shadow.note(self)

    def take_score(self) -> Score:
        with self._lock:
            score, self._score = self._score, Score()
        return score

    def _count(self, is_candidate: bool, seconds: float | None) -> None:
        with self._lock:
            (self._score.candidate if is_candidate else self._score.current).count(seconds)
        self._shadow.note(self)


class Shadow:
    """Runs copies of live inputs on both versions, one at a time, while there is room to spare.

    Both run here, and in turns first, so that their times are taken under the same conditions.
    """

    def __init__(
        self,
        spec: RolloutSpec,
        shelf: ModelCache,
        steward: ControllerClient,
        is_spare: Callable[[], bool],
    ) -> None:
        self.can_compare = True  # not if user code runs the models
        self._spec = spec
        self._shelf = shelf
        self._steward = steward
        self._is_spare = is_spare
        self._has_work = threading.Event()
        self._lock = threading.Lock()  # guards the three below
        self._samples: deque[tuple[Rollout, Mapping[str, Any], int]] = deque()
        self._bytes = 0
        self._unreported: set[Rollout] = set()
        self._turn = 0
        threading.Thread(target=self._run, name="cortex-shadow", daemon=True).start()

    def offer(self, rollout: Rollout, inputs: Mapping[str, Any]) -> None:
        """On the request's thread. It never waits, and never raises."""
        size = sum(map(_size, inputs.values()))
        with self._lock, suppress(Exception):
            is_full = len(self._samples) >= MAX_SAMPLES or self._bytes + size > MAX_SAMPLE_BYTES
            if not (is_full and self._samples):  # user code may reuse its arrays
                self._samples.append((rollout, {k: copy.copy(x) for k, x in inputs.items()}, size))
                self._bytes += size
                self._has_work.set()
                return
        rollout.add(Score(skipped=1))

    def note(self, rollout: Rollout) -> None:
        if rollout not in self._unreported:
            with self._lock:
                self._unreported.add(rollout)
            self._has_work.set()

    def _run(self) -> None:
        report_at = 0.0
        while True:
            self._has_work.clear()
            if not self._samples and not self._unreported:
                self._has_work.wait()
            try:
                if self._unreported and monotonic() >= report_at:
                    report_at = monotonic() + _REPORT_SECONDS
                    self._report()
                elif self._samples and (self._samples[0][0].is_over or self._is_spare()):
                    self._try_next()
                else:
                    sleep(_LOOK_SECONDS)
            except Exception as error:
                logger.error("the rollout's comparison failed: %a", error)

    def _report(self) -> None:
        with self._lock:
            rollouts, self._unreported = self._unreported, set()
        for rollout in rollouts:
            if not rollout.is_over:
                self._steward.score(rollout.candidate, rollout.take_score(), self.can_compare)

    def _try_next(self) -> None:
        with self._lock:
            rollout, inputs, size = self._samples.popleft()
            self._bytes -= size
        if rollout.is_over:
            return
        self._turn ^= 1
        runs: dict[bool, tuple[dict[str, Any] | None, float | None]] = {}
        try:
            for edition in (rollout.current, rollout.candidate)[:: 1 if self._turn else -1]:
                while runs and not self._is_spare():
                    if rollout.is_over:
                        return
                    sleep(_LOOK_SECONDS)
                runs[edition is rollout.candidate] = self._run_on(edition, inputs)
        except (Withdrawn, StartError, HTTPError):
            rollout.add(Score(skipped=1))
            return
        (old, old_seconds), (new, new_seconds), score = runs[False], runs[True], Score()
        if self._spec.mode == "shadow" and (old is not None or new is not None):
            score.current.count(old_seconds)
            score.candidate.count(new_seconds)
        if old is not None:
            agrees, difference = (False, 0.0) if new is None else compare(old, new, self._spec)
            score.compared, score.agreed, score.largest_difference = 1, int(agrees), difference
        rollout.add(score)

    def _run_on(
        self, edition: Revision, inputs: Mapping[str, Any]
    ) -> tuple[dict[str, Any] | None, float | None]:
        """Its outputs by name and its seconds, or neither."""
        context = ModelContext(is_live=False)
        try:
            model = context.run(self._shelf.take, edition, context).model
            try:
                feed, started = model.binder.bind(dict(inputs)).values, perf_counter()
                outputs = context.run(model.run, feed)
            except Unavailable:
                raise
            except Exception:
                return None, None
            seconds, names = perf_counter() - started, (x.name for x in model.signature.outputs)
            return dict(zip(names, outputs, strict=True)), seconds
        finally:
            context.end()


def _size(value: Any) -> int:
    if getattr(value, "dtype", object) != object:  # noqa: E721
        return int(value.nbytes)
    cells = getattr(value, "flat", value if isinstance(value, list | dict) else ())
    sizes = (len(x) if isinstance(x, str | bytes) else getattr(x, "nbytes", 0) for x in cells)
    return sum(_CELL_BYTES + size for size in sizes)

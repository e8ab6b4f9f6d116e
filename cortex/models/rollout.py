"""Runs a worker's part in a rollout: gives the candidate traffic, and compares its answers."""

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
from cortex.models.context import ModelContext, RolloutSample
from cortex.models.controller_pool import ControllerClient
from cortex.models.policy import Score
from cortex.models.version import Revision

MAX_QUEUED, MAX_QUEUED_BYTES = 256, 64 * 1024**2  # bound the inputs that wait in one worker
_REPORT_SECONDS = 0.1
_POLL_SECONDS = 0.002
_CELL_BYTES = 64  # counted for each string, and each item of a list or map
_SUM_TOLERANCE = 1e-3  # how far from 1 the sum of a row of probabilities may be


class Rollout:
    """Samples one model's live requests for a candidate version."""

    def __init__(self, current: Revision, candidate: Revision, runner: "ShadowRunner") -> None:
        self.current, self.candidate = current, candidate
        self.is_over = False
        self._runner = runner
        self._random = random.Random()  # User code may seed the shared generator.

    def route(self) -> tuple[Revision, RolloutSample | None]:
        """Return the revision that answers a live request for "latest", and how to measure it."""
        spec = self._runner.spec
        is_sampled = self._random.random() < spec.share
        mirror = partial(self._runner.enqueue, self) if is_sampled else None
        if spec.mode == "shadow":
            sample = RolloutSample(self.current.key, mirror, None) if is_sampled else None
            return self.current, sample
        revision = self.candidate if is_sampled else self.current
        return revision, RolloutSample(revision.key, mirror, partial(self._count, is_sampled))

    def _count(self, is_candidate: bool, seconds: float | None) -> None:
        score = Score()
        (score.candidate if is_candidate else score.current).count(seconds)
        self._runner.add_score(self, score)


class ShadowRunner:
    """Runs copies of live inputs on both versions, and reports the scores of all rollouts.

    It makes one run at a time, and only while the worker has spare capacity. The two versions take
    turns to go first, so that both are timed under the same conditions.
    """

    def __init__(self, spec: RolloutSpec, cache: ModelCache, controller: ControllerClient) -> None:
        self.spec = spec
        self._is_spare: Callable[[], bool] = lambda: False
        self._cache = cache
        self._controller = controller
        self._is_candidate_first = True
        self._has_work = threading.Event()
        self._lock = threading.Lock()  # guards the three below
        self._queue: deque[tuple[Rollout, Mapping[str, Any], int]] = deque()
        self._queued_bytes = 0
        self._scores: dict[Rollout, Score] = {}  # since the last report

    def start(self, is_spare: Callable[[], bool]) -> None:
        """Start its thread. `is_spare` says whether a run would delay no request."""
        self._is_spare = is_spare
        threading.Thread(target=self._run, name="cortex-shadow", daemon=True).start()

    def stop(self) -> None:
        """Start no more runs, since Python's exit aborts if a thread is inside a model."""
        self._is_spare = lambda: False

    def enqueue(self, rollout: Rollout, inputs: Mapping[str, Any]) -> None:
        """Queue a copy of a request's inputs, if there is room. It never blocks or raises."""
        size = sum(map(_size, inputs.values()))
        with self._lock, suppress(Exception):
            has_room = (
                len(self._queue) < MAX_QUEUED and self._queued_bytes + size <= MAX_QUEUED_BYTES
            )
            if has_room or not self._queue:
                # User code may write to its arrays again.
                copied = {name: copy.copy(value) for name, value in inputs.items()}
                self._queue.append((rollout, copied, size))
                self._queued_bytes += size
                self._has_work.set()
                return
        self.add_score(rollout, Score(skipped=1))

    def add_score(self, rollout: Rollout, score: Score) -> None:
        """Add to what the next report says of a rollout."""
        with self._lock:
            if rollout in self._scores:
                self._scores[rollout].add(score)
            else:
                self._scores[rollout] = score
                self._has_work.set()

    def _run(self) -> None:
        report_at = 0.0
        while True:
            self._has_work.clear()
            if not self._queue and not self._scores:
                self._has_work.wait()
            try:
                if self._scores and monotonic() >= report_at:
                    report_at = monotonic() + _REPORT_SECONDS
                    self._report()
                elif self._queue and (self._queue[0][0].is_over or self._is_spare()):
                    self._compare_next()
                else:
                    sleep(_POLL_SECONDS)
            except Exception as error:
                logger.error("the rollout's comparison failed: %a", error)

    def _report(self) -> None:
        with self._lock:
            scores, self._scores = self._scores, {}
        can_compare = self._cache.loader.has_signatures
        for rollout, score in scores.items():
            if not rollout.is_over:
                self._controller.add_score(rollout.candidate, score, can_compare)

    def _compare_next(self) -> None:
        """Run the oldest queued inputs on both versions, and score the results."""
        with self._lock:
            rollout, inputs, size = self._queue.popleft()
            self._queued_bytes -= size
        self._is_candidate_first = not self._is_candidate_first
        order = [rollout.candidate, rollout.current]
        runs: dict[Revision, tuple[dict[str, Any] | None, float | None]] = {}
        try:
            for revision in order if self._is_candidate_first else reversed(order):
                while runs and not (self._is_spare() or rollout.is_over):
                    sleep(_POLL_SECONDS)
                if rollout.is_over:
                    return
                runs[revision] = self._run_on(revision, inputs)
        except (Withdrawn, StartError, HTTPError):
            self.add_score(rollout, Score(skipped=1))
            return
        (old, old_seconds), (new, new_seconds) = runs[rollout.current], runs[rollout.candidate]
        score = Score()
        if self.spec.mode == "shadow" and (old is not None or new is not None):
            score.current.count(old_seconds)
            score.candidate.count(new_seconds)
        if old is not None:
            agrees, difference = (False, 0.0) if new is None else compare(old, new, self.spec)
            score.compared, score.agreed, score.largest_difference = 1, int(agrees), difference
        self.add_score(rollout, score)

    def _run_on(
        self, revision: Revision, inputs: Mapping[str, Any]
    ) -> tuple[dict[str, Any] | None, float | None]:
        """Return a version's outputs by name and the seconds it took, or two Nones if it fails."""
        context = ModelContext(is_live=False)
        try:
            model = context.run(self._cache.acquire, revision, context).model
            try:
                feed = model.binder.bind(dict(inputs)).values
                started = perf_counter()
                outputs = context.run(model.run, feed)
            except Unavailable:
                raise
            except Exception:
                return None, None
            seconds = perf_counter() - started
            names = [field.name for field in model.signature.outputs]
            return dict(zip(names, outputs, strict=True)), seconds
        finally:
            context.end()


def compare(
    current: Mapping[str, Any], candidate: Mapping[str, Any], spec: RolloutSpec
) -> tuple[bool, float]:
    """Return whether two versions' outputs agree, and the largest finite difference between them.

    An output that only the candidate has does not count.
    """
    agrees, largest = True, 0.0
    for name, value in current.items():
        for pair in _array_pairs(value, candidate.get(name)):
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


def _array_pairs(old: Any, new: Any) -> Iterator[tuple[Array, Array] | None]:
    """Yield the matching arrays in two outputs, and None where their structures differ."""
    if isinstance(old, dict):  # such as the probability of each class
        if not isinstance(new, dict) or old.keys() != new.keys():
            yield None
        elif any(isinstance(value, str | dict) for value in old.values()):  # such as an entity
            yield from _array_pairs([*old.values()], [new[key] for key in old])
        else:
            yield from _array_pairs(np.array([*old.values()]), np.array([new[key] for key in old]))
    elif isinstance(old, list):
        if isinstance(new, list) and len(old) == len(new):
            for pair in zip(old, new, strict=True):
                yield from _array_pairs(*pair)
        else:
            yield None
    elif old is None or new is None or isinstance(new, dict | list):
        if old is not new:
            yield None
    else:
        one, other = np.asarray(old), np.asarray(new)
        is_same_kind = (one.dtype.kind in "biuf") == (other.dtype.kind in "biuf")
        yield (one, other) if one.shape == other.shape and is_same_kind else None


def _floats_agree(old: Array, new: Array, spec: RolloutSpec) -> bool:
    """Return whether the values are close or, where they rank classes, pick the same class."""
    if np.allclose(old, new, rtol=0, atol=spec.tolerance, equal_nan=True):
        return True
    if spec.compare == "values" or not old.ndim or old.shape[-1] < 2 or np.isnan(old + new).any():
        return False
    if spec.compare == "auto" and not (_are_probabilities(old) and _are_probabilities(new)):
        return False
    return np.array_equal(old.argmax(-1), new.argmax(-1))


def _are_probabilities(rows: Array) -> bool:
    return bool((rows >= 0).all() and (np.abs(rows.sum(-1) - 1) < _SUM_TOLERANCE).all())


def _size(value: Any) -> int:
    """Estimate the bytes that an input takes."""
    if getattr(value, "dtype", object) != object:  # noqa: E721
        return int(value.nbytes)
    cells = getattr(value, "flat", value if isinstance(value, list | dict) else ())
    sizes = (len(x) if isinstance(x, str | bytes) else getattr(x, "nbytes", 0) for x in cells)
    return sum(_CELL_BYTES + size for size in sizes)

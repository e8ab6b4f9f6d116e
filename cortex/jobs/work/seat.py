"""Keeps one runner loaded for one thread of a worker."""

from collections.abc import Callable
from typing import Any

from cortex.jobs.runner.handle import Died, Runner
from cortex.jobs.runner.orders import Assignment, Call, Called, Loaded, Work
from cortex.jobs.state.records import JobBatch
from cortex.jobs.work.patience import Left, Patience
from cortex.jobs.work.workplace import Workplace
from cortex.lib.errors import JobError, StorageUnavailable
from cortex.lib.log import logger

MAX_CRASHES = 3  # on one row, request or task
_MAX_LOADS = 5  # in a row, that end with the runner's death


class CannotLoad(JobError):
    """The predictor or its model does not load in this worker."""


class Seat:
    """`assign` tells a new runner what to load. `accept` may turn down what it has loaded.

    Each method raises Left or JobError. Any thread may `kill`.
    """

    def __init__(
        self,
        place: Workplace,
        patiently: Patience,
        number: int,
        assign: Callable[[], Assignment],
        accept: Callable[[Loaded], bool] = lambda _: True,
    ) -> None:
        self._place, self._patiently, self._number = place, patiently, number
        self._assign, self._accept = assign, accept
        self._runner: Runner | None = None
        self._loading: Runner | None = None
        self._batch: JobBatch | None = None  # that the runner has
        self.is_busy = False

    @property
    def is_loaded(self) -> bool:
        return self._runner is not None

    def load(self, *, anew: bool = False) -> Runner:
        """With `anew`, the old one stays unless a new one loads."""
        if self._runner and not anew and self._runner.is_alive():
            return self._runner
        for _ in range(_MAX_LOADS):
            try:
                runner = self._patiently(self._start)
            except Died as death:
                problem = f"while it was loading, the predictor's process {death}"
                continue
            except JobError as error:
                raise CannotLoad(str(error)) from None
            self.close()
            self._runner = runner
            return runner
        raise CannotLoad(problem)

    def _start(self) -> Runner:
        place = self._place
        while True:
            assignment = self._assign()
            try:
                runner = Runner(
                    assignment, place.ledger, self._number, place.spec.jobs.call_timeout
                )
            except OSError as error:
                raise StorageUnavailable(f"no process could be started: {error}") from None
            self._loading = runner
            try:
                if self._patiently.over.is_set():
                    raise Left
                if self._patiently(self._accept, runner.ask(assignment)):
                    return runner
            except BaseException:
                runner.kill()
                runner.close()
                raise
            runner.close()

    def work(self, batch: JobBatch, places: range | list[int]) -> Any:
        """Raises Died."""
        runner = self.load()
        known, self._batch = self._batch, batch
        return self._ask(runner, Work(None if batch is known else batch, places))

    def call(self, order: Call) -> Called:
        for _ in range(MAX_CRASHES):
            try:
                called: Called = self._ask(self.load(), order)
            except Died as death:
                problem = f"the predictor's process {death}"
            else:
                return called
        return Called(error=problem, cause=problem)

    def _ask(self, runner: Runner, order: Work | Call) -> Any:
        try:
            return self._patiently(runner.ask, order)
        except Died as death:
            self.close()
            if self._patiently.over.is_set():
                raise Left from None
            logger.error("the predictor's process %s", death)
            self._place.metrics.crashed()
            raise

    def kill(self) -> None:
        for runner in filter(None, (self._runner, self._loading)):
            runner.kill()

    def close(self) -> None:
        runner, self._runner, self._batch = self._runner, None, None
        if runner:
            runner.close()

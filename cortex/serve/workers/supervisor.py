"""Says where the server listens, and how to try it."""

import logging
import math
import os
import shlex
import signal
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING

from cortex.compat.cortex.probes import Probes
from cortex.config.spec import ApiSpec
from cortex.lib.errors import Conflict, HTTPError, InputError, StartError, Unavailable
from cortex.lib.log import logger
from cortex.lib.metrics.prometheus import Snapshot
from cortex.lib.wording import one_line, redact
from cortex.serve.access import Access
from cortex.serve.options import ServeOptions
from cortex.serve.ports import SharedPort
from cortex.serve.routes import Routes
from cortex.serve.workers.fallback import FallbackServer
from cortex.serve.workers.ipc import (
    Census,
    Drained,
    Errands,
    Failed,
    Loaded,
    Message,
    Retire,
    Switchboard,
    fixed_settings,
)
from cortex.serve.workers.pool import (
    MAX_RESTARTS,
    STABLE_SECONDS,
    Launched,
    Launcher,
    Seat,
    State,
    WorkerPool,
    WorkerProcess,
    next_seat,
    pause_after,
)
from cortex.serve.workers.status import StatusTable
from cortex.serve.workers.worker import SIGNALS


def greet(spec: ApiSpec, base_url: str, example: str | None, needs_key: bool) -> None:
    always = logger.getChild("greeting")  # with `--port 0`, nothing else gives the URL
    always.setLevel(logging.INFO)
    url = base_url + "/predict"
    local_url = base_url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//127.0.0.1:")
    has_summary = spec.protocols.predict == "cortex"
    command = ["curl", local_url + ("/predict" if has_summary or example else "/metadata")]
    if needs_key:
        command += ["-H", "Authorization: Bearer KEY"]
    if example is not None:
        command += ["-H", "Content-Type: application/json", "-d", example]
    always.info("serving %s at %s; try:\n%s", spec.name, url, shlex.join(command))
    if Routes(spec).has_console:
        always.info("or open %s/console", local_url)


# Keeps a serving worker in every seat, acts on signals, and stops without losing a request.

if TYPE_CHECKING:
    from cortex.serve.workers.back_office import BackOffice
    from cortex.serve.workers.watcher import Watcher

_TICK_SECONDS = 0.1
_CENSUS_SECONDS = 1.0  # the most that a killed worker's counts can be behind
_EXIT_SECONDS = 0.3  # of the grace period, for killing a frozen worker and for our own exit
_FAILED_SECONDS = 2.0  # threads that the user's code has started may keep its process alive
_HAND_BACK_SECONDS = 2.0  # of the grace period, for freeing the messages in hand
_WATCH_SECONDS = 0.25
_CAUSES = {
    "requests": "has reached limits.max_worker_requests",
    "memory": "is over limits.max_worker_memory",
    "signal": "was sent SIGTERM",
}


class Supervisor:
    """All of it runs on the main thread. Signals and other threads only add to `_events`."""

    def __init__(
        self,
        spec: ApiSpec,
        access: Access,
        port: SharedPort,
        board: StatusTable,
        probes: Probes,
        launcher: Launcher,
        watcher: "Watcher | None",
        options: ServeOptions,
    ) -> None:
        self._greet = partial(greet, spec, port.url(), needs_key=access.keys is not None)
        self._grace, self._drain_delay = spec.limits.shutdown_grace, spec.limits.drain_delay
        self._fixed_settings = fixed_settings(spec)
        self._board = board
        self._probes = probes
        self._watcher = watcher
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._errands = Errands(Switchboard(self._reconfigure))
        self._census = Census(spec, board, self._own_metrics)
        self._stand_in = FallbackServer(spec, access, port, board, self._census.text)
        self._roster = WorkerPool(
            launcher, board, self._census, self._errands, self._heard, self._stand_in.wake
        )
        self.metrics = self._census.text
        self._seats = [Seat() for _ in range(spec.predictor.workers)]
        # Each reload asks for a new generation, which is proven when a worker of it has loaded.
        self._wanted = self._newest = 0
        self._proven: int | None = None
        self._pins: dict[str, str] = {}  # the proven generation's downloads
        self._model_lists: dict[int, bytes] = {}  # by generation, where not the spec's
        self._reconfiguring: Future[None] | None = None
        self._has_served = False
        self._is_untidy = False  # a worker has ended, and models may be held for it alone
        self._reported = 0  # of the stand-in's refusals
        self._count_at = self._watch_at = 0.0
        self._drain_at = self._stop_by = math.inf
        self._failure: StartError | None = None
        self._had_terminal = os.isatty(2)
        self._example: str | None = None
        self._office: BackOffice | None = None
        if spec.has_queue:
            from cortex.serve.workers import back_office

            self._office = back_office.BackOffice(
                *(spec, options, self._census.ledger),
                lambda problem: self._events.put(partial(self._runner_loaded, problem)),
            )

    def run(self, first: list[Launched]) -> None:
        """Raises StartError."""
        for launched in first:
            self._roster.add(launched, self._wanted)
        for number in SIGNALS:
            signal.signal(number, lambda n, _: self._events.put(partial(self._signalled, n)))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        if self._office:
            self._office.staff.start()
        while self._roster.workers or not self._board.is_stopping() or self._office_is_at_work():
            with suppress(Empty):
                self._events.get(timeout=_TICK_SECONDS)()
            ended = list(self._roster.ended())
            while not self._events.empty():  # a worker's last words count before its end does
                self._events.get()()
            for worker, how in ended:
                self._ended(worker, how)
            self._tick(monotonic())
        self._stand_in.close()
        self._errands.close()
        self._probes.stopped()
        if self._failure:
            raise self._failure
        logger.info("stopped" if self._has_served else "stopped before it was serving")

    def _own_metrics(self) -> Snapshot:
        models: Snapshot = self._errands.metrics()
        return models | (self._office.snapshot() if self._office else {})

    def _office_is_at_work(self) -> bool:
        return bool(
            self._office and not self._office.staff.done.is_set() and monotonic() < self._stop_by
        )

    def _tick(self, now: float) -> None:
        roster = self._roster
        for worker in roster.having(State.SERVING, State.LEAVING):
            if worker.kill_at == math.inf and worker.row.is_hung(now):
                if worker.state is State.SERVING:
                    logger.error("worker %d has hung; replacing it", worker.seat)
                    self._census.replacements["hang"] += 1
                worker.has_hung = True
                self._roster.dismiss(worker, now + self._grace)
        for worker in roster.having(State.LOADING):
            if worker.row.is_hung(now):
                self._roster.dismiss(worker, now)
                problem = (
                    "loading is stuck in native code; if it is slow, raise limits.load_timeout"
                )
                self._did_not_load(worker.seat, worker.generation, StartError(problem))
        if now >= self._drain_at:
            self._drain_at = math.inf
            for worker in roster.workers:
                self._roster.dismiss(worker, self._stop_by)
        roster.kill_overdue(now)
        if self._office and now > self._stop_by - min(_HAND_BACK_SECONDS, self._grace / 4):
            self._office.staff.abandon()
        self._probes.set_ready(self._board.unready() is None)
        if now >= self._count_at:
            self._count_at = now + _CENSUS_SECONDS
            self._census.ask()
        if not self._board.is_stopping():
            self._look_for_changes(now)
            if self._is_untidy and len(roster.having(State.SERVING)) == len(roster.workers) > 0:
                self._is_untidy = False
                self._errands.tidy({self._wanted, self._proven})
            patience = 0.0 if self._reconfiguring else self._grace  # one that leaves has that call
            seat = next_seat(self._seats, roster.workers, self._wanted, now, patience)
            if seat is not None:
                self._start(seat)

    def _start(self, seat: int) -> None:
        try:
            pins = self._pins if self._wanted == self._proven else {}
            self._roster.start(seat, self._wanted, pins, self._model_lists.get(self._wanted))
        except OSError as error:
            problem = StartError(f"no process could be started: {error}")
            self._did_not_load(seat, self._wanted, problem)

    # Signals.

    def _signalled(self, number: int) -> None:
        is_stopping = self._board.is_stopping()
        if number == signal.SIGINT and is_stopping:  # a second Ctrl-C does not wait
            for worker in self._roster.workers:
                worker.signal(signal.SIGKILL)
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif number == signal.SIGCHLD or is_stopping:
            return
        elif number == signal.SIGHUP and os.isatty(2) == self._had_terminal:
            self._reload("SIGHUP")
        else:
            self._stop(self._drain_delay if self._board.taking() else 0)

    def _stop(self, delay: float) -> None:
        self._board.stop()
        self._reconfigured(Unavailable("the server is stopping"))
        self._probes.set_ready(False)
        if self._office:
            self._office.staff.leave()
        self._drain_at = monotonic() + delay
        self._stop_by = monotonic() + self._grace - min(_EXIT_SECONDS, (self._grace - delay) / 4)
        for worker in self._roster.having(State.LOADING, State.LOADED):
            self._roster.dismiss(worker, self._stop_by)
        if self._has_served:
            taking = f"taking requests for {delay:g} s more, then " if delay else ""
            logger.info("stopping: %sfinishing the requests that have begun", taking)

    def _look_for_changes(self, now: float) -> None:
        if self._watcher and now >= self._watch_at:
            if path := self._watcher.change():
                self._reload(f"{path} has changed")
            self._watch_at = monotonic() + _WATCH_SECONDS

    def _reload(self, cause: str) -> None:
        logger.info("%s: replacing the workers, one at a time", cause)
        self._reconfigured(Conflict("another reload has taken its place"))
        self._wanted = self._newest = self._newest + 1
        self._seats = [Seat() for _ in self._seats]
        if self._office:
            self._office.staff.reload()
        for worker in self._roster.having(State.LOADING, State.LOADED):
            self._roster.dismiss(worker, math.inf)

    def _reconfigure(self, model_list: bytes) -> Future[None]:
        """From any thread: a reload, with these models."""
        done = Future[None]()

        def begin() -> None:
            if self._board.is_stopping():
                done.set_exception(Unavailable("the server is stopping"))
                return
            self._reload("a new list of models")
            kept = {key: x for key, x in self._model_lists.items() if key == self._proven}
            self._model_lists, self._reconfiguring = kept | {self._wanted: model_list}, done

        self._events.put(begin)
        return done

    def _reconfigured(self, refusal: HTTPError | None) -> None:
        done, self._reconfiguring = self._reconfiguring, None
        if done and refusal:
            done.set_exception(refusal)
        elif done:
            done.set_result(None)

    # What becomes of workers.

    def _heard(self, worker: WorkerProcess, message: Message) -> None:
        self._events.put(partial(self._act_on, worker, message))

    def _act_on(self, worker: WorkerProcess, message: Message) -> None:
        if worker not in self._roster.workers:
            worker.problem = message.problem if isinstance(message, Failed) else None
            return
        match message:
            case Loaded() if worker.state is State.LOADING:
                self._loaded(worker, message)
            case Failed(problem) if worker.state is State.LOADING:
                worker.state = State.LOADED  # it is ending already, and needs no signal
                self._roster.dismiss(worker, monotonic() + _FAILED_SECONDS)
                self._did_not_load(worker.seat, worker.generation, problem)
            case Retire(reason):
                worker.retiring = reason
            case Drained():
                worker.kill_at = min(worker.kill_at, monotonic() + self._grace)

    def _loaded(self, worker: WorkerProcess, message: Loaded) -> None:
        worker.state = State.LOADED
        if worker.generation == self._wanted != self._proven:
            self._name_unapplied(message.fixed_settings)
        if worker.generation == self._wanted:
            self._proven, self._pins = worker.generation, message.pins
        self._example = message.example
        if self._has_served:
            self._take_seat(worker)
        else:
            self._open_if_loaded()

    def _name_unapplied(self, settings: dict[str, object]) -> None:
        """Log each changed setting that a reload cannot apply."""
        for name, value in self._fixed_settings.items():
            if settings.get(name, value) != value:
                logger.warning("a restart is needed to change %s", name)

    def _runner_loaded(self, problem: str | None) -> None:
        assert self._office is not None
        if problem is None:
            self._office.loads -= 1
            self._open_if_loaded()
        elif not self._board.is_stopping():
            self._failure = StartError(problem)
            self._stop(0)

    def _open_if_loaded(self) -> None:
        loaded = self._roster.having(State.LOADED)
        if len(loaded) < len(self._seats) or (self._office and self._office.loads):
            return
        for each in loaded:
            self._roster.begin(each, 0)
        self._has_served, self._reported = True, self._stand_in.refused
        try:
            self._probes.serving()
            self._greet(self._example)
        except StartError as error:
            self._failure = error
            self._stop(0)

    def _take_seat(self, worker: WorkerProcess) -> None:
        before = [x for x in self._roster.having(State.SERVING) if x.seat == worker.seat]
        refused = self._stand_in.refused - self._reported
        self._reported += refused
        self._roster.begin(worker, refused)
        for old in before:
            self._census.replacements[old.retiring or "reload"] += 1
            self._seats[worker.seat] = Seat()
            self._roster.dismiss(old, math.inf)  # its requests may take their time
        if not before:
            self._roster.even_out()
        cause = next((f"; the last {_CAUSES[x.retiring]}" for x in before if x.retiring), "")
        logger.info("a new worker %d is serving (pid %d)%s", worker.seat, worker.pid, cause)
        if all(x.generation == self._wanted for x in self._roster.having(State.SERVING)):
            self._reconfigured(None)
            if before and not cause:
                logger.info("all workers have been replaced")

    def _ended(self, worker: WorkerProcess, how: str) -> None:
        self._probes.forget(worker.pid)
        self._is_untidy = True
        if worker.state is State.SERVING:
            logger.error("worker %d (pid %d) %s", worker.seat, worker.pid, how)
            self._census.replacements["crash"] += 1
            if monotonic() > worker.since + STABLE_SECONDS:
                self._seats[worker.seat].failures = 0
            self._back_off(worker.seat, f"it {how}")
        elif worker.state is not State.LEAVING:
            problem = worker.problem or StartError(f"while it was loading, the worker {how}")
            self._did_not_load(worker.seat, worker.generation, problem)

    def _did_not_load(self, seat: int, generation: int, problem: StartError) -> None:
        is_held = any(worker.seat == seat for worker in self._roster.having(State.SERVING))
        if not self._has_served:
            self._give_up(problem)
            return
        logger.error("a new worker %d did not load: %s", seat, problem)
        if generation == self._wanted != self._proven:
            assert self._proven is not None
            self._wanted = self._proven
            logger.error("the reload is called off; the workers that are serving stay")
            self._reconfigured(
                InputError(f"the models stay as they were: {one_line(redact(str(problem)))}")
            )
            if is_held:
                return
        self._back_off(seat, "it did not load", is_held)

    def _back_off(self, index: int, last: str, is_held: bool = False) -> None:
        seat = self._seats[index]
        seat.failures += 1
        if seat.failures > MAX_RESTARTS and not is_held:
            problem = f"worker {index} failed {seat.failures} times in a row; in the end {last}"
            self._give_up(StartError(problem), index)
        elif not self._board.is_stopping():
            pause = pause_after(seat.failures)
            seat.not_before = monotonic() + pause
            logger.info("starting a new worker %d%s", index, f" in {pause:g} s" if pause else "")

    def _give_up(self, problem: StartError, index: int | None = None) -> None:
        if self._board.is_stopping():
            return
        if self._watcher is None:
            self._failure = problem
            self._stop(0)
            return
        logger.error("%s\nwaiting for a file to change", problem)
        for seat in self._seats if index is None else [self._seats[index]]:
            seat.not_before = math.inf
        for worker in self._roster.having(State.LOADING, State.LOADED):
            self._roster.dismiss(worker, math.inf)

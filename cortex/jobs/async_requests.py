"""Answers async requests from their queue."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from cortex.jobs.consumer import Consumer
from cortex.jobs.queues import MessageQueue, QueueMessage
from cortex.jobs.runner.process import CannotLoad, RunCall, RunnerProcess, RunnerSetup
from cortex.jobs.state.folder import StateFolder
from cortex.jobs.state.records import CallResult, RequestMetadata
from cortex.jobs.state.requests import RequestStore
from cortex.jobs.worker import BackgroundWorker, Stopped, WorkerContext, start_thread
from cortex.lib.errors import StorageError, StorageUnavailable
from cortex.lib.log import logger

_SWEEP_SECONDS = 600.0
_BACKLOG_SECONDS = 5.0  # between updates of the backlog's gauge

OnLoad = Callable[[str | None], None]  # gets None, or why the predictor has failed to load


class RequestSource(Protocol):
    """Holds async requests and their results. `RequestStore` documents the methods."""

    strays: StateFolder

    @property
    def queue(self) -> MessageQueue: ...

    def id_in(self, message: bytes) -> str | None: ...

    def begin(self, id: str) -> tuple[RequestMetadata, bytes] | None: ...

    def finish(self, id: str, result: CallResult) -> bool: ...

    def sweep(self) -> None: ...


class AsyncWorker(BackgroundWorker):
    """Runs some consumers of async requests, and removes the results that have expired."""

    def __init__(
        self,
        context: WorkerContext,
        consumers: int,
        on_load: OnLoad | None,
        requests: RequestSource | None = None,
    ) -> None:
        """Each consumer loads the predictor at once and calls `on_load`.

        With no `on_load`, a consumer loads it for its first request.
        """
        super().__init__(context)
        self._requests = requests or RequestStore(context.store, context.spec)
        self.loads_awaited = consumers if on_load else 0
        self._on_load = on_load
        setup = RunnerSetup(consumers, context.spec.jobs.max_tries)
        self._runners = [RunnerProcess(self, number, lambda: setup) for number in range(consumers)]

    def reload(self) -> None:
        for runner in self._runners:
            runner.is_stale = True

    def run(self) -> None:
        threads = [start_thread(self._consume, runner) for runner in self._runners]
        interval, sweep_at = min(self.context.spec.jobs.result_ttl, _SWEEP_SECONDS), 0.0
        while not self.stopping.is_set():
            with suppress(StorageError):
                self.context.metrics.backlog = self._requests.queue.depth()
                if time.monotonic() > sweep_at:
                    self._requests.sweep()
                    sweep_at = time.monotonic() + interval
            self.stopping.wait(min(max(interval, 1.0), _BACKLOG_SECONDS))
        for thread in threads:
            thread.join()

    def _consume(self, runner: RunnerProcess) -> None:
        with suppress(Stopped), runner:
            if self._on_load:
                try:
                    runner.load()
                except CannotLoad as error:
                    self._on_load(str(error))
                    return
                self._on_load(None)
            AsyncConsumer(runner, self._requests).run()


class AsyncConsumer(Consumer[str]):
    """Answers one async request at a time. A message's work is its request's id."""

    def __init__(self, runner: RunnerProcess, requests: RequestSource) -> None:
        queue = runner.worker.retry(lambda: requests.queue)
        super().__init__(runner, queue, runner.worker.context.spec.jobs.queue.lease)
        self._requests, self.strays = requests, requests.strays

    def receive(self) -> QueueMessage | None:
        try:
            self.runner.reload_if_stale()
        except CannotLoad as error:
            logger.error("async requests stay with the old predictor: %s", error)
        return super().receive()

    def parse(self, message: QueueMessage) -> str | None:
        return self._requests.id_in(message.body)

    def process_with_lease(self, id: str, message: QueueMessage) -> None:
        try:
            super().process_with_lease(id, message)
        except Stopped:
            raise
        except Exception:  # one request must not end the thread that answers all others
            logger.exception("request %s goes back to the queue", id)
            self.worker.stopping.wait(1.0)

    def process(self, id: str, message: QueueMessage) -> bool:
        self.worker.raise_if_stopping()
        if request := self.retry(self._requests.begin, id):
            metadata, body = request
            result = self.retry(self._call_or_wait, RunCall(id, body, metadata), message)
            if self.retry(self._requests.finish, id, result):
                self.context.metrics.count_request(has_failed=result.error is not None)
        return True

    def _call_or_wait(self, call: RunCall, message: QueueMessage) -> CallResult:
        try:
            return self.call(call, message)
        except CannotLoad as error:  # the request is not to blame, so wait as in an outage
            raise StorageUnavailable(str(error)) from None

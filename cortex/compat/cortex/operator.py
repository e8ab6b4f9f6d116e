"""Works on the queues of Cortex's own operator and gateway, in a pod that the operator has started.

BatchAPI   CORTEX_JOB_SPEC: drain the job's queue, run `on_job_complete`, and exit
TaskAPI    CORTEX_TASK_SPEC: run the task, and exit
AsyncAPI   CORTEX_QUEUE_URL, CORTEX_ASYNC_WORKLOAD_PATH: answer the gateway's requests
"""

import hashlib
import os
import re
import time
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import msgspec
from msgspec import Struct

from cortex.jobs.async_requests import AsyncWorker, OnLoad
from cortex.jobs.consumer import Consumer, store_failed_message
from cortex.jobs.queues import MessageQueue, QueueMessage
from cortex.jobs.queues.sqs import SqsQueue
from cortex.jobs.runner.process import RunCall, RunnerProcess, RunnerSetup
from cortex.jobs.state.folder import StateFolder, StorageLock
from cortex.jobs.state.records import CallResult, RequestMetadata, RoundEnd
from cortex.jobs.worker import BackgroundWorker, Stopped, WorkerContext
from cortex.lib.document import Document
from cortex.lib.errors import JobError, SpecError, StorageError, StorageUnavailable
from cortex.lib.log import logger
from cortex.lib.storage import urls

if TYPE_CHECKING:
    from cortex.lib.storage.s3 import S3Storage  # boto3 is slow to import
_JOB_COMPLETE = "job_complete"  # the attribute of the message that the operator sends last
_REQUEUE_SECONDS = 1.0
_REQUEST_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:=-]{0,127}")


def operator_worker(context: WorkerContext, url: str, on_load: OnLoad) -> BackgroundWorker:
    """Return the worker for the job spec or the gateway's queue at `url`. Raises StartError."""
    if context.spec.kind == "async":
        return AsyncWorker(context, 1, on_load, GatewayRequests(context, url))
    return OperatorJob(context, urls.resolve(os.getcwd(), url))


class _TaskSpec(Struct, kw_only=True):
    """Has the keys of a task's spec that are checked."""

    job_id: str
    config: dict[str, Any] | None = None


class _DeadLetterSpec(Struct):
    """Says how often SQS delivers a batch before it moves it to the dead-letter queue."""

    max_receive_count: int = 1


class _BatchSpec(_TaskSpec, kw_only=True):
    """Has the keys of a batch job's spec that are checked."""

    sqs_url: str
    total_batch_count: int | None = None
    sqs_dead_letter_queue: _DeadLetterSpec | None = None


class OperatorJob(BackgroundWorker):
    """Runs one batch job or task of the operator's, and is then done."""

    def __init__(self, context: WorkerContext, url: str) -> None:
        super().__init__(context)
        self._home = StateFolder(context.store.root.stores, urls.parent(url))
        if (data := self._home.read(urls.basename(url))) is None:
            raise SpecError(f"the job's spec, {url}, does not exist")
        self._job_spec = Document.parse(url, data).value  # the predictor gets all of its keys
        try:
            kind = _BatchSpec if context.spec.kind == "batch" else _TaskSpec
            self._spec = msgspec.convert(self._job_spec, kind)
        except msgspec.ValidationError as error:
            raise SpecError(f"{url}: {error}".replace("`", "")) from None

    def run(self) -> None:
        has_dead_letters = self._job_spec.get("sqs_dead_letter_queue")  # then SQS counts the tries
        tries = 1 if has_dead_letters else self.context.spec.jobs.max_tries
        setup = RunnerSetup(1, tries, self._job_spec)
        try:
            if isinstance(self._spec, _BatchSpec):
                self._run_batches(self._spec, setup)
            else:
                with RunnerProcess(self, 0, lambda: setup) as runner:
                    self.problem = runner.call(RunCall(self._spec.job_id)).cause
        except Stopped:
            self.problem = "it was stopped before the job was complete"
        except (JobError, StorageError) as error:
            self.problem = str(error)

    def _run_batches(self, spec: _BatchSpec, setup: RunnerSetup) -> None:
        folder = self._state_folder()
        if self.retry(folder.has, "end.json"):
            return
        queue = SqsQueue(spec.sqs_url)
        with RunnerProcess(self, 0, lambda: setup, folder) as runner:
            runner.load()
            OperatorConsumer(runner, queue, spec, folder).run()

    def _state_folder(self) -> StateFolder:
        """Return a folder beside the job's spec, or one in the API's state if that is read-only."""
        name = _file_name(self._spec.job_id)
        folder = self._home / "cortex-serve" / name
        try:
            _write_heartbeat(folder)
        except StorageUnavailable:
            self.retry(_write_heartbeat, folder)
        except StorageError as error:
            folder = self.context.store.root / "operated" / name
            logger.warning("the job's progress is kept in %s: %s", folder.url, error)
        return folder


class OperatorConsumer(Consumer[QueueMessage]):
    """Makes one call for each message of an operator's job, and then calls `on_job_complete`.

    The end of the job rests on markers in its folder, and not on SQS's counts:

        done/<message id>   an empty file for each finished batch
        failures/           a FailedMessage for each batch that has failed
        busy                the time at which any worker last renewed a lease
        finishing/          a StorageLock for `on_job_complete`
        end.json            RoundEnd
    """

    def __init__(
        self, runner: RunnerProcess, queue: MessageQueue, spec: _BatchSpec, folder: StateFolder
    ) -> None:
        super().__init__(runner, queue, runner.worker.context.spec.jobs.queue.lease)
        self._spec, self._folder = spec, folder
        self._finishing = StorageLock(folder / "finishing", self.lease)
        self._activity: tuple[object, float] = None, 0.0  # as last seen, and since when

    def run(self) -> None:
        """Work until the job has ended, and then empty its queue. Raises Stopped or JobError.

        A message that arrives during a stop is still processed. Giving it back would use up one of
        its receives, so that it could reach the dead-letter queue untried.
        """
        while not self.retry(self._folder.has, "end.json"):
            self.worker.raise_if_stopping()
            self.consume_one()
        # The operator waits for an empty queue, and then deletes it. So a stop does not end this
        # loop, and no error is retried.
        with suppress(StorageError):
            while message := self.queue.receive(self.lease, self.queue.poll_seconds):
                if _JOB_COMPLETE in message.attributes:
                    self.queue.delete(message)
                else:
                    self.process_with_lease(message, message)

    def parse(self, message: QueueMessage) -> QueueMessage:
        return message

    def renew(self, message: QueueMessage) -> None:
        super().renew(message)
        if _JOB_COMPLETE not in message.attributes:
            _write_heartbeat(self._folder)

    def on_idle(self) -> None:
        self._try_finish()

    def process(self, work: QueueMessage, message: QueueMessage) -> bool:
        if _JOB_COMPLETE not in message.attributes:
            return self._run_batch(message)
        if not self._try_finish():  # send a new message, or it would end in the dead-letter queue
            self.worker.stopping.wait(min(_REQUEUE_SECONDS, self.lease / 2))
            self.retry(self.queue.send, [message.body], message.attributes)
        return True

    def _run_batch(self, message: QueueMessage) -> bool:
        done, name = self._folder / "done", _file_name(message.id)
        if self.retry(done.has, name):
            return True
        dead_letters = self._spec.sqs_dead_letter_queue
        max_receives = (dead_letters.max_receive_count or 1) if dead_letters else 0
        began = time.perf_counter()
        result = self.call(RunCall(message.id, message.body), message, max_receives)
        if has_failed := result.error is not None:
            if message.deliveries < max_receives:
                return False
            self.retry(store_failed_message, self._folder / "failures", message, str(result.cause))
        if self.retry(done.create, name):
            seconds = time.perf_counter() - began
            self.context.metrics.count_batch(
                self._spec.job_id, 0, 0, seconds, has_failed=has_failed
            )
        return not (has_failed and dead_letters)  # given back, SQS moves it to the dead letters

    def _try_finish(self) -> bool:
        """Run `on_job_complete` if it is due and the lock is free. Tell whether the job ended."""
        if not (self.retry(self._are_batches_done) and self.retry(self._finishing.try_acquire)):
            return False
        with self._finishing.held(on_loss=self.worker.abort):
            if not self.retry(self._folder.has, "end.json"):
                result = self.runner.call(RunCall(self._spec.job_id, is_job_complete=True))
                self.worker.problem = result.cause
                end = RoundEnd("worker_error" if result.cause else "succeeded", time.time())
                self.retry(self._folder.create, "end.json", end)
        return True

    def _are_batches_done(self) -> bool:
        """Tell whether all batches have markers, or the job has long been idle, as if purged."""
        done, total = len((self._folder / "done").names()), self._spec.total_batch_count
        if total and done >= total:
            return True
        activity, now = (done, self._folder.read("busy")), time.monotonic()
        if activity != self._activity[0] or self.queue.depth() > 1:
            self._activity = activity, now
        return now > self._activity[1] + self.queue.lag_seconds + self.lease


def _write_heartbeat(folder: StateFolder) -> None:
    folder.put("busy", b"%f" % time.time())


def _file_name(id: str) -> str:
    """Return an id as it is if it is safe as a file's name, and otherwise its digest."""
    return id if re.fullmatch(r"[\w-]{1,100}", id) else hashlib.sha256(id.encode()).hexdigest()


class GatewayRequests:
    """Is the `RequestSource` for the async requests that Cortex's gateway stores and queues.

    A message is only a request's id. Each request has a folder with its `payload`, `status` and
    `result.json`.
    """

    def __init__(self, context: WorkerContext, queue_url: str) -> None:
        if not (path := context.options.variables.get("CORTEX_ASYNC_WORKLOAD_PATH")):
            raise SpecError("CORTEX_QUEUE_URL is set, so CORTEX_ASYNC_WORKLOAD_PATH must be too")
        target = context.options.target
        home = urls.bucket_root(target) if urls.is_s3(target) else os.getcwd()
        self._workloads = StateFolder(context.store.root.stores, urls.resolve(home, path))
        self._queue_url, self.strays = queue_url, self._workloads / "_strays"

    @cached_property
    def queue(self) -> MessageQueue:
        return SqsQueue(self._queue_url)

    def id_in(self, message: bytes) -> str:
        if not _REQUEST_ID.fullmatch(id := message.decode()):
            raise JobError("the message is not a request's id")
        return id

    def begin(self, id: str) -> tuple[RequestMetadata, bytes] | None:
        folder, content_type = self._workloads / id, ""
        if folder.read("status") in (b"completed", b"failed"):
            return None
        if (payload := folder.read("payload")) is None:
            folder.put("status", b"failed")
            return None
        if urls.is_s3(folder.url):
            s3 = cast("S3Storage", folder.stores.of(folder.url))
            content_type = s3.content_type(folder.url_of("payload"))
        folder.put("status", b"in_progress")
        return RequestMetadata({"content-type": content_type or "application/json"}), payload

    def finish(self, id: str, result: CallResult) -> bool:
        folder = self._workloads / id
        if result.error is not None:  # its payload stays
            folder.put("error", str(result.cause).encode())
            folder.put("status", b"failed")
            return True
        is_first = folder.create("result.json", bytes(result.result))
        folder.put("status", b"completed")
        folder.remove("payload")
        return is_first

    def sweep(self) -> None:
        """Do nothing, as the bucket's own rules expire the requests."""

"""Tests how a batch worker of Cortex's operator stops. `conformance/` runs whole jobs on SQS."""

from contextlib import closing, suppress
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from cortex.compat.cortex.operator import OperatorConsumer
from cortex.jobs.queues.sqlite import SqliteQueue
from cortex.jobs.state.folder import StateFolder
from cortex.jobs.state.records import CallResult
from cortex.jobs.worker import BackgroundWorker, Stopped
from cortex.lib.storage.stores import Stores


class IdleWorker(BackgroundWorker):
    """Holds the stop flags for a consumer that the test runs by itself."""

    def run(self):
        pass


class RecordingRunner:
    """Records each call, and tells its worker to stop during `on_job_complete`."""

    def __init__(self, folder):
        context = Mock(store=Mock(root=folder))
        context.spec.jobs.queue.lease = 60.0
        self.worker, self.calls = IdleWorker(context), []

    def call(self, call):
        self.calls.append("complete" if call.is_job_complete else call.body)
        if call.is_job_complete:
            self.worker.stop()
        return CallResult()


@pytest.fixture
def queue(tmp_path):
    with closing(SqliteQueue(tmp_path / "queue.sqlite")) as opened:
        yield opened


@pytest.fixture
def consumer(tmp_path, queue):
    """Return the consumer of a job of one batch."""
    folder = StateFolder(Stores(), str(tmp_path / "job"))
    spec = SimpleNamespace(job_id="1", total_batch_count=1, sqs_dead_letter_queue=None)
    return OperatorConsumer(RecordingRunner(folder), queue, spec, folder)


def test_batch_that_arrives_during_a_stop_is_run(consumer, queue, monkeypatch):
    """Given back, it would have used up a receive, and could go to a dead-letter queue untried."""
    receive = queue.receive

    def stop_and_receive(lease, wait):
        consumer.worker.stop()
        return receive(lease, wait)

    monkeypatch.setattr(queue, "receive", stop_and_receive)
    queue.send([b"[0]"])
    with suppress(Stopped):
        consumer.run()
    assert (consumer.runner.calls, queue.depth()) == ([b"[0]"], 0)


def test_queue_of_an_ended_job_is_emptied_despite_a_stop(consumer, queue):
    for body in (b"[0]", b"[1]"):
        queue.send([body])
        queue.send([b'"job_complete"'], {"job_complete": "true"})
    consumer.run()
    assert (consumer.runner.calls, queue.depth()) == ([b"[0]", "complete", b"[1]"], 0)

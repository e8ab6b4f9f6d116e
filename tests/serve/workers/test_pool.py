"""Which worker the supervisor starts next, and when."""

import pytest

from cortex.serve.workers.pool import Backoff, WorkerProcess, WorkerState, next_to_start

NOW, DRAIN_WAIT = 100.0, 30.0


def worker(worker_id, state="SERVING", generation=1, since=90.0, recycle_reason=None):
    return WorkerProcess(
        0, worker_id, generation, None, None, WorkerState[state], since, recycle_reason
    )


OLD = [worker(0, generation=0), worker(1, generation=0, since=80)]


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        ([worker(0), worker(1)], None),
        ([worker(0)], 1),
        ([worker(0, "LOADING")], 1),
        ([worker(0), worker(1, "DRAINING")], 1),
        ([worker(0), worker(1, recycle_reason="memory")], 1),
        (OLD, 1),
        ([*OLD, worker(1, "LOADING")], None),
        ([OLD[0], worker(1), worker(1, "DRAINING")], None),
        ([OLD[0], worker(1), worker(1, "DRAINING", since=60)], 0),
        ([OLD[0], worker(1), *[worker(1, "DRAINING", since=0)] * 5], None),
        ([worker(1), *[worker(1, "DRAINING")] * 6], 0),
        ([worker(1), *[worker(1, "DRAINING")] * 7], None),
    ],
)
def test_next_to_start(workers, expected):
    assert next_to_start([Backoff(), Backoff()], workers, 1, NOW, DRAIN_WAIT) == expected


def test_worker_that_backs_off_holds_up_no_other():
    backoffs = [Backoff(), Backoff(3, NOW + 1)]
    assert next_to_start(backoffs, [worker(0)], 1, NOW, DRAIN_WAIT) is None
    assert next_to_start(backoffs, OLD, 1, NOW, DRAIN_WAIT) == 0


def test_delays_double_up_to_a_minute():
    delays = [Backoff(failures).delay() for failures in (1, 2, 3, 4, 5, 9, 5000)]
    assert delays == [0, 0.5, 1, 2, 4, 60, 60]

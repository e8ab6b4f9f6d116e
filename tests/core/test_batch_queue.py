"""Which requests make a batch, and how long it waits for more."""

from queue import SimpleQueue
from threading import Event

import pytest

from cortex.config.spec import BatchingSpec
from cortex.core.batch_queue import Batch, BatchQueue, LastBatch, linger_until
from cortex.core.context import RequestContext
from cortex.lib.errors import CallerGone


@pytest.mark.parametrize(
    ("arrivals", "last", "until"),
    [
        # Half a run after the newest arrival.
        ([10.001, 10.002], LastBatch(hash("a"), 10, 0.004, 3), 10.004),
        ([9.9, 9.99], LastBatch(hash("a"), 10, 1.0, 3), 10.005),  # and 5 ms at the most
        ([10.001, 10.002], LastBatch(hash("a"), 10, 0.004, 2), 0),  # all callers are back
        ([10.1, 10.1], LastBatch(hash("a"), 10, 0.004, 3), 0),  # that was long ago
        ([10.001, 10.002], LastBatch(hash("a"), 10, 0.0001, 3), 0),  # a run costs less than a wait
        ([10.001, 10.002], LastBatch(hash("b"), 10, 0.004, 3), 0),
    ],
)
def test_batch_lingers_only_for_callers_that_are_expected_back(arrivals, last, until):
    batch = Batch("a", [RequestContext(since=each) for each in arrivals], len(arrivals))
    assert linger_until(batch, last) == pytest.approx(until)


def test_batches_are_of_one_key_within_the_size_and_oldest_first():
    batches, release = SimpleQueue(), Event()

    def run(batch):
        batches.put("".join(each.id for each in batch.requests))
        release.wait(60)

    queue = BatchQueue(run, 1, BatchingSpec(3, 0.0), one_per_key=True, min_to_linger=9)
    queue.put(RequestContext(id="busy"))
    assert batches.get() == "busy"
    sent = zip("abcdefgh", [1, 2, 1, None, None, 1, 2, 3], [1, 1, 1, 1, 1, 2, 2, 1], strict=True)
    contexts = {}
    for name, key, rows in sent:
        queue.put(contexts.setdefault(name, RequestContext(id=name)), key, rows)
    for name in "eg":
        contexts[name].cancel(CallerGone())
    release.set()
    assert [batches.get() for _ in range(5)] == ["ac", "b", "d", "f", "h"]
    queue.close()

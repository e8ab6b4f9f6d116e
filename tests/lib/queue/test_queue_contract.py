"""What every Queue does."""

import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from cortex.lib.errors import StorageError
from cortex.lib.queue.sqlite import SqliteQueue
from cortex.lib.queue.sqs import SqsQueue
from tests.support.process import PATIENCE

LONG = 600


@pytest.fixture(params=["sqlite", "sqs", "sqs.fifo"])
def connect(request, tmp_path):
    """Each call opens the same queue anew."""
    if request.param == "sqlite":
        return lambda: SqliteQueue(tmp_path / "queue.sqlite")
    request.getfixturevalue("sqs")
    name = uuid.uuid4().hex + request.param.removeprefix("sqs")
    return lambda: SqsQueue(name)


def drained(queue):
    return list(iter(lambda: queue.receive(LONG, 0), None))


def test_messages_outlast_their_sender_and_arrive_as_sent(connect):
    bodies = [b"same", b"same", 'é\n"<&>😀'.encode(), *[b"x" * 100_000] * 3, *[b"y"] * 12]
    connect().send(bodies, {"kind": "ours"})
    messages = drained(queue := connect())
    assert sorted(each.body for each in messages) == sorted(bodies)
    assert all((x.deliveries, x.attributes) == (1, {"kind": "ours"}) for x in messages)
    assert queue.depth() == len({each.id for each in messages}) == len(bodies)
    for each in messages:
        queue.delete(each)
    assert queue.depth() == 0


def test_message_returns_when_its_lease_ends_unless_that_is_renewed(connect):
    (queue := connect()).send([b"a", b"b"])
    renewed, dropped = queue.receive(1, 0), queue.receive(1, 0)
    queue.hide(renewed, LONG)
    again = queue.receive(LONG, min(PATIENCE, 20))
    assert (again.id, again.body, again.deliveries) == (dropped.id, dropped.body, 2)
    assert again.receipt != dropped.receipt
    assert drained(queue) == []


def test_lease_can_be_given_up_and_a_lost_one_is_no_error(connect):
    (queue := connect()).send([b"a"])
    queue.hide(first := queue.receive(LONG, 0), 0)
    queue.delete(queue.receive(LONG, 0))
    queue.hide(first, 0)
    queue.delete(first)
    assert (drained(queue), queue.depth()) == ([], 0)


def test_each_message_goes_to_one_receiver(connect):
    connect().send(bodies := [b"%d" % n for n in range(30)])
    with ThreadPoolExecutor(3) as pool:
        shares = pool.map(drained, [connect() for _ in range(3)])
    assert sorted(each.body for share in shares for each in share) == sorted(bodies)


@pytest.mark.parametrize("body", [b"\0", b"\xff", "\uffff".encode(), b"x" * 250_000], ids=len)
def test_what_it_says_it_carries_arrives_unchanged(connect, body):
    queue = connect()
    assert queue.carries(body) == (len(body) > 3 or isinstance(queue, SqliteQueue))
    assert not queue.carries(b"x" * 5 * 1024**2)
    if queue.carries(body):
        queue.send([body])
        assert queue.receive(LONG, 0).body == body


def test_destroyed_queue_opens_empty(connect):
    (queue := connect()).send([b"a"])
    queue.destroy()
    assert connect().depth() == 0


def test_users_own_queue_is_never_made_or_destroyed(sqs):
    SqsQueue(url := sqs.new_queue()).destroy()
    assert SqsQueue(url).depth() == 0
    with pytest.raises(StorageError, match="there is no such queue at"):
        SqsQueue(url + "-typo")


def test_file_of_a_later_release_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "q")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(StorageError, match=r"has format 2.*upgrade"):
        SqliteQueue(tmp_path / "q")

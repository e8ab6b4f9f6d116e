"""Tests what each kind of `MessageQueue` must do."""

import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from msgspec.structs import replace

from cortex.config.spec import QueueSpec
from cortex.jobs.queues.sqlite import SqliteQueue
from cortex.jobs.queues.sqs import SqsQueue
from cortex.jobs.state.jobs import QueueLocation
from cortex.lib.errors import StorageError
from tests.support.process import TIMEOUT

LONG = 600


@pytest.fixture(params=["sqlite", "sqs", "sqs.fifo"])
def connect(request, tmp_path):
    """Return a function that opens the same queue anew at each call."""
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
    again = queue.receive(LONG, min(TIMEOUT, 20))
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
    assert queue.can_carry(body) == (len(body) > 3 or isinstance(queue, SqliteQueue))
    assert not queue.can_carry(b"x" * 5 * 1024**2)
    if queue.can_carry(body):
        queue.send([body])
        assert queue.receive(LONG, 0).body == body


@pytest.mark.parametrize("kind", ["sqlite", "sqs"])
def test_removed_queue_opens_empty_and_removing_creates_nothing(kind, sqs, tmp_path):
    folder = str(tmp_path / "round")
    location = QueueLocation(QueueSpec(kind, None, False, LONG), "api", folder, tmp_path)
    before = list(sqs.rules.created)
    location.delete()
    assert (sqs.rules.created, list(tmp_path.iterdir())) == (before, [])
    location.open().send([b"a"])
    location.delete()
    location.delete()
    sqs.rules.skip(60)
    assert location.open().depth() == 0


def test_users_own_queue_is_never_made_or_removed(sqs, tmp_path):
    spec = QueueSpec("sqs", sqs.new_queue(), False, LONG)
    QueueLocation(spec, "api", str(tmp_path), tmp_path).delete()
    assert SqsQueue(spec.url).depth() == 0
    with pytest.raises(StorageError, match="there is no such queue at"):
        SqsQueue(spec.url + "-typo")


def test_delayed_messages_count(sqs):
    (queue := SqsQueue(sqs.new_queue(DelaySeconds="900"))).send([b"a"])
    assert (queue.depth(), queue.receive(LONG, 0)) == (1, None)


@pytest.mark.parametrize("suffix", ["", ".fifo"])
def test_message_held_for_twelve_hours_is_replaced_by_one_that_can_be_held(sqs, suffix):
    (queue := SqsQueue(sqs.new_queue(suffix))).send([b"a"], {"kind": "ours"})
    old = queue.receive(LONG, 0)
    sqs.rules.skip(12 * 3600)
    queue.hide(old, LONG)
    queue.hide(old, LONG)
    new = queue.receive(0, 0)
    assert replace(new, receipt=old.receipt) == old
    queue.hide(new, LONG)
    queue.delete(old)
    assert (drained(queue), queue.depth()) == ([], 1)


@pytest.mark.parametrize(
    ("host", "region"),
    [
        ("sqs.eu-west-2.amazonaws.com", "eu-west-2"),
        ("eu-west-2.queue.amazonaws.com", "eu-west-2"),
        ("sqs-fips.us-west-2.amazonaws.com", "us-west-2"),
        ("sqs.us-gov-west-1.amazonaws.com", "us-gov-west-1"),
        ("sqs.cn-north-1.amazonaws.com.cn", "cn-north-1"),
        ("sqs.ap-south-1.api.aws", "ap-south-1"),
        ("vpce-0a1b-2c3d-eu-west-2a.sqs.eu-west-2.vpce.amazonaws.com", "eu-west-2"),
        ("vpce-0a1b-2c3d.sqs-fips.us-west-2.vpce.amazonaws.com", "us-west-2"),
        ("queue.amazonaws.com", "us-east-1"),
        ("sqs.internal.example", "sa-east-1"),
    ],
)
def test_calls_are_signed_for_the_region_in_the_url(sqs, monkeypatch, host, region):
    """The URL only names the queue. Each call goes to the test's own server."""
    monkeypatch.setenv("AWS_REGION", "sa-east-1")
    with pytest.raises(StorageError, match=f"no such queue at {sqs.url}"):
        SqsQueue(f"https://{host}/000000000000/absent")
    assert sqs.rules.region == region


def test_file_of_a_later_release_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "q")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(StorageError, match=r"has format 2.*upgrade"):
        SqliteQueue(tmp_path / "q")

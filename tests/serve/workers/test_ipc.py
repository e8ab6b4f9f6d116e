"""Calls on a channel between two processes, here played by two threads."""

import socket
from queue import SimpleQueue

import pytest

from cortex.lib.errors import HTTPError, SpecError, StartError
from cortex.serve.workers.ipc import Channel, Recycle
from tests.support.process import TIMEOUT


@pytest.fixture
def ends():
    """Two connected channels, each with the queue of the messages that it has received."""
    pairs = [(Channel(end), SimpleQueue()) for end in socket.socketpair()]
    for channel, received in pairs:
        channel.start(received.put)
    yield pairs
    pairs[0][0].socket.shutdown(socket.SHUT_RDWR)
    for channel, _ in pairs:
        channel.close()


def test_messages_sent_during_a_call_arrive_before_its_result(ends):
    (caller, to_caller), (callee, to_callee) = ends

    def double(number):
        callee.send(Recycle("first"))
        return 2 * number

    future = caller.call("double", 21)
    callee.answer(to_callee.get(timeout=TIMEOUT), double)
    assert (future.result(TIMEOUT), to_caller.get_nowait()) == (42, Recycle("first"))


@pytest.mark.parametrize(
    ("raised", "kind", "text"),
    [
        (HTTPError(409, "no version"), HTTPError, "no version"),
        (SpecError("wrong key"), SpecError, "wrong key"),
        (KeyError("bug"), StartError, "the supervisor failed: KeyError"),
    ],
)
def test_error_reaches_the_caller(ends, raised, kind, text):
    (caller, _), (callee, to_callee) = ends

    def fail():
        raise raised

    future = caller.call("fail")
    callee.answer(to_callee.get(timeout=TIMEOUT), fail)
    with pytest.raises(kind, match=text):
        future.result(TIMEOUT)


def test_calls_to_a_process_that_has_ended_do_not_hang():
    ours, theirs = socket.socketpair()
    (channel := Channel(ours)).start(lambda message: None)
    before = channel.call("switch")
    theirs.close()
    channel.close()
    assert (before.result(0), channel.call("switch").result(0)) == (None, None)

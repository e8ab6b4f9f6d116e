import socket

from hypothesis import given
from hypothesis import strategies as st

from cortex.serve.engine import whole_body


@given(st.integers(0, 200), st.lists(st.tuples(st.binary(min_size=1), st.booleans())))
def test_holds_what_came_and_no_more_whatever_was_promised(monkeypatch, promised, pieces):
    monkeypatch.setattr(whole_body, "_MOST_AT_FIRST", 2)
    body, (sender, receiver) = whole_body.WholeBody(promised), socket.socketpair()
    with sender, receiver:
        for piece, is_from_socket in pieces:
            if is_from_socket:
                sender.sendall(piece)
                left = len(piece)
                while left:
                    left -= body.receive(receiver, left)
            else:
                body.append(piece)
    assert body.getfile().getvalue() == b"".join(piece for piece, _ in pieces)

"""What is granian's alone. The tests that use the `engine` fixture cover the rest."""

import json
from collections import Counter

from tests.support import models
from tests.support.server import reply_on

GRANIAN = ("--engine", "Granian")
REQUEST = b"POST /predict HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}"


def test_start_names_the_extra_that_is_missing(obliging, refused, tmp_path):
    hiding = {"sitecustomize.py": "import sys; sys.modules['granian'] = None"}
    env = {"PYTHONPATH": models.write_files(tmp_path / "site", hiding)}
    assert "install cortex-serve[fast]" in refused(obliging(), *GRANIAN, env=env)


def test_what_it_cannot_read_is_refused_or_named(project, serve):
    predictor = "class PythonPredictor:\n  def predict(self, headers): return headers['x-name']"
    spec = "predictor: {path: predictor.py, config: {waitress_ident: mine}}"
    server = serve(project(spec, predictor), *GRANIAN)
    assert 'not acted on under granian: "waitress_ident"' in server.log
    assert server.post(headers={"X-Name": "zoe", "X-Other": "é".encode()}).json() == "zoe"
    response = server.post(headers={"X-Name": "zoé".encode()})
    assert (response.status_code, "must be ASCII" in response.text) == (400, True)
    with server.connect() as connection:
        connection.sendall(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")
        connection.sendall(b"1\r\n1\r\n0\r\nX-Name: late\r\n\r\n")
        assert "trailer" in reply_on(connection).text


def test_kept_connections_come_to_be_shared(obliging, serve):
    server = serve(obliging(), "--workers", 2, *GRANIAN)
    kept, counts = [server.connect() for _ in range(12)], Counter()
    while len(counts) < 2 or min(counts.values()) < 4:
        for connection in kept:
            connection.sendall(REQUEST)
        replies = {connection: reply_on(connection) for connection in kept}
        counts = Counter(json.loads(reply.text)["pid"] for reply in replies.values())
        kept = [server.connect() if reply.will_close else x for x, reply in replies.items()]
    assert counts.total() == 12


def test_recycled_worker_closes_its_idle_connections(obliging, serve):
    server = serve(obliging("limits: {max_worker_requests: 2}"), *GRANIAN)
    first = server.predict({})["pid"]
    reply_on(connection := server.send({}))
    successor = int(server.expect(r"a new worker 0 is serving \(pid (\d+)\)")[1])
    assert connection.recv(1) == b""
    assert server.predict({})["pid"] == successor != first

"""Generators and async predictors."""

import http.client
import json
import select

import pytest

from tests.support import models
from tests.support.process import eventually
from tests.support.scripted_project import ScriptedProject
from tests.support.server import reply_on

pytestmark = pytest.mark.usefixtures("engine")

PLAIN = """
    import fcntl, itertools, threading
    import numpy as np

    class PythonPredictor:
        def __init__(self):
            self.threads, self.events = {threading.get_ident()}, []

        def predict(self, payload):
            self.events.append("began")
            buffer = np.zeros(1, int)
            try:
                for step in itertools.repeat("x" * 1000) if payload == "endless" else payload:
                    self.threads.add(threading.get_ident())
                    if step == "wait":
                        fcntl.flock(open("latch"), fcntl.LOCK_SH)
                    elif step == "raise":
                        raise ValueError("secret")
                    buffer += 1
                    known = {"buffer": buffer, "opaque": object(), "events": self.events}
                    yield known.get(step, len(self.threads) if step == "threads" else step)
            finally:
                self.events.append("ended")
"""
KINDS = {"plain": PLAIN, "async": PLAIN.replace("def predict", "async def predict")}


@pytest.fixture(params=KINDS)
def streaming(request, project, serve):
    def streaming(top=""):
        folder = project(f"predictor: {{path: predictor.py}}\n{top}", KINDS[request.param])
        latch = ScriptedProject(folder)
        request.addfinalizer(latch.__exit__)
        return serve(folder), latch

    return streaming


def begun(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply


def cut_short(connection):
    with pytest.raises(http.client.IncompleteRead) as caught:
        begun(connection).read()
    return caught.value.partial.decode()


def test_forms_and_failures(streaming):
    server, _ = streaming()
    steps = ["buffer", "buffer", "a\n\ndata: b", "threads"]
    lines = ["[1]", "[2]", '"a\\n\\ndata: b"', "1"]
    for accept, kind, layout in [
        ("*/*", "application/x-ndjson", "{}\n"),
        ("application/json", "application/x-ndjson", "{}\n"),
        ("application/jsonl", "application/jsonl", "{}\n"),
        ("Text/Event-Stream, */*;q=0.1", "text/event-stream; charset=utf-8", "data: {}\n\n"),
    ]:
        response = server.post(json=steps, headers={"Accept": accept})
        assert response.headers["Content-Type"] == kind
        assert response.text == "".join(map(layout.format, lines))
    assert ((empty := server.post(json=[])).status_code, empty.text) == (200, "")

    failed = '{"error":"the predictor failed; the server\'s log has the traceback"}'
    assert ((early := server.post(json=["raise"])).status_code, early.text) == (500, failed)
    assert cut_short(server.send(["a", "raise"])) == f'"a"\n{failed}\n'
    events = cut_short(server.send(["a", "raise"], "Accept: text/event-stream\r\n"))
    assert events == f'data: "a"\n\nevent: error\ndata: {failed}\n\n'
    assert "has no JSON form" in cut_short(server.send(["a", "opaque"]))
    server.expect("ValueError: secret")
    server.until('cortex_requests_total{code="500"}', 4)


def test_chunks_go_as_they_come_and_the_stream_keeps_its_thread_through_a_stop(streaming):
    server, latch = streaming()
    reply = begun(server.send(["first", "wait", "last"]))
    assert reply.readline() == b'"first"\n'
    behind = server.send(["events"])
    server.until("cortex_requests_in_flight", 2)
    server.popen.terminate()
    server.until("cortex_workers", 0)
    latch.open_latch()
    assert reply.read() == b'"wait"\n"last"\n'
    assert json.loads(reply_on(behind).text) == ["began", "ended", "began"]
    assert server.wait() == 0


def test_generator_is_closed_when_its_caller_leaves(streaming):
    server, _ = streaming()
    with server.send("endless") as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
    assert server.predict(["events"]) == ["began", "ended", "began"]
    server.until('cortex_requests_total{code="499"}', 1)


def test_timeout_counts_between_chunks(streaming):
    server, latch = streaming("limits: {timeout: 1s}")
    with server.send("endless") as connection, begun(connection) as endless:
        behind = server.send(["a"])
        while not select.select([behind], [], [], 0)[0]:
            assert endless.read(2**16)
        assert reply_on(behind).status == 504  # so a whole timeout has passed
        assert len(endless.read(2**23)) == 2**23
        eventually(lambda: server.post(json=["events"]).status_code == 200)  # as none reads
    assert cut_short(server.send(["a", "wait", "b"])) == (
        '"a"\n{"error":"no further chunk within the time limit (limits.timeout)"}\n'
    )
    latch.open_latch()
    assert server.predict(["events"]) == ["began", "ended"] * 3 + ["began"]


def test_stream_that_outlasts_the_grace_period_says_so(streaming):
    server, _ = streaming("limits: {shutdown_grace: 2s}")
    reply = begun(server.send(["a", "wait"]))
    assert server.stop() == 0
    assert reply.read(4) + reply.readline() == (
        b'"a"\n{"error":"the worker had to stop before it could answer"}\n'
    )


def test_starlette_stream_that_its_caller_has_whole_runs_on_to_its_task(project, serve):
    predictor = """
        import asyncio
        from starlette.background import BackgroundTask
        from starlette.responses import StreamingResponse

        async def chunks():
            yield b"all"
            await asyncio.sleep(0.2)

        class PythonPredictor:
            def predict(self, payload):
                task = BackgroundTask(print, f"task {payload} ran", flush=True)
                return StreamingResponse(chunks(), headers={"content-length": "3"}, background=task)
    """
    server = serve(project("predictor: {path: predictor.py}", predictor))
    for number in range(20):  # Each caller leaves at once, which races with the sending thread.
        with server.send(number) as connection:
            assert reply_on(connection).text == "all"
    for number in range(20):
        server.expect(f"task {number} ran")


def test_async_generator_stays_in_one_task(project, serve):
    predictor = """
        import asyncio, contextvars

        NOTE = contextvars.ContextVar("note")

        class PythonPredictor:
            async def predict(self):
                token, task = NOTE.set("kept"), asyncio.current_task()
                try:
                    asyncio.get_running_loop().call_soon(task.cancel)  # as a timeout does
                    yield 1
                    await asyncio.Event().wait()
                except asyncio.CancelledError:
                    yield [NOTE.get(), task is asyncio.current_task()]
                NOTE.reset(token)
    """
    server = serve(project("predictor: {path: predictor.py}", predictor))
    assert server.post().text == '1\n["kept",true]\n'


ASYNC = """
    import asyncio, functools, sys, threading
    import cortex

    def decorated(function):
        return functools.wraps(function)(lambda *a, **k: function(*a, **k))

    class ONNXPredictor:
        def __init__(self, onnx_client):
            self.client, self.threads = onnx_client, {asyncio.run(self.thread())}
            self.inside, self.most, self.crowded = 0, 0, asyncio.Event()

        async def thread(self):
            return threading.get_ident()

        @decorated
        async def predict(self, payload):
            self.threads.add(await self.thread())
            if payload == "exit":
                sys.exit(1)
            if payload == "refuse":
                asyncio.get_running_loop().call_soon(sys.exit, 1)
                raise cortex.HTTPError(422, "no")
            self.inside += 1
            self.most = max(self.most, self.inside)
            if self.inside == 3:
                self.crowded.set()
            await self.crowded.wait()
            await asyncio.sleep(0)
            self.inside -= 1
            return [self.client.predict(payload)[0][0], self.most, len(self.threads)]

        def post_predict(self):
            self.threads.add(threading.get_ident())
"""


def test_async_calls_share_one_loop_and_are_bounded_by_the_threads(project, serve):
    spec = "predictor: {path: predictor.py, model: m.onnx, threads_per_process: 3}"
    server = serve(project(spec, ASYNC, {"m.onnx": models.times(2)}))
    assert [server.post(json=x).status_code for x in ("exit", "refuse")] == [500, 422]
    replies = list(map(reply_on, [server.send([at]) for at in range(12)]))
    assert [json.loads(x.text) for x in replies] == [[2 * at, 3, 1] for at in range(12)]
    assert server.post(json=["text"]).status_code == 400
    timing = server.post("/predict?debug=true", json=[1]).headers["Server-Timing"]
    assert "model;dur=0.000" not in timing

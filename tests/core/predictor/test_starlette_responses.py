"""Starlette responses that a predictor returns."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

PREDICTOR = """
    import asyncio, itertools
    from starlette.background import BackgroundTask
    from starlette.responses import FileResponse, JSONResponse, Response, StreamingResponse

    def latched():
        yield "first"
        yield open("latch").read()

    async def counting():
        try:
            for count in itertools.count():
                yield f"{count}\\n"
                await asyncio.sleep(0)
        finally:
            print("stream closed", flush=True)

    async def idle():
        yield "first"
        await asyncio.Event().wait()

    def failing(chunks):
        yield from chunks
        raise ValueError("broke")

    def late():
        print("task read", open("latch").read(), flush=True)
        raise ValueError("task broke")

    def file(content):
        with open("out.txt", "w") as out:
            out.write(content)
        return FileResponse("out.txt")

    def cookies():
        response = JSONResponse({"a": 1}, 201, {"Access-Control-Allow-Origin": "https://a.example"})
        response.set_cookie("a", "1")
        response.set_cookie("b", "2")
        return response

    RESPONSES = {
        "cookies": cookies,
        "empty": lambda: Response(status_code=204),
        "header": lambda value: Response("", headers={"x-echo": value}),
        "latched": lambda: StreamingResponse(latched(), headers={"Connection": "keep-alive"}),
        "counting": lambda: StreamingResponse(counting(), media_type="text/event-stream"),
        "idle": lambda: StreamingResponse(idle()),
        "failing": lambda *chunks: StreamingResponse(failing(chunks)),
        "task": lambda: Response("done", background=BackgroundTask(late)),
        "file": file,
        "no file": lambda: FileResponse("absent.txt"),
    }

    class PythonPredictor:
        def predict(self, payload):
            return RESPONSES[payload[0]](*payload[1:])
"""


@pytest.fixture
def folder(project):
    folder = project("- {name: a, kind: RealtimeAPI, predictor: {path: predictor.py}}", PREDICTOR)
    os.mkfifo(folder / "latch")
    return folder


def test_status_headers_and_body_are_the_responses_own(folder, serve, statsd):
    server = serve(folder)
    response = server.post(json=["cookies"])
    assert (response.status_code, response.text) == (201, '{"a":1}')
    assert response.headers["Content-Type"] == "application/json"
    assert response.headers["Access-Control-Allow-Origin"] == "https://a.example"
    assert dict(response.cookies) == {"a": "1", "b": "2"}
    assert server.post(json=["empty"]).status_code == 204
    forged = server.post(json=["header", "a\r\nx-forged: 1"])
    assert (forged.status_code, forged.headers.get("x-forged")) == (500, None)
    assert server.post(json=["no file"]).status_code == 500
    assert statsd.expect("cortex_status_code")[0].endswith("response_code:2XX")


def test_stream_arrives_as_it_is_made_and_outlasts_a_stop(folder, serve, tmp_path):
    server = serve(folder, "--requests-dir", tmp_path / "requests")
    chunks = server.post(json=["latched"], stream=True).iter_content(None)
    assert next(chunks) == b"first"
    assert server.post(json=["empty"]).status_code == 204  # the thread is free
    assert len(os.listdir(tmp_path / "requests")) == 1
    server.popen.terminate()
    server.expect("stopping")
    (folder / "latch").write_text("second")
    assert list(chunks) == [b"second"]
    assert (server.wait(), os.listdir(tmp_path / "requests")) == (0, [])


def test_open_streams_keep_no_one_waiting(folder, serve):
    server = serve(folder)
    streams = [server.post(json=["idle"], stream=True) for _ in range(12)]
    assert [next(each.iter_content(None)) for each in streams] == [b"first"] * 12
    assert server.post(json=["empty"]).status_code == 204


def test_stream_ends_when_its_caller_goes(folder, serve):
    server = serve(folder)
    with server.post(json=["counting"], stream=True) as response:
        assert next(response.iter_lines()) == b"0"
    server.expect("stream closed")


def test_broken_stream_never_passes_for_a_whole_one(folder, serve):
    server = serve(folder)
    assert server.post(json=["failing"]).status_code == 500
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        server.post(json=["failing", "half"])
    server.stop()
    assert server.log.count("ValueError: broke") == 2


def test_background_task_follows_the_reply_and_outlasts_a_stop(folder, serve):
    server = serve(folder)
    assert server.post(json=["task"]).text == "done"
    server.popen.terminate()
    server.expect("stopping")
    (folder / "latch").write_text("this")
    assert server.wait() == 0
    assert "task read this" in server.log
    assert "ValueError: task broke" in server.log


def test_reused_file_does_not_cross_answers(folder, serve):
    server = serve(folder)
    contents = [str(number) * 100_000 for number in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda text: server.post(json=["file", text]).text == text, contents))

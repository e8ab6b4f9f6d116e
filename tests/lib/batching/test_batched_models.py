"""Batching at the client: each caller gets what it would get alone."""

import json
import re

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from tests.support import models
from tests.support.crowd import after_slow, ask_together, count_batched, repeat_until, slow
from tests.support.server import Server, reply_on
from tests.support.statsd import StatsdSink
from tests.support.tf_serving import Model, Refusal, info

BARE = "{name: m, predictor: {model: m.onnx}}"
ROWS = [np.arange(n * 2).reshape(n, 2) + at for at, n in enumerate([1, 3, 2] * 4)]
DISTINCT = [{"x": rows.tolist()} for rows in ROWS]
OFF = 'WARNING.*batching is off for "m", version 1: the output "y" '


def alone(model, payloads):
    session = onnxruntime.InferenceSession(model)
    runs = (session.run(None, {"x": np.float32(each["x"])}) for each in payloads)
    return [(200, {"y": pytest.approx(y, rel=1e-5, abs=1e-6)}) for (y,) in runs]


def checked_round(server, payloads, expected):
    def step():
        assert ask_together(server, payloads) == expected

    return step


def lookup():
    """y = 2x, and a letter for each cell. A cell beyond the alphabet fails the run."""
    nodes = [
        helper.make_node("Add", ["z", "z"], ["y"]),
        helper.make_node("Cast", ["z"], ["place"], to=7),
        helper.make_node("Gather", ["letters", "place"], ["letter"]),
    ]
    outputs = [models.tensor("y"), models.tensor("letter", 8)]
    return slow(nodes, outputs, letters=np.array(list("abcdefghij"), object))


def looked_up(rows):
    if np.max(rows) > 9:
        return None
    letters = [["abcdefghij"[cell] for cell in row] for row in rows]
    return {"y": (2 * np.array(rows)).tolist(), "letter": letters}


@pytest.fixture(scope="module")
def batching_server(tmp_path_factory, engine):
    """It batches rows of each of three widths."""
    files = {"cortex.yaml": BARE, "m.onnx": lookup()}
    folder = models.write_files(tmp_path_factory.mktemp("lookup"), files)
    with (
        StatsdSink() as sink,
        Server([folder, "--port", "0", "--statsd", sink.address], {}) as server,
    ):
        server.ready()
        for width in (1, 2, 3):
            payloads = [{"x": [[cell] * width]} for cell in range(10)]
            repeat_until(
                lambda width=width: f'on for "m", version 1, with "x" [n, {width}]' in server.log,
                lambda payloads=payloads: ask_together(server, payloads),
            )
        yield server


CELLS = st.integers(0, 9) | st.sampled_from([*range(10), 99])
REQUESTS = st.integers(1, 3).flatmap(
    lambda width: st.lists(st.lists(CELLS, min_size=width, max_size=width), min_size=1, max_size=5)
)


def test_any_mix_gets_what_each_would_get_alone(batching_server):
    before = count_batched(batching_server)

    @settings(max_examples=60)
    @given(st.lists(REQUESTS, min_size=8, max_size=24))
    def holds(mix):
        replies = ask_together(batching_server, [{"x": rows} for rows in mix])
        answers = [answer if status == 200 else None for status, answer in replies]
        assert answers == list(map(looked_up, mix))

    holds()
    assert count_batched(batching_server) > before
    assert "WARNING" not in batching_server.log


def test_each_keeps_its_own_id_and_debug_lines(batching_server):
    server, before = batching_server, count_batched(batching_server)

    def step():
        sent = [server.send({"x": [[at]]}, f"X-Request-Id: r{at}\r\n") for at in range(10)]
        debug = server.post("/predict?debug=true", json={"x": [[7]]})
        if "Server-Timing" in debug.headers:  # or it was beyond the rate limit
            server.expect(rf"\[{debug.headers['X-Request-Id']}\] model input: .*\[1, 1\] \[+7.0\]")
        for at, reply in enumerate(map(reply_on, sent)):
            assert reply.headers["X-Request-Id"] == f"r{at}"
            assert json.loads(reply.text) == looked_up([[at]])

    repeat_until(lambda: count_batched(server) > before, step)


def test_lone_caller_is_never_batched_or_tried(project, serve):
    server = serve(project(BARE, files={"m.onnx": after_slow("Neg")}))
    for at in range(40):
        assert server.predict({"x": [[at]]}) == {"y": [[-at]]}
    assert (server.metrics()["cortex_batch_size_count"], "batching" in server.log) == (0, False)


@pytest.mark.parametrize(
    ("model", "payloads", "reason"),
    [
        (after_slow("Softmax", axis=0), DISTINCT, "differs"),
        (after_slow("Softmax", axis=0), [{"x": [[1, 2]]}] * 12, "differs"),
        (after_slow("ReduceSum", "a", constants={"a": np.int64([0])}), DISTINCT, "has no row"),
        (after_slow("ReduceSum", keepdims=0), DISTINCT, "has no row"),
    ],
    ids=["softmax", "softmax of one row", "sum of rows", "sum of all"],
)
def test_model_that_mixes_rows_is_found_out(project, serve, model, payloads, reason):
    server = serve(project(BARE, files={"m.onnx": model}))
    step = checked_round(server, payloads, alone(model, payloads))
    repeat_until(lambda: "batching is" in server.log, step)
    step()
    server.expect(OFF + reason)
    assert server.metrics()["cortex_batch_size_count"] == 0


def test_traffic_that_is_all_alike_is_tried_with_altered_copies(project, serve):
    """Less the mean of the rows, which equal rows could not show."""
    nodes = [
        helper.make_node("ReduceMean", ["z", "a"], ["mean"]),
        helper.make_node("Sub", ["z", "mean"], ["y"]),
    ]
    model, payloads = slow(nodes, [models.tensor("y")], a=np.int64([0])), [{"x": [[1, 2]]}] * 12
    server = serve(project(BARE, files={"m.onnx": model}))
    step = checked_round(server, payloads, [(200, {"y": [[0, 0]]})] * 12)
    repeat_until(lambda: "batching is" in server.log, step)
    server.expect(OFF + "differs")


def test_later_sample_turns_it_off(project, serve):
    """Rows affect each other only once a value is over 100."""
    nodes = [
        helper.make_node("ReduceMax", ["z"], ["top"]),
        helper.make_node("Max", ["top", "floor"], ["scale"]),
        helper.make_node("Div", ["z", "scale"], ["y"]),
    ]
    model = slow(nodes, [models.tensor("y")], floor=np.float32(100))
    server = serve(project(BARE, files={"m.onnx": model}))
    step = checked_round(server, DISTINCT, alone(model, DISTINCT))
    repeat_until(lambda: count_batched(server), step)
    large = [{"x": [[1, 200 + at]]} for at in range(12)]
    repeat_until(lambda: "WARNING" in server.log, lambda: ask_together(server, large))
    server.expect(OFF + "differs")
    checked_round(server, large, alone(model, large))()


def test_model_that_gains_nothing_runs_alone(project, serve, tf_serving):
    def run(x):
        sum(range(4000 * len(x) ** 2))
        return {"y": x}

    tf_serving.start({"m": {1: Model(run)}})
    server = serve(
        project(f"{{name: m, predictor: {{tf_serving: {{address: '{tf_serving.address}'}}}}}}")
    )
    payloads = [{"x": [at] * 7} for at in range(4)]
    repeat_until(lambda: "batching is" in server.log, lambda: ask_together(server, payloads))
    assert "it would save too little" in server.log


@pytest.mark.parametrize(
    ("batching", "shape", "logged"),
    [
        ("auto", [1, 2], 'the input "x" has no open first axis'),
        ("Off", ["N", 2], ""),
    ],
)
def test_not_batched(project, serve, batching, shape, logged):
    node, inputs = helper.make_node("Neg", ["z"], ["y"]), [models.tensor("x", shape=shape)]
    folder = project(BARE, files={"m.onnx": slow([node], [models.tensor("y")], inputs)})
    server = serve(folder, "--batching", batching)
    for _ in range(10):
        replies = ask_together(server, [{"x": [[at, 1]]} for at in range(12)])
        assert replies == [(200, {"y": [[-at, -1]]}) for at in range(12)]
    assert (count_batched(server), logged in server.log) == (0, True)


PREDICTOR = """
    class {kind}Predictor:
        def __init__(self, {client}):
            self.client = {client}

        def predict(self, payload):
            return self.client.predict(payload["x"])[{output!r}]
"""


def test_ordinary_predictor_with_threads_is_batched_within_the_size(project, serve):
    spec = "predictor: {path: predictor.py, model: m.onnx}\nbatching: {max_batch_size: 4}"
    predictor = PREDICTOR.format(kind="ONNX", client="onnx_client", output=0)
    folder = project(spec, predictor, {"m.onnx": after_slow("Neg")})
    assert "no batching: it needs several calls at a time" in serve(folder).log
    server = serve(folder, "--threads", 8)
    step = checked_round(server, DISTINCT, [(200, (-rows).tolist()) for rows in ROWS])
    repeat_until(lambda: count_batched(server) > 20, step)
    metrics = server.metrics()
    assert metrics['cortex_batch_size_bucket{le="4.0"}'] == metrics["cortex_batch_size_count"]


def test_one_call_may_use_two_models_at_once(project, serve):
    predictor = """
        import asyncio

        class ONNXPredictor:
            def __init__(self, onnx_client):
                self.predict_with = onnx_client.predict

            async def predict(self, payload):
                calls = [asyncio.to_thread(self.predict_with, [[payload] * 999], x) for x in "ab"]
                return [outputs[0][0, 0] for outputs in await asyncio.gather(*calls)]
    """
    paths = "[{name: a, path: a.onnx}, {name: b, path: b.onnx}]"
    files = {"a.onnx": after_slow("Abs"), "b.onnx": after_slow("Neg")}
    spec = f"predictor: {{path: predictor.py, models: {{paths: {paths}}}}}"
    server = serve(project(spec, predictor, files), "--threads", 8)
    step = checked_round(server, range(1, 17), [(200, [at, -at]) for at in range(1, 17)])
    repeat_until(lambda: count_batched(server) > 300, step)


def test_tf_serving_gets_batches_and_a_bad_request_fails_alone(project, serve, tf_serving):
    failed = []

    def run(x):
        if x.min() < 0:
            failed.append(len(x))
            raise Refusal("INVALID_ARGUMENT", "negative")
        return {"y": 2 * x}

    tf_serving.start({"m": {1: Model(run, {"x": info()})}})
    spec = f"""
        name: m
        predictor: {{path: predictor.py, tf_serving: {{address: '{tf_serving.address}'}}}}
        batching: {{max_batch_size: 3, max_wait: 100ms}}
    """
    predictor = PREDICTOR.format(kind="TensorFlow", client="tensorflow_client", output="y")
    server = serve(project(spec, predictor), "--threads", 4)

    def step():
        replies = ask_together(server, [{"x": [x]} for x in (1, -1, 2)])
        assert (replies[0], replies[1][0], replies[2]) == ((200, [2]), 400, (200, [4]))

    repeat_until(lambda: 3 in failed, step)
    lone = server.post("/predict?debug=true", json={"x": [3]})
    assert lone.json() == [6]
    assert float(re.search(r"queue;dur=([\d.]+)", lone.headers["Server-Timing"])[1]) >= 100

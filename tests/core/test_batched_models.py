"""Batching at the client: each caller gets what it would get alone."""

import json
import pickle
import re

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from tests.support import models
from tests.support.concurrent_requests import (
    after_slow,
    ask_together,
    count_batched,
    repeat_until,
    slow,
)
from tests.support.server import Server, reply_on
from tests.support.statsd import StatsdSink
from tests.support.tf_servables import StatusError
from tests.support.tf_serving import Model, info

NO_CODE = "{name: m, predictor: {model: m.onnx}}"
ROWS = [np.arange(n * 2).reshape(n, 2) + at for at, n in enumerate([1, 3, 2] * 4)]
DISTINCT = [{"x": rows.tolist()} for rows in ROWS]
OFF = 'batching is off for "m", version 1: '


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
    files = {"cortex.yaml": NO_CODE, "m.onnx": lookup()}
    folder = models.write_files(tmp_path_factory.mktemp("lookup"), files)
    with (
        StatsdSink() as sink,
        Server([folder, "--port", "0", "--statsd", sink.address], {}) as server,
    ):
        server.ready()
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


def test_single_caller_is_never_batched(project, serve):
    server = serve(project(NO_CODE, files={"m.onnx": after_slow("Neg")}))
    for at in range(40):
        assert server.predict({"x": [[at]]}) == {"y": [[-at]]}
    assert (server.metrics()["cortex_batch_size_count"], "batching" in server.log) == (0, False)


def test_a_small_model_is_batched_too(project, serve, engine):
    folder = project(NO_CODE, files={"m.onnx": models.times(2)})
    server, payloads = serve(folder), [{"x": [at]} for at in range(12)]
    step = checked_round(server, payloads, alone(folder / "m.onnx", payloads))
    repeat_until(lambda: count_batched(server), step)


def test_a_rare_branch_on_the_whole_input_does_not_reach_other_callers(project, serve):
    """The model starts with `if x.max() > 10: x /= 255`, and one caller's values are unscaled."""

    def branch(node):
        return helper.make_graph([node], node.output[0], [], [models.tensor(node.output[0])])

    scaled = branch(helper.make_node("Div", ["z", "full"], ["scaled"]))
    same = branch(helper.make_node("Identity", ["z"], ["same"]))
    nodes = [
        helper.make_node("ReduceMax", ["z"], ["top"], keepdims=0, name="max"),
        helper.make_node("Greater", ["top", "ten"], ["is_raw"]),
        helper.make_node("If", ["is_raw"], ["y"], then_branch=scaled, else_branch=same),
    ]
    model = slow(nodes, [models.tensor("y")], ten=np.float32(10), full=np.float32(255))
    server = serve(project(NO_CODE, files={"m.onnx": model}))
    assert OFF + 'the operator "ReduceMax" (node "max") is not known to keep rows' in server.log
    ordinary = [{"x": [[at / 16, 1]]} for at in range(16)]
    for payloads in [ordinary] * 5 + [[*ordinary[:8], {"x": [[200, 255]]}, *ordinary[8:]]] * 5:
        assert ask_together(server, payloads) == alone(model, payloads)
    assert (count_batched(server), server.log.count("batching is")) == (0, 1)


def pickled_pipeline(first_step):
    table = pd.DataFrame({"a": [0.0, 1, 2, 4], "b": [1.0, 0, 5, 3]})
    pipeline = make_pipeline(first_step, SimpleImputer(), Ridge()).fit(table, table.a + table.b)
    files = {"cortex.yaml": NO_CODE.replace("m.onnx", "m.pkl"), "m.pkl": pickle.dumps(pipeline)}
    return pipeline, files


@pytest.mark.parametrize("function", [pd.DataFrame.ffill, np.abs])
def test_a_gap_is_never_filled_from_another_callers_row(tmp_path, serve, function):
    pipeline, files = pickled_pipeline(FunctionTransformer(function))
    files["cortex.yaml"] = files["cortex.yaml"].replace("}}", ", missing_values: nan}}")
    server = serve(models.write_files(tmp_path, files), "--allow-pickle")
    rows = [{"a": None if at % 4 == 3 else 10.0 * at, "b": 1.0} for at in range(16)]
    answers = [pipeline.predict(pd.DataFrame([row], dtype=float)) for row in rows]
    expected = [(200, {"prediction": pytest.approx(answer)}) for answer in answers]
    step = checked_round(server, [{k: [v] for k, v in row.items()} for row in rows], expected)
    if function is np.abs:
        repeat_until(lambda: count_batched(server), step)
        return
    for _ in range(5):
        step()
    assert OFF + 'the step "FunctionTransformer" calls "ffill"' in server.log
    assert count_batched(server) == 0


def test_batching_on_batches_a_model_that_cannot_be_proved(project, serve):
    model = after_slow("CumSum", "across")
    folder = project(NO_CODE, files={"m.onnx": model})
    server = serve(folder, "--batching", "on")
    step = checked_round(server, DISTINCT, alone(model, DISTINCT))
    repeat_until(lambda: count_batched(server), step)
    assert "batching is off" not in server.log


def test_batching_on_stops_if_the_output_has_no_rows(project, serve):
    model = after_slow("ReduceSum", keepdims=0)
    server = serve(project(NO_CODE, files={"m.onnx": model}), "--batching", "on")
    step = checked_round(server, DISTINCT, alone(model, DISTINCT))
    repeat_until(lambda: OFF in server.log, step)
    assert OFF + 'the output "y" has no row for each row of input' in server.log


def test_batching_on_does_not_take_an_axis_of_targets_for_the_rows_of_two_requests(project, serve):
    nodes = [
        helper.make_node("Unsqueeze", ["z", "first"], ["a"]),
        helper.make_node("Neg", ["a"], ["b"]),
        helper.make_node("Concat", ["a", "b"], ["y"], axis=0),
    ]
    model = slow(nodes, [models.tensor("y", shape=[2, "N", "W"])], first=np.int64([0]))
    spec = NO_CODE[:-1] + ", batching: {max_batch_size: 2, max_wait: 60s}}"
    server = serve(project(spec, files={"m.onnx": model}))
    payloads = [{"x": [[1, 2]]}, {"x": [[3, 4]]}]
    assert ask_together(server, payloads) == alone(model, payloads)
    server.expect(OFF + 'the output "y" has no row')


def test_tf_serving_is_not_batched_unless_its_owner_says_so(project, serve, tf_serving):
    tf_serving.start({"m": {1: Model(lambda x: {"y": x - x.mean()}, {"x": info()})}})
    server = serve(
        project(f"{{name: m, predictor: {{tf_serving: {{address: '{tf_serving.address}'}}}}}}")
    )
    for _ in range(5):
        assert ask_together(server, [{"x": [at]} for at in range(12)]) == [(200, {"y": [0]})] * 12
    assert OFF + "TensorFlow's operators are not known" in server.log


@pytest.mark.parametrize(
    ("batching", "shape", "logged"),
    [
        ("on", [1, 2], 'the input "x" has no open first axis'),
        ("Off", ["N", 2], ""),
    ],
)
def test_not_batched(project, serve, batching, shape, logged):
    node, inputs = helper.make_node("Neg", ["z"], ["y"]), [models.tensor("x", shape=shape)]
    folder = project(NO_CODE, files={"m.onnx": slow([node], [models.tensor("y")], inputs)})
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
            raise StatusError("INVALID_ARGUMENT", "negative")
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
    single = server.post("/predict?debug=true", json={"x": [3]})
    assert single.json() == [6]
    assert float(re.search(r"queue;dur=([\d.]+)", single.headers["Server-Timing"])[1]) >= 100

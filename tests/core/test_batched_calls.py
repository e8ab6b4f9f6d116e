"""A predictor's own batches: `predict_batch`, and Cortex's `server_side_batching`."""

import json

import pytest

from tests.support import models
from tests.support.concurrent_requests import ask_together
from tests.support.scripted_project import ScriptedProject
from tests.support.server import reply_on

PREDICTOR = """
    import fcntl, os

    class PythonPredictor:
        def predict_batch(self, payloads, headers):
            numbers = [each.pop("n") for each in payloads]
            os.write(1, f"given {sorted(numbers)}\\n".encode())
            if 0 in numbers:
                fcntl.flock(open("latch"), fcntl.LOCK_SH)
            if min(numbers) < 0:
                raise ValueError("negative")
            if 8 in numbers:
                return "ab"[: len(numbers)]
            return [[2 * n, each.get("x-mark")] for n, each in zip(numbers, headers) if n != 9]
"""
OURS = "predictor: {path: predictor.py}\nbatching: {max_batch_size: 3, max_wait: 60s}"
CORTEX = """
    - name: a
      kind: RealtimeAPI
      predictor:
        type: python
        path: predictor.py
        threads_per_process: 3
        server_side_batching: {max_batch_size: 3, batch_interval: 1m30s}
"""
FORMS = {
    "predict_batch": (OURS, PREDICTOR),
    "server_side_batching": (
        CORTEX,
        PREDICTOR.replace("predict_batch(self, payloads", "predict(self, payload").replace(
            "in payloads", "in payload"
        ),
    ),
}


def ask(server, *numbers):
    return ask_together(server, [{"n": n} for n in numbers])


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("form", FORMS)
def test_only_the_bad_request_fails(project, serve, form):
    server = serve(project(*FORMS[form]))
    first, second, third = ask(server, 1, -1, 2)
    assert (first, second[0], third) == ((200, [2, None]), 500, (200, [4, None]))
    server.expect(r"(?s)given \[-1, 1, 2\].*ValueError: negative")
    following = [server.send({"n": n}, f"X-Mark: m{n}\r\n") for n in (3, 4, 5)]
    assert [json.loads(reply_on(x).text) for x in following] == [
        [2 * n, f"m{n}"] for n in (3, 4, 5)
    ]
    assert server.log.count("ERROR") == 1


def test_wrong_count_or_type_is_an_error(project, serve):
    server = serve(project(OURS, PREDICTOR))
    good, short, text = ask(server, 1, 9, 8)
    assert (good, short[0], text[0]) == ((200, [2, None]), 500, 500)
    assert "it was given 1 and returned a list of 0" in short[1]
    assert "returned a value of type str" in text[1]
    server.expect(r"(?s)a batch of 3 failed.*given \[1\]")
    assert server.log.count("given [") == 4  # and no half


def test_list_of_outputs_is_not_taken_for_a_list_of_results(project, serve):
    predictor = """
        class ONNXPredictor:
            def __init__(self, onnx_client):
                self.client = onnx_client

            def predict_batch(self, payloads):
                return self.client.predict({"a": payloads, "b": payloads})
    """
    spec = OURS.replace("py}", "py, model: m.onnx}").replace("size: 3", "size: 2")
    model = models.echo(*(models.tensor(name, shape=["N"]) for name in "ab"))
    replies = ask_together(serve(project(spec, predictor, {"m.onnx": model})), [1, 2])
    assert [(status, "list of outputs" in text) for status, text in replies] == [(500, True)] * 2


def test_single_request_goes_at_once_and_those_that_wait_go_together(project, serve):
    folder = project("predictor: {path: predictor.py}", PREDICTOR)
    with ScriptedProject(folder) as latch:
        server = serve(folder)
        first = server.send({"n": 0})
        server.expect(r"given \[0\]")
        unreadable = server.post(data="{", headers={"Content-Type": "application/json"})
        assert unreadable.status_code == 400
        waiting = [server.send({"n": n}) for n in range(10, 50)]
        server.until("cortex_queue_depth", 40)
        latch.open_latch()
        answers = [json.loads(reply_on(x).text)[0] for x in (first, *waiting)]
    assert answers == [0, *range(20, 100, 2)]
    metrics = server.metrics()
    assert (metrics["cortex_batch_size_sum"], metrics["cortex_batch_size_count"] < 10) == (41, True)
    assert metrics['cortex_batch_size_bucket{le="32.0"}'] == metrics["cortex_batch_size_count"]


def test_batch_runs_when_the_wait_is_over(project, serve):
    server = serve(project(OURS.replace("60s", "10ms"), PREDICTOR))
    assert server.predict({"n": 1}) == [2, None]


@pytest.mark.parametrize(
    ("arguments", "top", "answer"),
    [
        ("payloads", "", "batch"),
        ("payloads", "batching: off", "one"),
        ("rows, size=8", "", "one"),
    ],
)
def test_choice_between_the_two_methods(project, serve, arguments, top, answer):
    predictor = f"""
        class PythonPredictor:
            def predict(self, payload): return "one"
            def predict_batch(self, {arguments}): return ["batch"]
    """
    assert (
        serve(project(f"predictor: {{path: predictor.py}}\n{top}", predictor)).predict(1) == answer
    )


def test_half_that_succeeds_is_answered_while_the_other_still_runs(scripted, serve):
    project = scripted("batching: {max_batch_size: 2, max_wait: 60s}")
    project.edit(
        "    def predict(self",
        "    def predict_batch(self, payloads):\n"
        "        (payload,) = payloads\n"
        "        return [self.predict(payload)]\n"
        "    def predict(self",
    )
    server = serve(project)
    first = server.send({})
    server.until("cortex_queue_depth", 1)
    second = server.send({"wait": 1})
    assert reply_on(first).status == 200
    project.open_latch()
    assert reply_on(second).status == 200

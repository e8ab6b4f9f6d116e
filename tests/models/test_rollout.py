"""Shadows and canaries."""

import json
import os
import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from cortex.config.spec import RolloutSpec
from cortex.models.rollout import compare
from tests.support.process import eventually
from tests.support.publishing import (
    ADMIN,
    WITH_ADMIN,
    inside,
    publish,
    spec,
    traffic,
    version,
)
from tests.support.server import reply_on

COUNTING = """
    import numpy as np

    class ONNXPredictor:
        def __init__(self, onnx_client):
            self.client, self.calls, self.reused = onnx_client, 0, np.float32([0])

        def predict(self, payload):
            self.calls += 1
            self.reused[0] = 1
            y = self.client.predict(self.reused)[0]
            self.reused[0] = 0
            if payload == "wait":
                print("waiting", flush=True)
                open("latch").read()
            return [y[0], self.calls]
"""


def rolling(project, keys, predictor=None, top=""):
    code = "path: predictor.py" if predictor else ""
    text = spec(top=f"rollout: {{{keys}}}\n{top}", predictor=code)
    return project(text, predictor, inside("m/1", version(2)))


def decide(server, word, name="m", headers=ADMIN):
    return server.post(f"/admin/models/{name}/{word}", headers=headers)


def test_shadow_rejects_and_promotes_for_all_workers_and_for_good(project, serve):
    folder = rolling(project, "mode: shadow, share: 1, min_requests: 20, tolerance: 0.1")
    server = serve(folder, "--workers", 2)
    with traffic(server, [1]) as seen:
        publish(folder / "m/2", version(2.5))
        assert "it agreed on 0 of" in server.error_of("2")
    assert seen == {(200, "1", '{"y":[2.0]}')}
    report = server.model()["rollout"]
    facts = [report[key] for key in ("state", "against", "agreement", "largest_difference")]
    assert facts == ["rejected", "1", 0, 0.5]
    assert report["candidate"]["latency_ms"] > 0 < report["current"]["latency_ms"]
    server.stop()

    publish(folder / "m/3", version(2.0625))
    server = serve(folder, "--workers", 2)
    server.until_states({"1": "serving", "2": "rejected", "3": "shadow"})
    with traffic(server, [1]):
        server.until_states({"2": "rejected", "3": "serving"})
    server.until("cortex_models_in_memory", 2)
    assert {server.predict([1])["y"][0] for _ in range(6)} == {2.0625}
    server.stop()
    assert serve(folder).predict([1]) == {"y": [2.0625]}


def test_record_is_of_one_path_and_outlasts_a_copy(project, serve):
    folder = rolling(project, "mode: shadow")
    server = serve(folder)
    publish(folder / "m/2", version(9))
    server.until_states({"1": "serving", "2": "shadow"})
    server.stop()
    shutil.copytree((folder / "m").rename(folder / "other"), folder / "m")
    server = serve(folder)
    server.until_states({"1": "serving", "2": "shadow"})
    server.stop()
    project(spec("path: other", "rollout: {mode: shadow}"))
    assert serve(folder).predict([1]) == {"y": [9]}


@pytest.mark.parametrize("fault", ["yield 1; raise ValueError", "time.sleep(0.3); yield 1"])
def test_broken_streams_and_timeouts_count_against_a_canary(project, serve, fault):
    predictor = f"""
        import time

        class PythonPredictor:
            def __init__(self, model_path):
                self.is_new = model_path.endswith("2")

            def predict(self):
                if self.is_new:
                    {fault}
    """
    top = "rollout: {mode: canary, share: 1, min_requests: 2}\nlimits: {timeout: 200ms}"
    folder = project(spec(top=top, predictor="path: predictor.py"), predictor, {"m/1/w": ""})
    server = serve(folder)
    publish(folder / "m/2", {"w": ""})
    server.until_states({"1": "serving", "2": "canary"})
    with traffic(server, None, callers=1):
        assert "rollout.max_error_rate" in server.error_of("2")


def test_shadow_waits_for_spare_capacity_and_runs_no_user_code(project, serve):
    folder = rolling(project, "mode: shadow, share: 1", COUNTING)
    os.mkfifo(folder / "latch")
    server = serve(folder)
    publish(folder / "m/2", version(3))
    server.until_states({"1": "serving", "2": "shadow"})
    with server.send("wait") as connection:
        server.expect("waiting\n")
        server.polls(10)
        assert server.model()["rollout"]["compared"] == 0
        (folder / "latch").write_text("")
        assert reply_on(connection).text == "[2.0,1]"
    server.until('cortex_rollout_compared{model="m"}', 1)
    assert server.model()["rollout"]["largest_difference"] == 1
    assert server.predict("now") == [2, 2]


@pytest.mark.usefixtures("engine")
def test_canary_gets_its_share_until_the_administrator_decides(project, serve):
    folder = rolling(project, "mode: canary, share: 0.5, min_requests: 1, automatic: false")
    server = serve(folder, env=WITH_ADMIN)
    assert decide(server, "promote").status_code == 409
    publish(folder / "m/2", version(3))
    with traffic(server, [1]) as seen:
        eventually(lambda: len(seen) > 1 and server.model()["rollout"]["compared"] > 5)
    assert seen == {(200, "1", '{"y":[2.0]}'), (200, "2", '{"y":[3.0]}')}
    assert {server.predict([1], "/predict?version=1")["y"][0] for _ in range(12)} == {2}
    refusals = decide(server, "reject", headers={}), decide(server, "reject", "other")
    assert [each.status_code for each in refusals] == [401, 404]
    for path in ("//admin", "/%2Fadmin", "/%61dmin"):
        with server.connect() as connection:
            connection.sendall(f"POST {path}/models/m/reject HTTP/1.1\r\n\r\n".encode())
            assert reply_on(connection).status in (401, 404)

    assert decide(server, "reject").json()["rollout"]["state"] == "rejected"
    assert {server.predict([1])["y"][0] for _ in range(12)} == {2}
    assert decide(server, "promote").status_code == 200
    server.until_states({"2": "serving"})
    assert server.predict([1]) == {"y": [3]}


PYTHON = """
    class PythonPredictor:
        def __init__(self, model_path):
            self.divisor = int(open(model_path + "/w").read())

        def predict(self, payload):
            if self.divisor < 0:
                __import__("os")._exit(9)
            return payload / self.divisor
"""


def test_python_canary_is_judged_by_its_errors(project, serve, refused):
    def written(mode):
        top = f"rollout: {{mode: {mode}, share: 0.5, min_requests: 20}}"
        return project(spec(top=top, predictor="path: predictor.py"), PYTHON, {"m/1/w": "1"})

    assert 'use "canary"' in refused(written("shadow"))
    server = serve(folder := written("canary"))
    with traffic(server, 8):
        publish(folder / "m/2", {"w": "0"})
        assert "rollout.max_error_rate" in server.error_of("2")
        publish(folder / "m/3", {"w": "2"})
        server.until_states({"2": "rejected", "3": "serving"})
    assert server.predict(8) == 4
    with traffic(server, 8, callers=1):
        publish(folder / "m/4", {"w": "-1"})
        server.expect("is rejected: two workers ended during its rollout")


def test_replicas_that_share_their_records_share_a_verdict(bucket, project, serve, refused):
    folder = rolling(project, "mode: shadow", top=f"metadata_root: {bucket.url}/meta")
    first, second = serve(folder, env=WITH_ADMIN), serve(folder)
    publish(folder / "m/2", version(3))
    for server in (first, second):
        server.until_states({"1": "serving", "2": "shadow"})
    assert decide(second, "promote").status_code == 403
    decide(first, "promote")
    second.until_states({"2": "serving"})
    first.stop(), second.stop()

    record = json.loads(bucket.objects("meta/")["meta/rollouts/m.json"])
    assert (record["format"], record["rulings"][0]["version"]) == (1, "2")
    bucket.put("meta/rollouts/m.json", json.dumps(record | {"format": 2}).encode())
    assert "its format is 2, and this release reads 1" in refused(folder)


SETTINGS = RolloutSpec("shadow", 1, 100, 0.99, 0.01, None, 1e-5, "auto", True)


@pytest.mark.parametrize(
    ("old", "new", "options", "agrees", "largest"),
    [
        ([1.0, 2.0], [1.0, 2.000001], {}, True, 1e-6),
        ([1.0, 2.0], [2.0, 4.0], {}, False, 2),
        ([1.0, 2.0], [2.0, 4.0], {"compare": "classes"}, True, 2),
        ([1.0, 2.0], [1.0, 2.5], {"tolerance": 0.5}, True, 0.5),
        ([[0.2, 0.8]], [[0.4, 0.6]], {}, True, 0.2),
        ([[0.2, 0.8]], [[0.4, 0.6]], {"compare": "values"}, False, 0.2),
        ([[0.2, 0.8], [0.4, 0.6]], [[0.2, 0.8], [0.6, 0.4]], {}, False, 0.2),
        ([1.0, 2.0], [1.0, np.nan], {"compare": "classes"}, False, 0),
        ([np.nan, np.inf], [np.nan, np.inf], {}, True, 0),
        ([2**60], [2**60 + 1], {}, False, 0),
        (["a"], ["b"], {}, False, 0),
        ([1.0], [1.0, 1.0], {}, False, 0),
    ],
)
def test_agreement(old, new, options, agrees, largest):
    found = compare({"y": np.array(old)}, {"y": np.array(new)}, replace(SETTINGS, **options))
    assert found == (agrees, pytest.approx(largest))


def test_maps_are_compared_by_their_keys():
    old = {"p": [{"a": 0.9, "b": 0.1}]}
    assert compare(old, {"p": [{"b": 0.2, "a": 0.8}], "new": 1}, SETTINGS)[0]
    assert not compare(old, {"p": [{"b": 0.9, "a": 0.1}]}, SETTINGS)[0]
    assert not compare(old, {"p": [{"a": 0.9, "c": 0.1}]}, SETTINGS)[0]
    assert not compare(old, {}, SETTINGS)[0]

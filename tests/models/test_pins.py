"""`cortex models`: rolling back and pinning on running servers."""

import json
import os
import shutil
import signal
import subprocess

from tests.support.process import TIMEOUT, eventually
from tests.support.publishing import (
    ADMIN,
    WITH_ADMIN,
    doubling,
    inside,
    publish,
    remove,
    spec,
    traffic,
    version,
)
from tests.support.server import CORTEX


def command(server, *words, key="root"):
    """Run `cortex models`, and return its exit status and its words, line by line."""
    done = subprocess.run(
        [CORTEX, "models", *words, "--url", f"127.0.0.1:{server.port}"],
        env=os.environ | ({"CORTEX_ADMIN_KEY": key} if key else {}),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    return done.returncode, [" ".join(x.split()) for x in (done.stdout + done.stderr).splitlines()]


def ask(server, action, name="m"):
    return server.post(f"/admin/models/{name}/{action}", headers=ADMIN)


def versions(*numbers):
    """Return the files of versions that each multiply by their own number."""
    return {k: v for n in numbers for k, v in inside(f"m/{n}", version(n)).items()}


def answer(server, query=""):
    return server.predict([1], f"/predict{query}")["y"][0]


def test_rollback_under_load_fails_no_request_and_holds_after_a_restart(project, serve):
    folder = project(spec(), files=versions(1))
    server = serve(folder, "--workers", 2, env=WITH_ADMIN)
    publish(folder / "m/2", version(2))
    server.until_states({"2": "serving"})
    with traffic(server, [1], callers=4) as seen:
        eventually(lambda: seen)
        status, lines = command(server, "rollback")
        assert {answer(server) for _ in range(8)} == {1}
        publish(folder / "m/3", version(3))
        server.until_states({"1": "serving", "2": "held", "3": "held"})
    assert seen == {(200, "2", '{"y":[2.0]}'), (200, "1", '{"y":[1.0]}')}
    assert (status, lines[1:3]) == (
        0,
        ["m 2 held version 1 is pinned", "m 1 serving latest, pinned"],
    )
    assert server.metrics()['cortex_model_pinned{model="m"}'] == 1
    server.stop()

    server = serve(folder, "--workers", 2, env=WITH_ADMIN)
    assert {answer(server) for _ in range(8)} == {1}
    with traffic(server, [1], callers=4) as seen:
        eventually(lambda: seen)
        status, lines = command(server, "unpin")
        eventually(lambda: len(seen) > 1)
    assert seen == {(200, "1", '{"y":[1.0]}'), (200, "3", '{"y":[3.0]}')}
    assert lines[1:] == ["m 3 serving latest", "m 2 unused older than 3", "m 1 unused older than 3"]
    # Version 2 is the one that was rolled back from, so the next rollback passes over it.
    assert ask(server, "rollback").json()["latest"] == "1"


def test_replicas_follow_a_pin_in_s3_and_keep_it_through_an_outage(
    project, serve, bucket, tmp_path
):
    folder = project(spec(top=f"metadata_root: {bucket.url}/state/"), files=versions(1, 2, 3))
    one = serve(folder, env=WITH_ADMIN)
    other = serve(folder, "--state-dir", tmp_path / "other", env=WITH_ADMIN)
    assert ask(one, "pin/1").json()["pinned"] == "1"
    other.until_states({"1": "serving", "2": "held", "3": "held"})
    assert ask(other, "unpin").json()["latest"] == "3"
    one.until_states({"3": "serving"})
    assert ask(other, "pin/2").status_code == 200
    eventually(lambda: answer(one) == 2)
    one.stop()
    other.stop()

    away = {"AWS_ENDPOINT_URL": "http://127.0.0.1:1", "AWS_MAX_ATTEMPTS": "1"}
    server = serve(folder, env=WITH_ADMIN | away)
    assert answer(server) == 2
    reply = ask(server, "pin/1")
    assert (reply.status_code, answer(server)) == (503, 1)
    assert "until it can be stored" in reply.text


def test_version_that_cannot_serve_changes_nothing_and_list_says_why(project, serve):
    files = versions(4) | {"m/1/model.onnx": b"broken"}
    files |= inside("m/2", version(2, doubling(7))) | inside("m/5", version(5, doubling(7)))
    server = serve(project(spec(), files=files), env=WITH_ADMIN | {"CORTEX_API_KEYS": "user"})
    failures = {
        ("rollback",): "version 2 cannot serve, so nothing has changed: 1 of 1 examples failed",
        ("pin", "1"): "version 1 cannot serve, so nothing has changed",
        ("pin", "5"): 'version 5 of "m" stays out: 1 of 1 examples failed',
        ("pin", "9"): 'has no version "9"; storage holds',
        ("unpin", "--model", "n"): 'no model named "n"',
    }
    for words, message in failures.items():
        status, lines = command(server, *words)
        assert status == 1 and message in lines[0], lines
    assert "no earlier version" in ask(server, "rollback").text
    assert command(server, "rollback", key="user") == (1, ["error: the key is wrong"])
    assert "CORTEX_ADMIN_KEY" in command(server, "list", key=None)[1][0]
    lines = command(server, "list")[1]
    assert lines[1].startswith("m 5 failed 1 of 1 examples failed")
    assert lines[2] == "m 4 serving latest"
    assert json.loads(command(server, "list", "--json")[1][0])["models"][0]["pinned"] is None
    server.stop()
    status, lines = command(server, "list")
    assert status == 75 and "did not answer" in lines[0]


def test_labelled_version_goes_on_serving_but_is_never_the_latest(project, serve, refused):
    folder = project(spec("path: m, labels: {next: 3}"), files=versions(1, 2, 3))
    server = serve(folder, env=WITH_ADMIN)
    assert ask(server, "rollback").json()["latest"] == "2"
    with traffic(server, [1]) as seen:
        eventually(lambda: seen)
        assert ask(server, "rollback").json()["latest"] == "1"
    assert {each[:2] for each in seen} <= {(200, "2"), (200, "1")}
    assert (answer(server), answer(server, "?version=next")) == (1, 3)
    server.stop()
    server = serve(folder)
    assert (answer(server), answer(server, "?version=next")) == (1, 3)
    server.stop()

    remove(folder / "m/1")
    assert "is pinned, and does not serve: it has left storage" in refused(folder)


def test_rollback_ends_a_canary_and_a_pin_needs_no_rollout(project, serve):
    folder = project(spec(top="rollout: {mode: canary, automatic: false}"), files=versions(1, 2))
    server = serve(folder, env=WITH_ADMIN)
    publish(folder / "m/3", version(3))
    server.until_states({"2": "serving", "3": "canary"})
    assert ask(server, "rollback").json()["latest"] == "2"
    assert server.states() == {"2": "serving", "3": "held"}
    assert ask(server, "unpin").json()["rollout"]["state"] == "running"
    assert ask(server, "pin/003").json()["latest"] == "3"


def test_pin_is_of_one_model_among_several_and_of_its_copies(project, serve):
    apis = "".join(f"- {{name: {x}, predictor: {{models: {{path: m}}}}}}\n" for x in "ab")
    folder = project(f"apis:\n{apis}", files=versions(1, 2))
    server = serve(folder, env=WITH_ADMIN)
    assert "choose one with --model" in command(server, "rollback")[1][0]
    assert command(server, "rollback", "--model", "b")[0] == 0
    assert [server.predict([1], f"/{x}/predict")["y"] for x in "ab"] == [[2], [1]]
    server.stop()
    moved = folder.rename(folder.with_name("moved"))
    server = serve(moved)
    assert server.predict([1], "/b/predict") == {"y": [1]}
    server.stop()

    # Another project has the same names, and the same state folder.
    other = shutil.copytree(moved, moved.with_name("other"))
    publish(other / "m/1", {"README": "of another model"})
    publish(other / "m/2", {"README": "of another model"})
    server = serve(other, env=WITH_ADMIN)
    assert server.predict([1], "/b/predict") == {"y": [2]}
    assert ask(server, "pin/2", "b").status_code == ask(server, "unpin", "b").status_code == 200
    server = serve(moved, env=WITH_ADMIN)
    assert server.predict([1], "/b/predict") == {"y": [1]}
    assert ask(server, "unpin", "b").json()["latest"] == "2"


def test_pin_is_tried_despite_a_cache_and_outlasts_another_models_damaged_record(
    project, serve, tmp_path
):
    files = versions(1, 3) | {"m/2/model.onnx": "broken"} | inside("o/1", version(1))
    keys = "dir: all, cache_size: 2, disk_cache_size: 9, versions: latest 2"
    keys += ", allow_signature_change: true"
    folder = project(spec(keys).replace("name: m", "name: api"), files=inside("all", files))
    server = serve(folder, env=WITH_ADMIN)
    assert "version 2 cannot serve" in ask(server, "rollback").text
    assert answer(server, "?model=m") == 3
    assert ask(server, "rollback").json()["latest"] == "1"
    server.stop()
    (tmp_path / "state/apis/api/rollouts/a.json").write_text("{")
    assert answer(serve(folder), "?model=m") == 1


def test_rollback_is_refused_during_a_reload(project, serve):
    predictor = """
        import os

        class ONNXPredictor:
            def __init__(self, onnx_client):
                if os.path.exists("latch"):
                    print("loading again", flush=True)
                    open("latch").read()

            def predict(self, payload):
                return 0
    """
    folder = project(spec(predictor="path: predictor.py"), predictor, versions(1, 2))
    server = serve(folder, env=WITH_ADMIN)
    os.mkfifo(folder / "latch")
    server.popen.send_signal(signal.SIGHUP)
    server.expect("loading again")
    assert "the workers are being replaced" in ask(server, "rollback").text
    (folder / "latch").write_text("")
    server.expect("all workers have been replaced")
    assert ask(server, "rollback").json()["latest"] == "1"

"""Only a TF Serving's owner replaces its models, and never those that another process uses."""

import sys

from tests.support import models
from tests.support.publishing import lines
from tests.support.server import CORTEX
from tests.support.tf_serving import export, times


def spec(server, keys):
    return (
        f"{{name: m, predictor: {{tf_serving: {{address: '{server.address}'}}, models: {keys}}}}}"
    )


def test_processes_that_share_a_tf_serving_keep_each_others_models(
    tf_serving, tmp_path, serve, launch
):
    flag = f"--tf-serve-port={tf_serving.start().port}"
    live = serve(models.write_files(tmp_path / "live/m", export(2)), flag)
    rows = models.write_files(tmp_path / "in", {"rows.jsonl": '{"x": 1}\n'})
    for name in ("m", "other"):
        target, output = models.write_files(tmp_path / name, export(3)), tmp_path / f"{name}-out"
        places = "--input", rows, "--output", output
        job = launch(target, flag, "--own-tf-serving", *places, command=(CORTEX, "job", "submit"))
        assert job.wait() == 0, job.log
        assert '"y":3.0' in next(output.glob("*.jsonl")).read_text()
        assert 1 in tf_serving.finish_loading()["m"]
        assert live.predict([1]) == {"y": [2]}
    assert live.log.count("asking TF Serving") == 1


def test_commands_that_serve_nothing_leave_tf_serving_alone(
    tf_serving, project, launch, tmp_path, bucket
):
    tf_serving.start({"m": {1: times(5)}, "other": {4: times(7)}})
    files = export(2, "m/1/") | {"rows.jsonl": lines({"request": [1]})}
    folder = project(spec(tf_serving, "{path: m}"), files=files)
    hidden = {"sitecustomize.py": "import sys; sys.modules['tensorflow'] = None"}
    environment = {"PYTHONPATH": models.write_files(tmp_path / "site", hidden)}
    commands = [
        (CORTEX, "check"),
        (CORTEX, "replay", "rows.jsonl"),
        (CORTEX, "bench"),
        (CORTEX, "push", bucket.url),
        (CORTEX, "job", "submit", "--input", "rows.jsonl", "--output", tmp_path / "out"),
        (sys.executable, "-c", "import cortex; cortex.load()"),
    ]
    for process in [launch(command=each, cwd=folder, env=environment) for each in commands]:
        process.expect(f"leaves TF Serving at {tf_serving.address} alone")
        assert process.wait() == 1
    assert (tf_serving.reloads, tf_serving.finish_loading()) == ([], {"m": [1], "other": [4]})


def test_registering_may_not_unload_a_model_that_the_api_needs(tf_serving, project, refused):
    tf_serving.start({"theirs": {1: times(5)}})
    both = "{paths: [{name: ours, path: m}, {name: theirs}]}"
    log = refused(project(spec(tf_serving, both), files=export(2, "m/")))
    assert 'would unload "theirs"' in log
    assert tf_serving.reloads == []

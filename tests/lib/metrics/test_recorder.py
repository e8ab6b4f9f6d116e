import re
import socket
import threading

import numpy as np
import pandas as pd
import pytest

from cortex.lib.errors import SpecError
from cortex.lib.metrics.tracker import ClassRegistry, Tracker, Untrackable
from cortex.lib.storage.local import LocalStorage
from cortex.lib.storage.s3 import S3Storage
from tests.support import models
from tests.support.process import free_port

ECHO = "class PythonPredictor:\n    def predict(self, payload):\n        return payload"
TAGS = "APIName:iris,APIID:a1"
LINE = re.compile(r"[A-Za-z]+:-?[0-9.e+-]+\|[ch]\|#[^|,\s]+(,[^|,\s]+)*")


@pytest.fixture
def tracked(project, serve):
    def tracked(tracker, *arguments, top="", **options):
        spec = f"name: iris\nid: a1\npredictor: {{path: predictor.py}}\ntracker: {tracker}\n{top}"
        return serve(project(spec, ECHO), *arguments, **options)

    return tracked


def test_every_prediction_post_is_counted_and_nothing_else(tracked, statsd):
    server = tracked("{model_type: classification, key: label}", top="limits: {max_body_size: 100}")
    for method, path in [
        ("GET", "/predict"),
        ("OPTIONS", "/predict"),
        ("POST", "/x"),
        ("GET", "/healthz"),
    ]:
        server.request(method, path)
    server.post(data="{")
    server.post(data="x" * 101)
    server.predict({"label": "setosa"})
    assert statsd.expect("Prediction") == [f"Prediction:1|c|#{TAGS},Class:setosa"]
    assert [line for line in statsd.lines if line.startswith("StatusCode")] == [
        f"StatusCode:1|c|#{TAGS},Code:{code}" for code in ("4XX", "4XX", "2XX")
    ]
    assert all(
        re.fullmatch(rf"Latency:[0-9.]+\|h\|#{TAGS}", x) for x in statsd.expect("Latency", 3)
    )
    assert statsd.datagrams <= 3
    assert len(statsd.lines) == 7


def test_delimiters_inside_a_class(tracked, statsd):
    server = tracked("{model_type: classification}")
    for value in ["a,b|c\nd", 3, True, 1.5, "größe", "", "x" * 1000]:
        assert server.predict(value) == value
    classes = [line.partition(",Class:")[2] for line in statsd.expect("Prediction", 5)]
    assert classes == ["a_b_c_d", "3", "größe", "_", "x" * 180]
    assert all(map(LINE.fullmatch, statsd.lines))
    server.expect("not tracked: expected a str or an int for each row, got true")


def test_nan_is_skipped(tracked, statsd, tmp_path):
    server = tracked("{model_type: regression}")
    assert [server.post(data=text).text for text in ("NaN", "-2.5")] == ["null", "-2.5"]
    assert statsd.expect("Prediction") == [f"Prediction:-2.5|h|#{TAGS}"]
    server.stop()
    assert not (tmp_path / "state").exists()


def test_nothing_listens_on_the_statsd_port(tracked):
    address = f"127.0.0.1:{free_port(socket.SOCK_DGRAM)}"
    server = tracked("{model_type: classification}", "--statsd", address)
    assert [server.predict(n) for n in range(30)] == list(range(30))
    assert server.stop() == 0
    assert "WARNING" not in server.log


@pytest.mark.parametrize("variable", ["HOST_IP", "DD_AGENT_HOST"])
def test_host_comes_from_the_environment(tracked, variable):
    env = {"CORTEX_STATSD": None, "DD_AGENT_HOST": "127.0.0.3"} | {variable: "127.0.0.2"}
    assert "statsd at 127.0.0.2:8125" in tracked("null", env=env).log


def test_classes_are_capped_and_kept_in_storage(tracked, statsd, bucket):
    server = tracked(
        "{model_type: classification, max_classes: 2}", top=f"metadata_root: {bucket.url}/meta"
    )
    for value in ["setosa", "b?>", "third", "setosa"]:
        server.predict(value)
    assert server.stop() == 0
    classes = [line.partition(",Class:")[2] for line in statsd.expect("Prediction", 4)]
    assert sorted(classes) == ["_other", "b__", "setosa", "setosa"]  # a flush groups equal lines
    assert bucket.objects("meta/") == {"meta/classes/c2V0b3Nh": b'""', "meta/classes/Yj8-": b'""'}


def test_stalled_storage_holds_up_neither_answers_nor_metrics(tracked, statsd, bucket, proxy):
    proxy.fault = lambda request: "stall"
    server = tracked("{model_type: classification}", top=f"metadata_root: {bucket.url}/meta")
    assert proxy.stalled.wait(60)
    assert server.predict("a") == "a"
    assert statsd.expect("Prediction") == [f"Prediction:1|c|#{TAGS},Class:a"]
    assert len(proxy.seen) == 1


def test_stored_classes_count_towards_the_cap(tmp_path):
    models.write_files(tmp_path, {"YQ==": b'""', "not base64": b""})
    registry = ClassRegistry(LocalStorage(), str(tmp_path), limit=2)
    registry.close(60)  # waits until it has read the stored classes
    assert [registry.admit(name) for name in "bca"] == ["b", "_other", "a"]


def test_failed_upload_is_tried_again(bucket, proxy):
    faults, retried = iter([403]), threading.Event()
    proxy.fault = lambda request: (
        (next(faults, None) or retried.set()) if request.method == "PUT" else None
    )
    registry = ClassRegistry(S3Storage(), f"{bucket.url}/c", limit=2, retry_seconds=0)
    registry.admit("a")
    assert retried.wait(60)
    registry.close(60)
    assert list(bucket.objects("c/")) == ["c/YQ=="]


def test_each_row_of_a_model_with_no_code_is_counted(model_app, statsd):
    client = model_app(
        models.identity("int64", ["N"]), top="tracker: {model_type: classification, key: y}"
    )
    client.post("/predict", json=[1, 2, 1])
    client.post("/predict", json=[{"x": 2}, {"x": 2}])
    counts = [re.sub(r"\|.*,", " ", line) for line in statsd.expect("Prediction", 3)]
    assert counts == ["Prediction:2 Class:1", "Prediction:1 Class:2", "Prediction:2 Class:2"]


def test_key_that_the_model_lacks_stops_the_start(model_app):
    with pytest.raises(SpecError, match='no output "yy"; did you mean "y"'):
        model_app(models.times(1), top="tracker: {model_type: regression, key: yy}")


def test_numpy_values_are_tracked_and_a_row_of_scores_is_not():
    assert Tracker(None, is_classifier=True, has_rows=False).read(np.int64(3)) == ["3"]
    assert Tracker(None, is_classifier=True).read(pd.Series(["a", "b"])) == ["a", "b"]
    assert Tracker(None, is_classifier=False).read(np.float32([[0.1], [np.inf]])) == [0.1]
    for prediction, has_rows in [
        (np.float32([[0.1, 0.9]]), True),
        ([1.0, 2.0], False),
        ([[0.1, 0.9]], True),
    ]:
        with pytest.raises(Untrackable):
            Tracker(None, is_classifier=False, has_rows=has_rows).read(prediction)


def test_tags_from_datadogs_variables_are_added(tracked, statsd):
    tracked("null", env={"DD_ENV": "a b"}).predict(1)
    assert statsd.expect("StatusCode") == [f"StatusCode:1|c|#{TAGS},Code:2XX,env:a_b"]

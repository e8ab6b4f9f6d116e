"""Drift, as a running server and a job report it."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import requests
from scipy.spatial.distance import jensenshannon
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from tests.support import models
from tests.support.process import eventually
from tests.support.publishing import inside, publish, spec
from tests.support.server import CORTEX

CHANGING = """
    class PythonPredictor:
        def predict(self, payload):
            payload["age"] /= 100
            return {"prediction": "old" if payload.pop("age") > 0.4 else "young", "other": 1}
"""


def customers(rows, seed, **changes):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": random.normal(40, 10, rows).round(1),
            "bill": random.lognormal(3, 0.5, rows).round(2),
            "plan": random.choice(["basic", "pro"], rows),
        }
    )
    return frame.assign(**changes)


def records(frame):
    return json.loads(frame.to_json(orient="records"))


def send(server, payloads, statuses=(200,)):
    """Send each payload, on two connections, and return the drift."""
    url, sessions = f"http://127.0.0.1:{server.port}/predict", [requests.Session() for _ in "ab"]
    for at, payload in enumerate(payloads):
        assert sessions[at % 2].post(url, json=payload).status_code in statuses
    return server.request("GET", "/drift").json()


def reasons(report):
    return {name: each["reasons"] for name, each in report["features"].items() if each["drifted"]}


@pytest.fixture
def table_project(project):
    """Return a project whose only version is a pipeline, with its training data beside it."""
    columns = make_column_transformer(
        (OneHotEncoder(), ["plan"]), (SimpleImputer(), ["age", "bill"])
    )
    frame = customers(400, 0)
    model = make_pipeline(columns, LinearRegression()).fit(frame, frame.age)
    reference = frame.assign(label=frame.age).to_csv(index=False)
    files = {"model.pkl": pickle.dumps(model), "reference.csv": reference}
    return project(spec(), files=inside("m/1", files))


def test_two_workers_name_a_shift_within_500_requests_in_every_place(table_project, serve, statsd):
    server = serve(table_project, "--allow-pickle", "--workers", 2)
    early = send(server, records(customers(20, 1)))
    assert (early["status"], early["rows"]) == ("too few requests", 20)
    assert [(x["score"], x["drifted"]) for x in early["features"].values()] == [(None, False)] * 3
    usual = send(server, [records(customers(250, seed)) for seed in range(2, 8)])
    assert (usual["status"], usual["rows"], usual["not_sent"]) == ("ok", 500, [])

    shifted = customers(500, 9, age=lambda x: x.age + 10)
    report = send(server, [records(shifted[at : at + 5]) for at in range(0, 500, 5)])
    assert reasons(report) == {"age": ["distribution"]} and report["prediction"]["drifted"]
    age, reference = report["features"]["age"], customers(400, 0).age
    edges = [reference.min() - 0.01, *reference.quantile(np.arange(1, 11) / 10, "lower")]
    counts = [
        np.bincount(np.searchsorted(edges, x.round(1)), minlength=12)
        for x in (reference, shifted.age)
    ]
    assert age["score"] == pytest.approx(jensenshannon(*counts))
    assert [each["recent"] * 500 for each in age["histogram"]] == pytest.approx(counts[1])

    odd = customers(100, 10, plan="secret", bill=None)
    report = send(server, [records(odd)], statuses=[400])  # The encoder refuses the category.
    assert reasons(report)["bill"] == ["missing values"]
    assert "unseen categories" in reasons(report)["plan"]
    assert (report["features"]["plan"]["unseen"], report["features"]["bill"]["missing"]) == (
        0.2,
        {"reference": 0, "recent": 0.2},
    )
    metrics = server.metrics()
    assert metrics['cortex_drift_detected{feature="age",kind="input",model="m"}'] == 1
    assert metrics['cortex_drift_unseen_share{feature="plan",kind="input",model="m"}'] == 0.2
    lines = statsd.rest()
    assert any(x.startswith("DriftDetected:1|g|") and "Feature:plan" in x for x in lines)
    assert "secret" not in f"{report}{metrics}{lines}"


def test_predictor_is_measured_on_what_callers_sent_and_on_what_it_returned(project, serve):
    frame = customers(400, 0, prediction=lambda x: np.where(x.age > 40, "old", "young"), label=1)
    files = {"reference.jsonl": frame.to_json(orient="records", lines=True)}
    server = serve(project("predictor: {path: predictor.py}", CHANGING, files))
    long = customers(50, 2, note="x" * 5000)
    report = send(server, records(customers(100, 1)) + records(long))
    assert (report["status"], report["rows"], report["not_sent"]) == ("ok", 150, ["label"])
    assert report["prediction"]["score"] < 0.1
    report = send(server, records(customers(100, 3, age=lambda x: x.age * 12).drop(columns="bill")))
    assert reasons(report) == {"age": ["distribution"], "bill": ["missing values"]}
    assert report["prediction"]["drifted"]


def test_each_version_has_its_own_reference_and_a_bad_one_only_warns(project, serve):
    def version(reference):
        return {"model.onnx": models.identity(shape=["N", 2]), "reference.csv": reference}

    frame = customers(400, 0)
    folder = project(spec(), files=inside("m/1", version(frame.to_csv(index=False))))
    server = serve(folder)
    rows = customers(100, 1, bill=lambda x: x.bill * 100)[["age", "bill"]].to_numpy().tolist()
    assert reasons(send(server, [rows])) == {"bill": ["distribution"]}

    publish(folder / "m/2", version(frame.assign(label=1).to_csv(index=False)))
    server.until_states({"2": "serving"})
    report = send(server, [rows])
    assert (report["status"], report["version"]) == ("unusable reference", "2")
    assert "takes 2 columns by position, and it has 4" in report["message"]
    publish(folder / "m/3", {"model.onnx": models.identity(shape=["N", 2])})
    server.until_states({"3": "serving"})
    assert send(server, [rows])["status"] == "no reference"
    assert not any(series.startswith("cortex_drift") for series in server.metrics())


def test_each_api_has_its_own_reference_which_counts_async_requests(project, serve):
    apis = """
        apis:
          - {name: a, async: true, reference: a.csv, predictor: {path: predictor.py}}
          - {name: b, reference: false, predictor: {path: predictor.py}}
    """
    files = dict.fromkeys(["a.csv", "reference.csv"], customers(50, 0).to_csv(index=False))
    server = serve(project(apis, CHANGING, files))
    server.predict({"age": 1}, "/a/predict")
    server.post("/a/predict", json={"age": 1}, headers={"Prefer": "respond-async"})
    eventually(lambda: server.request("GET", "/a/drift").json()["rows"] == 2)
    reports = server.request("GET", "/drift").json()["apis"]
    assert [each["reference"] for each in reports.values()] == ["a.csv", None]


@pytest.mark.parametrize("has_code", [False, True])
def test_jobs_summary_has_the_drift_of_the_whole_file(table_project, launch, tmp_path, has_code):
    if has_code:
        files = {"cortex.yaml": "predictor: {path: predictor.py}", "predictor.py": CHANGING}
        models.write_files(table_project, files)
        (table_project / "m/1/reference.csv").rename(table_project / "reference.csv")
    # The file is sorted, so that no batch is like the whole, and its last batch is short.
    frame = customers(2100, 1, bill=lambda x: x.bill * 100).sort_values("age")
    frame.to_csv(rows := tmp_path / "rows.csv", index=False, sep=";", decimal=",")
    flags = "--input", rows, "--output", tmp_path / "out", "--batch-size", 1000, "--allow-pickle"
    job = launch("submit", table_project, *flags, command=(CORTEX, "job"))
    assert job.wait() == 0, job.log
    assert "\ndrift: bill (distribution)\n" in job.log
    (stored,) = (tmp_path / "state").rglob("drift.json")
    report = json.loads(stored.read_text())
    assert report["rows"] == 1100 and (has_code or report["prediction"]["score"] < 0.1)

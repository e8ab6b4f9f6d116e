"""Many kinds of estimator, fitted on an untidy table, give their own answers."""

import json

import pytest

from tests.support.estimators import as_json, assert_same, by_output, fitted, own_answers
from tests.support.saved_estimators import ENVIRONMENT, SAVED, as_csv, check_job, save
from tests.support.shared_server import shared_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for file in SAVED:
        save(file, folder)
    paths = [{"name": file.replace(".", "-"), "path": str(folder / file)} for file in SAVED]
    files = {"cortex.yaml": json.dumps({"name": "all", "predictor": {"models": {"paths": paths}}})}
    with shared_server(tmp_path_factory, files, "--allow-pickle", env=ENVIRONMENT) as server:
        yield server


def test_every_estimator_gives_its_own_answers_over_http(server, subtests):
    for file, name in SAVED.items():
        with subtests.test(file):
            estimator, rows = fitted(name)
            path, sent = f"/predict?model={file.replace('.', '-')}", as_json(rows)
            expected = own_answers(estimator, rows)
            assert_same(by_output([server.predict(sent, path)]), expected)
            alone = [server.predict([row], path) for row in sent[:4]]
            assert_same(by_output(alone), {key: each[:4] for key, each in expected.items()})
            headers = {"Content-Type": "text/csv"}
            reply = server.post(path, data=as_csv(rows).encode(), headers=headers)
            assert reply.status_code == 200, reply.text
            assert_same(by_output([reply.json()]), expected)


def test_tensors_have_the_names_of_the_training_columns_that_lightgbm_has_changed(server):
    estimator, rows = fitted("lightgbm")
    inputs = [
        {"name": name, "shape": [1, 1], "data": [cell]}
        | {"datatype": "BYTES" if isinstance(cell, str) else "FP64"}
        for name, cell in as_json(rows)[0].items()
    ]
    reply = server.predict({"inputs": inputs}, "/v2/models/lightgbm-txt/infer")
    assert reply["outputs"][1]["data"] == pytest.approx(estimator.predict_proba(rows[:1])[0])


@pytest.mark.parametrize("file", ["forest.joblib", "xgboost.ubj", "lightgbm-ordered.txt"])
def test_job_gives_the_estimators_own_answers(launch, tmp_path, file):
    check_job(launch, tmp_path, file)

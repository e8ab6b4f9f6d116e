"""Saves the estimators of `estimators.py` in each format that they have, and scores with them."""

import json
from pathlib import Path

import joblib
import pandas as pd

from tests.support.estimators import CASES, assert_same, by_output, fitted, own_answers
from tests.support.server import CORTEX


def suffixes_of(name):
    """Return the suffixes of the files in which a case's estimator can be saved."""
    if name in ("xgboost-calibrated", "lightgbm-passed-categories"):
        return ["joblib"]
    own = {"xgboost": ["ubj", "json"], "lightgbm": ["txt"]}
    return ["joblib", *own.get(name.partition("-")[0], [])]


# The pickles of some cases refer to this repository's own functions.
ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[2])}
SAVED = {f"{x}.{y}": x for x in CASES for y in suffixes_of(x)}  # by the file's name


def save(file, folder):
    """Write one of the SAVED files, and return its estimator and training rows."""
    estimator, rows = fitted(SAVED[file])
    folder.mkdir(parents=True, exist_ok=True)
    if file.endswith(".joblib"):
        joblib.dump(estimator, folder / file)
    else:
        getattr(estimator, "booster_", estimator).save_model(folder / file)
    return estimator, rows


def as_csv(rows):
    """Return rows as pandas writes them to CSV, under a header."""
    if isinstance(rows, list) and not isinstance(rows[0], dict):
        rows = {"input": rows}
    return (
        pd.DataFrame(rows)
        .rename(columns=lambda x: f"x{x}" if type(x) is int else x)
        .to_csv(index=False)
    )


def check_job(launch, tmp_path, file):
    """Score a model's training rows as a CSV file, and compare with its own answers."""
    estimator, rows = save(file, tmp_path)
    (tmp_path / "rows.csv").write_text(as_csv(rows))
    places = "--input", tmp_path / "rows.csv", "--output", tmp_path / "out"
    arguments = "submit", tmp_path / file, *places, "--allow-pickle"
    job = launch(*arguments, command=(CORTEX, "job"), env=ENVIRONMENT)
    assert job.wait() == 0, job.log
    parts = sorted((tmp_path / "out").glob("*.jsonl"))
    results = [json.loads(x)["result"] for part in parts for x in part.read_text().splitlines()]
    assert_same(by_output([results]), own_answers(estimator, rows))

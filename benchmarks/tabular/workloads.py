"""The two models' files, the rows that are sent to them, and their own answers."""

import json

import joblib

from benchmarks import customers
from benchmarks.workloads import Workload

CALLERS = (1, 32)


def forest(folder):
    joblib.dump(model := customers.forest(), path := folder / "forest.joblib")
    return _workloads(model, path, _rows())


def xgboost(folder):
    (model := customers.booster()).save_model(path := folder / "xgboost.ubj")
    return _workloads(model, path, customers.as_numbers(_rows()))


MODELS = {"forest": forest, "xgboost": xgboost}


def _rows():
    """Return a row for each caller, with gaps only in numbers.

    MLServer passes a missing category on as None, which the imputer leaves, so its answer is wrong.
    """
    return customers.table(100, seed=3).dropna(subset=list(customers.CATEGORIES))[: max(CALLERS)]


def _workloads(model, path, rows):
    records, classes = json.loads(rows.to_json(orient="records")), list(map(str, model.classes_))
    labels, odds = model.predict(rows).tolist(), model.predict_proba(rows).tolist()
    answers = [
        {"prediction": [label], "probabilities": [dict(zip(classes, each, strict=True))]}
        for label, each in zip(labels, odds, strict=True)
    ]
    return [
        Workload(f"{path.stem}, {n} caller{'s' * (n > 1)}", path, records[:n], answers[:n])
        for n in CALLERS
    ]

"""Fits small XGBoost and LightGBM regressors, and saves them as their libraries do."""

from functools import cache

import lightgbm
import numpy as np
import pandas as pd
import xgboost

FRAME = pd.DataFrame({"age": np.arange(60.0), "visits": np.arange(60.0) % 7})
ROW = {"age": 41, "visits": 2}


@cache
def booster(name, factor=1):
    """Return a booster of the library that writes files of this name."""
    target = factor * FRAME["age"]
    if name.lower().endswith(".txt"):
        settings = {"verbose": -1, "num_threads": 1, "min_data_in_leaf": 5}
        return lightgbm.train(settings, lightgbm.Dataset(FRAME, target), 3)
    return xgboost.train({"nthread": 1}, xgboost.DMatrix(FRAME, target), 3)


def saved(name, factor=1):
    """Return the content of a model's file."""
    if name.lower().endswith(".txt"):
        return booster(name, factor).model_to_string().encode()
    return bytes(booster(name, factor).save_raw(name.lower().rpartition(".")[2]))


def answer_of(name, factor=1, row=ROW):
    """Return the reply that holds the booster's own prediction for a row."""
    rows = pd.DataFrame([row])
    given = rows if name.lower().endswith(".txt") else xgboost.DMatrix(rows)
    return {"prediction": booster(name, factor).predict(given).tolist()}

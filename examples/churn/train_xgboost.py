"""Writes model.ubj: an XGBoost classifier in its own format, with its columns and categories."""

from pathlib import Path

import pandas as pd
from xgboost import XGBClassifier

here = Path(__file__).parent
customers = pd.read_csv(here / "history.csv", index_col="id", dtype={"branch": str})
customers = customers.astype({"plan": "category", "branch": "category"})
leaves = customers.pop("outcome") == "leaves"

model = XGBClassifier(n_estimators=20, max_depth=3, enable_categorical=True)
model.fit(customers, leaves).save_model(here / "model.ubj")

"""Writes model.joblib: a scikit-learn pipeline, fitted on the made-up customers in history.csv."""

from pathlib import Path

import joblib
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

here = Path(__file__).parent
customers = pd.read_csv(here / "history.csv", index_col="id", dtype={"branch": str})
outcomes = customers.pop("outcome")

categories = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder())
columns = make_column_transformer(
    (categories, ["plan", "branch"]),
    (SimpleImputer(strategy="median"), ["months", "monthly_bill"]),
)
model = make_pipeline(columns, RandomForestClassifier(min_samples_leaf=3, random_state=0))
joblib.dump(model.fit(customers, outcomes), here / "model.joblib")

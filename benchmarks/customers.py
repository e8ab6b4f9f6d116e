"""A made-up table of customers, with categories, codes and gaps, and models fitted on it."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

TRAINING_ROWS = 5000
NUMBERS = ["age", "income", "months", "monthly_bill", "support_calls", "usage_gb"]
CATEGORIES = {
    "plan": ["basic", "family", "plus", "pro"],
    "region": ["central", "east", "north", "south", "west"],
    "payment": ["card", "debit", "invoice"],
    "branch": [f"{code:04d}" for code in range(50, 1050, 100)],
}
MAY_BE_MISSING = ["age", "income", "usage_gb", "plan", "region"]


def table(rows, seed):
    """Return that many customers. One in ten has a gap, in a number or a category."""
    random = np.random.default_rng(seed)
    numbers = {
        "age": random.integers(18, 90, rows).astype(float),
        "income": random.lognormal(10.6, 0.5, rows).round(2),
        "months": random.integers(1, 120, rows),
        "monthly_bill": random.uniform(10, 150, rows).round(2),
        "support_calls": random.poisson(1.5, rows),
        "usage_gb": random.gamma(2, 12, rows).round(1),
    }
    frame = pd.DataFrame(numbers | {x: random.choice(CATEGORIES[x], rows) for x in CATEGORIES})
    gaps = np.where(random.random(rows) < 0.1, random.choice(MAY_BE_MISSING, rows), "")
    return frame.assign(**{name: frame[name].mask(gaps == name) for name in MAY_BE_MISSING})


def as_numbers(frame):
    """Replace each category with its position, so that a row fits in one tensor."""
    positions = {name: {x: at for at, x in enumerate(each)} for name, each in CATEGORIES.items()}
    return frame.assign(**{x: frame[x].map(positions[x]) for x in positions}).astype(float)


def forest():
    return _pipeline(RandomForestClassifier(100, random_state=0))


def linear():
    return _pipeline(LogisticRegression())


def booster():
    frame, leaves = _history()
    return XGBClassifier(n_estimators=200, random_state=0).fit(as_numbers(frame), leaves)


def _pipeline(classifier):
    frame, leaves = _history()
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    categories = make_pipeline(
        SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore")
    )
    columns = make_column_transformer((numbers, NUMBERS), (categories, list(CATEGORIES)))
    return make_pipeline(columns, classifier).fit(frame, np.where(leaves, "leaves", "stays"))


def _history():
    """Return customers to train on, and whether each has left."""
    frame = table(TRAINING_ROWS, seed=0)
    risk = frame.support_calls / 2 + frame.monthly_bill / 50 - frame.months / 30
    risk += (frame.plan == "basic") * 1.0 + (frame.branch < "0300") - frame.age.fillna(20) / 30
    return frame, (risk + np.random.default_rng(1).logistic(size=len(frame)) > 0).astype(int)

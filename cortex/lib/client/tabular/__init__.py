"""Holds the parts of the runtimes for tables: scikit-learn, XGBoost, LightGBM and MLflow.

An estimator loads in three steps. `sklearn_columns.py` finds the columns that it was fitted on,
which `columns.py` describes. `inputs.py` turns requests into those columns. `fitted.py` tries the
estimator on made-up rows, and then runs it, through `sklearn_transforms.py` where that agrees. A
booster says what its columns are by itself, and shares the last two steps through `booster.py`.
"""

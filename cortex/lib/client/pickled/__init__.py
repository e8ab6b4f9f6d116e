"""Bare models that are Python objects: scikit-learn estimators and MLflow pyfunc models."""

"""Loads the models that are Python objects: pickled estimators and MLflow pyfunc models.

Loading either runs code from the model's files, so both need --allow-pickle.
"""

import os
from importlib import import_module
from pathlib import Path

from cortex.lib.client.files import MLMODEL, ModelFiles
from cortex.lib.client.model import Model
from cortex.lib.client.settings import RuntimeSettings
from cortex.lib.errors import ModelError
from cortex.lib.wording import one_line

_EXTRAS = {"joblib": "sklearn", "sklearn": "sklearn", "scipy": "sklearn", "pandas": "sklearn"}
_EXTRAS |= {name: name for name in ("mlflow", "xgboost", "lightgbm")}


def load_pickle(path: Path, files: ModelFiles, settings: RuntimeSettings) -> Model:
    """Load the estimator in a pickle, or the model that an MLmodel file describes."""
    try:  # Both modules import large libraries, which are in different extras.
        if path == files.folder / MLMODEL:
            os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
            from cortex.lib.client.mlflow import load_pyfunc

            return load_pyfunc(files, settings)
        estimator = import_module("joblib").load(path)
        from cortex.lib.client.sklearn import load_estimator

        return load_estimator(estimator, files, settings)
    except (Exception, SystemExit) as error:
        raise ModelError(f"{files.source}: {_load_problem(path.name, error)}") from None


def _load_problem(name: str, error: BaseException) -> str:
    """Return why a file has failed to load, and what to do about it."""
    if isinstance(error, ModelError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        package = str(error.name).partition(".")[0]
        if extra := _EXTRAS.get(str(error.name)):
            return f"it needs {package}, from the [{extra}] extra: install cortex-serve[{extra}]"
        return (
            f"it needs {error.name}; install {package} in the version that wrote {name}, "
            "or if it is your own module, put its folder on PYTHONPATH"
        )
    if isinstance(error, AttributeError) and "__main__" in str(error):
        return (
            f"{name} refers to a class or function of the script that wrote it; "
            "load it in a PythonPredictor whose file defines that"
        )
    return (
        f"{name} cannot be loaded ({type(error).__name__}: {one_line(str(error))}); "
        "check that it is whole, and that its libraries are in the versions that wrote it"
    )

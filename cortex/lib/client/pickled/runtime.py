"""Opens a version that is a pickle, or an MLflow model that may hold one."""

from pathlib import Path

from cortex.config.spec import ApiSpec, ModelSpec
from cortex.lib.client.pickled.estimator import estimator_model
from cortex.lib.client.pickled.pyfunc import pyfunc_model
from cortex.lib.errors import ModelError
from cortex.lib.log import logger
from cortex.lib.model.contents import find_pickle
from cortex.lib.model.layout import MLMODEL
from cortex.lib.storage import urls
from cortex.lib.wording import one_line
from cortex.models.loader import Runtime
from cortex.models.version import Revision, Runnable

_EXTRAS = {"joblib": "sklearn", "sklearn": "sklearn", "pandas": "sklearn", "mlflow": "mlflow"}


class PickleRuntime(Runtime):
    def __init__(self, spec: ApiSpec) -> None:
        self._spec = spec

    def check(self, edition: Revision, folder: Path, model: ModelSpec) -> None:
        find_pickle(edition, model)

    def load(self, edition: Revision, folder: Path, model: ModelSpec) -> Runnable:
        name = find_pickle(edition, model)
        try:
            if name == MLMODEL:
                loaded = pyfunc_model(folder, self._spec)
            else:
                import joblib

                loaded = estimator_model(joblib.load(folder / name), self._spec)
        except (Exception, SystemExit) as error:
            raise ModelError(f"{urls.shown(str(model.path))}: {_problem(name, error)}") from None
        logger.info("loaded %s, version %s", name, edition.version)
        return loaded


def _problem(name: str, error: BaseException) -> str:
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

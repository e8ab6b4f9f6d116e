"""The models that a folder has on disk: their settings and their classes."""

import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlserver import MLModel
from mlserver.settings import ModelParameters, ModelSettings

from cortex.lib.errors import SpecError, StartError, UserCodeError
from cortex.lib.predictor.event_loop import before_the_loop, running_loop
from cortex.lib.predictor.importing import user_code
from cortex.lib.predictor.mlserver.messages import first_problem
from cortex.lib.spec.document import Document
from cortex.lib.spec.mlserver import IMPLEMENTATION, model_files, read_keys
from cortex.lib.spec.validation import normal_key, normal_keys
from cortex.lib.wording import quote, suggest


class Repository:
    def __init__(self, target: Path) -> None:
        self.root = target.parent if target.is_file() else target
        self._target = target
        self._imported_from = {self.root}  # by `implementation`, which has one caller at a time

    def read(self, on_fault: Callable[[str, StartError], None]) -> list[ModelSettings]:
        """Afresh. A file that is at fault is left out, unless `on_fault` raises."""
        files, found = model_files(self._target), dict[tuple[str, str | None], ModelSettings]()
        if not files and any(name.upper() == IMPLEMENTATION for name in os.environ):
            return [_settings(Document("the MLSERVER_MODEL_ variables", {}), self.root)]
        for file in files:
            try:
                settings = _settings(read_keys(file), file.parent)
                settings._source = str(file)
                first = found.setdefault((settings.name, settings.version or None), settings)
                if first is not settings:
                    raise SpecError(
                        f"{first._source} and {file} both describe {label(settings)}; "
                        'give one another "name" or "parameters.version"'
                    )
            except StartError as error:
                on_fault(str(file), error)
        return list(found.values())

    def implementation(self, settings: ModelSettings, *, anew: bool) -> Any:
        """The class. With `anew`, its module is run again. Raises UserCodeError."""
        path, source = settings.implementation_, settings._source or IMPLEMENTATION
        module_name, _, name = path.strip().replace(":", ".").rpartition(".")
        if not module_name:
            raise UserCodeError(f'{source}: expected "module.Class", got {quote(path)}')
        folder = Path(settings._source).parent if settings._source else self.root
        self._imported_from.add(folder)
        self._forget(folder, module_name if anew else "")
        importlib.invalidate_caches()

        def attempt() -> Any:
            with user_code(f"importing {quote(module_name)} for {source}"):
                __import__(module_name)  # which leaves no frame of importlib's in a traceback
            return sys.modules[module_name]

        running_loop()  # so that the module runs on this thread, and sees that loop
        sys.path.insert(0, str(folder))
        try:
            module = before_the_loop(attempt)
        finally:
            sys.path.remove(str(folder))
        if not isinstance(found := getattr(module, name, None), type):
            classes = [
                key
                for key, x in vars(module).items()
                if isinstance(x, type) and issubclass(x, MLModel) and x is not MLModel
            ]
            problem = f"{quote(module_name)} has no class {quote(name)}; {suggest(name, classes)}"
            raise UserCodeError(f"{source}: {problem}")
        return found

    def _forget(self, folder: Path, stale: str) -> None:
        """Two models may each have a `model.py`, and neither must get the other's."""
        owners = {
            file.relative_to(home).parts[0].removesuffix(".py"): home
            for home in (self.root, folder)
            for file in (*home.glob("*.py"), *home.glob("*/*.py"))
        }
        forgotten = []
        for name, module in sys.modules.copy().items():
            top, is_stale = name.partition(".")[0], f"{name}.".startswith(f"{stale}.")
            home = self._home_of(module, top) if is_stale or top in owners else None
            if home and (is_stale or home != owners[top]):
                forgotten.append(name)
        for name in forgotten:  # only now, as a namespace package's path needs its parent
            del sys.modules[name]

    def _home_of(self, module: object, top: str) -> Path | None:
        """The model's folder from which it was imported, if from one."""
        file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
        place = Path(file)
        homes = (x.parent for x in (place, *place.parents) if x.name in (top, f"{top}.py"))
        return next((each for each in homes if each in self._imported_from), None)


def label(settings: ModelSettings) -> str:
    version = f" version {quote(settings.version)}" if settings.version else ""
    return f"the model {quote(settings.name)}{version}"


def _settings(document: Document, folder: Path) -> ModelSettings:
    """MLServer's own reader takes no byte order mark, and no other letter case."""
    keys = normal_keys(document.value)
    if isinstance(given := keys.get("parameters"), dict):
        known = ModelParameters.model_fields
        tidy = {normal_key(k) if normal_key(k) in known else k: x for k, x in given.items()}
        if type(version := tidy.get("version")) is int:
            tidy["version"] = str(version)
        keys["parameters"] = tidy
    try:
        settings = ModelSettings(**{key: x for key, x in keys.items() if not key.startswith("_")})
        settings.parameters = settings.parameters or ModelParameters()
    except (ValueError, TypeError) as error:
        place, problem = first_problem(error)
        raise document.error(place, problem) from None
    settings.name = settings.name or folder.name
    settings.parameters.uri = settings.parameters.uri or str(folder)
    return settings

"""The models that a folder has on disk: their settings and their classes."""

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlserver import MLModel
from mlserver.settings import ModelParameters, ModelSettings

from cortex.compat.mlserver.messages import first_problem
from cortex.compat.mlserver.modules import Modules, forget_shared, modules_of
from cortex.compat.mlserver.settings import IMPLEMENTATION, model_files, read_keys
from cortex.config.document import Document
from cortex.config.validation import normal_key, normal_keys
from cortex.core.predictor.async_code import before_the_loop, running_loop
from cortex.core.predictor.base import user_code
from cortex.lib.errors import SpecError, StartError, UserCodeError
from cortex.lib.wording import quote, suggest


class Repository:
    def __init__(self, target: Path) -> None:
        self.root = target.parent if target.is_file() else target
        self._target = target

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

    def implementation(self, settings: ModelSettings, *, anew: bool) -> tuple[Any, Modules]:
        """Import a model's class, and return it with the model's modules, or raise UserCodeError.

        The modules in a model's own folder are run afresh. With `anew`, so is a shared class's.
        """
        path, source = settings.implementation_, settings._source or IMPLEMENTATION
        module_name, _, name = path.strip().replace(":", ".").rpartition(".")
        if not module_name:
            raise UserCodeError(f'{source}: expected "module.Class", got {quote(path)}')
        folder = Path(settings._source).parent if settings._source else self.root
        importlib.invalidate_caches()
        modules = modules_of(folder, module_name)
        if anew and not modules.has(module_name.partition(".")[0]):
            forget_shared(module_name)

        def attempt() -> Any:
            with user_code(f"importing {quote(module_name)} for {source}"), modules.running():
                return modules.import_module(module_name)

        running_loop()  # so that the module runs on this thread, and sees that loop
        module = before_the_loop(attempt)
        if not isinstance(found := getattr(module, name, None), type):
            classes = [
                key
                for key, x in vars(module).items()
                if isinstance(x, type) and issubclass(x, MLModel) and x is not MLModel
            ]
            problem = f"{quote(module_name)} has no class {quote(name)}; {suggest(name, classes)}"
            raise UserCodeError(f"{source}: {problem}")
        return found, modules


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

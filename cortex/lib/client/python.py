"""The `python_client` that a predictor is given: its own `load_model` does the loading."""

import threading
from collections.abc import Callable
from typing import Any

from cortex.lib.client.base import Client
from cortex.lib.model.catalogue import LATEST, Catalogue, ModelVersion
from cortex.lib.spec.api_spec import ApiSpec


class PythonClient(Client):
    def __init__(self, catalogue: Catalogue, spec: ApiSpec) -> None:
        super().__init__(catalogue, spec)
        self._load: Callable[[str], Any] | None = None
        self._loaded: dict[ModelVersion, Any] = {}
        # Each guards one entry of _loaded, so that a loaded model waits for no other.
        self._locks: dict[ModelVersion, threading.RLock] = {}

    def set_load_method(self, load: Callable[[str], Any]) -> None:
        self._load = load

    def get_model(self, model_name: str | None = None, model_version: str = LATEST) -> Any:
        """What `load_model` returned for that version, which is loaded on first use."""
        if self._load is None:
            raise RuntimeError("get_model cannot load in __init__; call it in predict")
        version = self._use(model_name, model_version)
        if version not in self._loaded:
            with self._locks.setdefault(version, threading.RLock()):
                if version not in self._loaded:
                    self._loaded[version] = self._load(str(version.folder))
        return self._loaded[version]

"""The `python_client` that a predictor is given: its own `load_model` does the loading."""

from collections.abc import Callable
from typing import Any

from cortex.lib.client.base import Client
from cortex.lib.client.versions import LATEST, NOT_LOADED


class PythonClient(Client):
    load: Callable[[str], Any] | None = None

    def set_load_method(self, load: Callable[[str], Any]) -> None:
        self.load = load

    def get_model(self, model_name: str | None = None, model_version: str = LATEST) -> Any:
        """What `load_model` returned for that version."""
        if self.load is None or (model := self._use(model_name, model_version).own) is NOT_LOADED:
            raise RuntimeError("get_model cannot load in __init__; call it in predict")
        return model

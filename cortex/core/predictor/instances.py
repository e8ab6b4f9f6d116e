"""Builds a predictor class: once, or for each version if its constructor takes the model."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from cortex.core.predictor.base import Predictor
from cortex.core.predictor.calling import OnThread
from cortex.core.predictor.cortex_class import PredictorClass
from cortex.core.predictor.tracebacks import user_traceback
from cortex.lib.client.clients import PythonClient
from cortex.lib.errors import UserCodeError
from cortex.lib.log import logger
from cortex.lib.threads import ThreadPool
from cortex.models.context import ModelContext
from cortex.models.version import LATEST, ModelVersion


class Instances:
    """`plain` is the predictor less its handlers. Each method raises StartError."""

    def __init__(
        self,
        cls: PredictorClass,
        plain: Predictor,
        offered: Mapping[str, object],
        on_thread: OnThread,
    ) -> None:
        self._on_thread = on_thread
        self._class = cls
        self._offered = offered
        self._is_per_version = "model_path" in cls.arguments
        self._plain = replace(
            plain, takes_batches=cls.takes_batches, is_per_version=self._is_per_version
        )
        takes_client = "python_client" in cls.arguments
        self._client = plain.client if isinstance(plain.client, PythonClient) else None
        self._client = self._client if takes_client else None
        self.loads_models = takes_client and not self._is_per_version  # so only once it is built

    def build(self) -> Predictor:
        if self._plain.is_per_version:
            return self._plain
        context = ModelContext(is_live=False)
        predictor, instance = self._build(self._plain, self._offered, context)
        if self._client:
            self._client.set_load_method(instance.load_model)
        kept = next((each.edition for each in context.used if context.is_exposed), None)
        if not (kept and predictor.model):
            return predictor
        # This instance serves the version that is loaded, and each later one gets its own.
        logger.info("the constructor takes the model from its client, so it runs for each version")
        self._is_per_version = True
        return replace(predictor, kept=kept, is_per_version=True)

    def finish(self, version: ModelVersion) -> None:
        """The predictor's part in loading a version."""
        load = self._client.load if self._client else None
        if self._is_per_version:
            # With a thread of its own, it can be built while the instance before it serves.
            thread = ThreadPool("cortex-predictor", 1) if self._on_thread else None
            version.predictor = replace(self._plain, thread=thread)
            context = ModelContext(is_live=False)
            context.leases[version.name, LATEST] = version
            context.leases[version.name, version.version] = version
            config = copy.deepcopy(self._offered["config"])  # a constructor may pop its keys
            offered = {**self._offered, "config": config, "model_path": str(version.folder)}
            version.predictor, instance = self._build(version.predictor, offered, context)
            if self._client:
                load = instance.load_model
                self._client.set_load_method(str)  # the client is not to keep an instance alive
        if load:
            version.own = _load_model(load, version)

    def _build(
        self, plain: Predictor, offered: Mapping[str, object], context: ModelContext
    ) -> tuple[Predictor, Any]:
        own = plain.thread
        on_thread: OnThread = (lambda task: own.submit(task).result()) if own else self._on_thread
        try:
            handlers, instance = context.run(self._class.build, offered, on_thread)
        finally:
            context.end()
        return replace(plain, handlers=handlers), instance


def _load_model(load: Callable[[str], Any], version: ModelVersion) -> Any:
    try:
        return load(str(version.folder))
    except (Exception, SystemExit) as error:
        problem = f"load_model failed on version {version.version}:\n{user_traceback(error)}"
        raise UserCodeError(problem) from (error if isinstance(error, Exception) else None)

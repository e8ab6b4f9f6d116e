"""Defines `Api`, whose `submit` is the only way for a request to reach the predictor."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from time import monotonic
from typing import Any, Protocol

from cortex.config.spec import ApiSpec
from cortex.core.capture import Capture
from cortex.core.context import PREDICT, Handler, RequestContext
from cortex.core.drift import DriftMonitor
from cortex.core.executor import Executor
from cortex.core.http import HttpRequest, Translators
from cortex.core.predictor.base import Predictor
from cortex.lib.client.settings import LATEST
from cortex.lib.errors import UnknownModel, UnknownOperation, WouldBlock
from cortex.lib.log import RateLimit, logger
from cortex.lib.metrics.prometheus import Outcome
from cortex.lib.metrics.recorder import Recorder
from cortex.lib.wording import quote
from cortex.models.context import CallTree
from cortex.models.registry import ModelRegistry, ModelRepository

# `?debug=true` is logged for a burst of requests, and after that for one in each interval.
DEBUG_BURST, DEBUG_SECONDS = 20, 0.5


class Api:
    """Holds a predictor with its models, and the executor that runs its requests."""

    def __init__(
        self,
        spec: ApiSpec,
        predictor: Predictor,
        executor: Executor,
        models: ModelRegistry,
        recorder: Recorder,
        drift: DriftMonitor,
    ) -> None:
        self.spec = spec
        self.executor = executor
        self.capture: Capture | None = None
        self.translators = Translators()
        self.needs_key = False  # the server asks its callers for an API key
        self.state_dir: Path | None = None  # the server's, where the console finds jobs
        self.served: Sequence[Api] = ()  # all of the server's APIs that take requests
        self.only_called: Sequence[Api] = ()  # those that it calls, and that take no requests
        self.tracer: StepTracer | None = None
        self.calls_without_request = 0  # by other APIs, from threads that user code has started
        self.models = models
        models.code_signature = predictor.declared.signature if predictor.has_code else None
        self.recorder = recorder
        self.drift = drift
        self.ready = True  # false while the TF Serving that runs its models cannot be reached
        self.repository: ModelRepository = predictor.repository or models
        self.admin: Admin = LocalAdmin(self.repository)
        # Whether `submit` is sure to be quick. A user's validator or TF Serving may take any time.
        self.prepares_quickly = not (predictor.has_validators or spec.predictor.tf_serving)
        self._predictor = predictor
        self._debug_requests = RateLimit(DEBUG_BURST, DEBUG_SECONDS)
        self._debug_warnings = RateLimit(1, 60.0)
        configured = spec.predictor.models
        self._default_model: str | None = None  # for a request that names none
        named = configured.named if configured and not configured.folder else ()
        if len(named) == 1 and not spec.predictor.code:
            self._default_model = named[0].name

    def submit(
        self, context: RequestContext, adapt: Callable[[Handler], Handler] | None = None
    ) -> None:
        """Check a request on this thread, and queue it. Its outcome goes to `context.on_done`.

        Raises HTTPError if the request is refused. Raises WouldBlock if its model has to be
        loaded and `context.may_block` is false; it can then be submitted again. `adapt` returns
        a handler to use in place of the predictor's.
        """
        started, context.api = context.since or monotonic(), self.spec.name
        if self.spec.calls:
            context.steps = {}
            context.tree = context.tree or CallTree(seconds=[] if context.debug else None)
        try:
            context.predictor = predictor = self._choose(context)
            if (handler := predictor.handlers.get(context.operation)) is None:
                raise UnknownOperation(f"the predictor has no {quote(context.operation)} operation")
            context.handler = handler = adapt(handler) if adapt else handler
            if context.debug:
                context.debug = self._may_debug()
            context.item = handler.prepare(context)
            if self.drift.is_observing and context.is_live and context.operation == PREDICT:
                self.drift.observe(context)
        except BaseException as error:
            if not isinstance(error, WouldBlock):
                context.end(has_failed=True)
            raise
        finally:
            context.since = monotonic()
            context.timings.decode += context.since - started
        context.may_block = True  # from here on it runs on the executor's thread
        self.executor.submit(context)

    def predictor(self, model: str | None = None, version: str | None = None) -> Predictor:
        """Return a model's predictor, or with no `model` the API's own. Raises HTTPError."""
        return self._predictor if model is None else self.predictor_for(model, version)

    def predictor_for(self, model: str | None, version: str | None) -> Predictor:
        """Return the predictor that answers a request for this model. Raises HTTPError.

        Unlike in `predictor`, no `model` means a repository's only one.
        """
        if repository := self._predictor.repository:
            return repository.predictor(model, version)
        self.models.require(model)
        return self._predictor

    def visible_to(self, request: HttpRequest) -> Sequence["Api"]:
        """Return the APIs that a request asks about: this one, or all if it is to the server."""
        return [self] if request.api else self.served

    def close(self, flush_seconds: float = 0.0) -> None:
        """Stop looking for new model versions, and write the captured requests that are left."""
        self.models.close()
        if self.capture:
            self.capture.close(flush_seconds)

    def _choose(self, context: RequestContext) -> Predictor:
        """Return the predictor that is to answer, and lease the version that is asked for."""
        predictor = self.predictor_for(context.model, context.version)
        name, version = predictor.model, context.version or LATEST
        if name is None and (asked := context.model or self._default_model) in self.models.models:
            name = context.chosen_model = asked
        if name is None:
            if version != LATEST and self._predictor.repository is None:
                has_models = self.models.models
                advice = "choose a model with ?model=" if has_models else "there is no model"
                raise UnknownModel(f"no version {quote(version)}: {advice}")
            return predictor
        context.pins[name] = version
        if not predictor.has_code or predictor.is_per_version:
            return context.acquire(self.models, name).predictor or predictor
        # Lease the version before the request is queued, so that no other request waits while it
        # loads. A single model's first `load_model` is left to the call, whose thread it may need.
        if (
            self.models.is_caching
            or context.chosen_model
            or self.models.of(name).is_loaded(version)
        ):
            context.acquire(self.models, name)
        if self.models.is_caching:  # a queued request must not keep the running one's model out
            context.release()
        return predictor

    def _may_debug(self) -> bool:
        if not (allowed := self._debug_requests.allows()) and self._debug_warnings.allows():
            logger.warning(
                "too many requests ask for debug; %g a second are logged", 1 / DEBUG_SECONDS
            )
        return allowed


class StepTracer(Protocol):
    """Records a span for each call that another API makes."""

    def begin_step(self, name: str) -> Any:
        """Start the span of a call to the API of that name, as a child of the current span."""

    def scope(self, span: Any) -> AbstractContextManager[object]:
        """Return a context in which that span is the current one."""

    def end(self, span: Any, outcome: Outcome) -> None:
        """End a span."""


class Admin(Protocol):
    """Changes what all of a server's workers serve. Each method returns once that is done."""

    def switch(self, name: str, is_on: bool) -> None:
        """Load or unload a model. Raises HTTPError."""

    def reconfigure(self, model_list: bytes) -> None:
        """Replace the models with those of a ModelServerConfig. Raises HTTPError."""


class LocalAdmin:
    """Implements `Admin` for a process with no supervisor."""

    def __init__(self, repository: ModelRepository) -> None:
        self._repository = repository

    def switch(self, name: str, is_on: bool) -> None:
        if is_on:
            self._repository.load(name, True)
        else:
            self._repository.unload(name)

    def reconfigure(self, model_list: bytes) -> None:
        raise UnknownOperation("only `cortex serve` can replace its list of models")

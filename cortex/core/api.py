"""One served API. `Api.submit` is the only way for a request to reach its predictor."""

from time import monotonic

from cortex.config.spec import ApiSpec
from cortex.core.capture import Capture
from cortex.core.context import RequestContext
from cortex.core.directory import Admin, Alone, ModelRepository, OwnDirectory
from cortex.core.executor import Executor
from cortex.core.predictor.base import Predictor
from cortex.lib.errors import UnknownModel, UnknownOperation, WouldBlock
from cortex.lib.log import RateLimit, logger
from cortex.lib.metrics.recorder import Recorder
from cortex.lib.wording import quote
from cortex.models.registry import Supply
from cortex.models.version import LATEST, Catalogue

# `?debug=true` is logged for so many requests at once, and then for one in so many seconds.
DEBUG_BURST, DEBUG_SECONDS = 20, 0.5


class Api:
    """A predictor with its models, and the executor that runs its requests."""

    def __init__(
        self,
        spec: ApiSpec,
        predictor: Predictor,
        executor: Executor,
        catalogue: Catalogue,
        recorder: Recorder,
        supply: Supply | None = None,
    ) -> None:
        self.spec = spec
        self.executor = executor
        self.supply = supply  # None: it has no models
        self.capture: Capture | None = None
        self.desk: object | None = None  # takes work for later, in a server that offers that
        self.catalogue = catalogue
        self.recorder = recorder
        self.record = recorder.record
        self.ready = True
        self.directory: ModelRepository = predictor.directory or OwnDirectory(
            spec, predictor, catalogue, supply
        )
        self.admin: Admin = Alone(self.directory)
        # A user's validator may take any time, and so may a question to TF Serving.
        self.prepares_quickly = not (predictor.has_validators or spec.predictor.tf_serving)
        self._own = predictor
        self._debug_requests = RateLimit(DEBUG_BURST, DEBUG_SECONDS)
        self._debug_warnings = RateLimit(1, 60.0)
        models = spec.predictor.models
        self._is_caching = bool(models and models.caching)
        is_single = models and len(models.named) == 1 and not (models.folder or spec.predictor.code)
        self._only = models.named[0].name if models and is_single else None  # so none need be named

    def submit(self, context: RequestContext) -> None:
        """Check a request on this thread, and queue it. Its outcome goes to `context.on_done`.

        Raises HTTPError if the request is refused. Raises WouldBlock if its model has to be
        loaded and `context.may_block` is false; it can then be submitted again.
        """
        started = context.since or monotonic()
        try:
            context.predictor = predictor = self._choose(context)
            if (handler := predictor.handlers.get(context.operation)) is None:
                raise UnknownOperation(f"the predictor has no {quote(context.operation)} operation")
            context.handler = handler
            if context.debug:
                context.debug = self._may_debug()
            context.item = handler.prepare(context)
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
        return self._own if model is None else self.directory.predictor(model, version)

    def close(self, flush_seconds: float = 0.0) -> None:
        """Stop following the models, and write the captured requests that are left."""
        if self.supply:
            self.supply.close()
        if self.capture:
            self.capture.close(flush_seconds)

    def _choose(self, context: RequestContext) -> Predictor:
        """Return the predictor that is to answer, and lease the version that is asked for."""
        predictor = self.directory.predictor(context.model, context.version)
        name, version = predictor.model, context.version or LATEST
        if name is None and (asked := context.model or self._only) in self.catalogue.models:
            name = context.chosen_model = asked
        if name is None:
            if version != LATEST and self._own.directory is None:
                has_models = self.catalogue.models
                advice = "choose a model with ?model=" if has_models else "there is no model"
                raise UnknownModel(f"no version {quote(version)}: {advice}")
            return predictor
        context.pins[name] = version
        if not predictor.has_code or predictor.is_per_version:
            return context.lease(self.catalogue, name).predictor or predictor
        # Lease it before the request is queued, so that no other waits while the model loads.
        # A lone model's first `load_model` is left to the call, whose thread it may need.
        if self._is_caching or context.chosen_model or self.catalogue.of(name).is_loaded(version):
            context.lease(self.catalogue, name)
        if self._is_caching:  # the call that is running may need the room
            context.let_go()
        return predictor

    def _may_debug(self) -> bool:
        if not (allowed := self._debug_requests.allows()) and self._debug_warnings.allows():
            logger.warning(
                "too many requests ask for debug; %g a second are logged", 1 / DEBUG_SECONDS
            )
        return allowed

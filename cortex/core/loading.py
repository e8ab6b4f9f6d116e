"""Builds an `Api` from its spec: its models, its predictor and the recorder of its metrics."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

from msgspec.structs import asdict, replace

from cortex.config import plugins
from cortex.config.options import LoadOptions
from cortex.config.spec import ApiSpec
from cortex.core.api import Api
from cortex.core.drift import DriftMonitor
from cortex.core.dry_run import dry_run
from cortex.core.executor import Executor
from cortex.core.predictor.base import Predictor, PredictorFactory
from cortex.core.predictor.classes import class_factory, task_factory
from cortex.core.predictor.model import model_factory
from cortex.core.predictor.source import PredictorSource
from cortex.core.project import Project
from cortex.lib.examples import Example, read_examples
from cortex.lib.log import logger
from cortex.lib.metrics.client import MetricsClient
from cortex.lib.metrics.recorder import Recorder
from cortex.lib.metrics.statsd import Address, StatsdWriter
from cortex.lib.metrics.tracker import ClassRegistry, Tracker
from cortex.lib.storage import urls
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.stores import Stores
from cortex.models.gate import Gate
from cortex.models.loader import ModelOptions
from cortex.models.project_digest import ProjectDigest, digest_project
from cortex.models.registry import ModelRegistry
from cortex.models.version import ModelVersion, Revision


class ApiLoader:
    """Loads one API, in the steps `open`, `start` and `confirm`. Each raises StartError.

    An API that runs only in jobs needs a `job_spec` for its predictor. Without one, its models are
    fetched and its code is checked, but it gets no predictor.
    """

    def __init__(
        self,
        spec: ApiSpec,
        project: Project | None,
        recorder: Recorder,
        options: ModelOptions,
        job_spec: Mapping[str, object] | None = None,
        *,
        is_gated: bool = True,
    ) -> None:
        self.spec, self.models = spec, ModelRegistry(spec)
        self.examples: list[Example] = []  # the project's, if they are to be run
        self.is_gated = is_gated
        self._executor = executor = Executor(spec, recorder, has_code=spec.predictor.has_code)
        self._recorder = recorder
        on_thread = executor.run_task if spec.predictor.threads == 1 else None
        self._source = PredictorSource(
            spec, project, self.models, options, recorder.metrics_client, on_thread, job_spec
        )
        self._drift = drift = DriftMonitor(spec, self.models, recorder, is_job=options.is_job)
        self._factory: PredictorFactory | None = None
        # It has no predictor until `build`, which replaces it.
        self.api = Api(spec, Predictor(has_code=False), executor, self.models, recorder, drift)

    def open(self, called: Mapping[str, object], loaded: Collection[str]) -> None:
        """Fetch the models, and import and check the code, which is to get `called` as `apis`.

        `loaded` names all the APIs that this process runs.
        """
        spec, models, source = self.spec, self.models, self._source
        source.called = called
        # A module of plain functions fetches its own file, which has no versions.
        if spec.predictor.models and not source.is_function_module:
            models.open(source.options, lambda: source.names, _project_digest(source, loaded))
        factory = _predictor_factory(source) if spec.predictor.has_code else model_factory(source)
        self._drift.open(source.folder)

        def on_load(version: ModelVersion) -> None:
            if factory.on_load:
                factory.on_load(version)
            self._drift.on_load(version)

        if models.is_open:
            models.on_load(on_load)
        if source.job_spec is not None or not spec.runs_only_in_jobs:
            self._factory = factory
            if self.is_gated and (path := source.examples_file):
                self.examples = read_examples(path, str(spec.examples))

    def build(self) -> None:
        """Run the predictor's constructor, and make `api` anew with the result."""
        assert self._factory is not None
        predictor = self._factory.build()
        self.api = Api(
            self.spec, predictor, self._executor, self.models, self._recorder, self._drift
        )

    def start(self, build: Callable[[], None], check_callers: Callable[[Revision], int]) -> None:
        """Load the first versions, have `build` make the predictor, and run the examples.

        If a version fails, the one before it takes its place, and `build` is called again.
        """

        def build_with_gate() -> Gate | None:
            build()
            has_single_model = self.api.predictor().model is not None
            gate = Gate(partial(dry_run, self.api), self.examples, has_single_model, check_callers)
            return gate if self.is_gated else None

        if self._factory is None:
            return
        if self.models.is_open:
            self.models.start(build_with_gate, is_lazy=self._factory.loads_models)
        elif gate := build_with_gate():
            gate.check_project()
            if count := len(gate.examples):
                logger.info("%d of %d examples have passed", count, count)

    def confirm(self) -> None:
        """Report the versions that have passed, once no caller's examples can refuse them."""
        if self._factory and self.models.is_open:
            self.models.validator.confirm_start()


def _predictor_factory(source: PredictorSource) -> PredictorFactory:
    """Return the factory for the kind of code that the API has."""
    predictor = source.spec.predictor
    if predictor.convention:
        plugin = plugins.BUILD_PREDICTOR[predictor.convention.name]
    elif predictor.has_handlers or source.is_function_module:
        plugin = plugins.BUILD_FROM_FUNCTIONS
    else:
        return task_factory(source) if source.spec.kind == "task" else class_factory(source)
    return PredictorFactory(partial(plugins.load(plugin), source))


def _project_digest(source: PredictorSource, loaded: Collection[str]) -> ProjectDigest | None:
    """Return the project's digest, by which a refused version gets another try if it changes.

    With None, every stored refusal holds. So it is for a job with its own config, which would
    otherwise pass for a changed project.
    """
    options = source.options
    if options.state_dir is None or (source.job_spec and source.job_spec.get("config")):
        return None
    digest = digest_project(source.spec, source.folder, options.cache.root, options.state_dir)
    return replace(digest, absent_callers=tuple(x for x in source.spec.callers if x not in loaded))


def model_options(
    cache: DownloadCache, options: LoadOptions, threads: int, state_dir: Path | None
) -> ModelOptions:
    """Return the options for loading models in a process with no supervisor."""
    return ModelOptions(
        cache=cache,
        threads=threads,
        model_dir=options.model_dir,
        state_dir=state_dir,
        connect=None,
        allow_pickle=options.allow_pickle,
        owns_tf_serving=options.owns_tf_serving,
    )


def start_recorder(spec: ApiSpec, address: Address, stores: Stores, state_dir: Path) -> Recorder:
    """Return a recorder that sends to statsd, and keeps the predicted classes in storage."""
    logger.info("the metrics of %s go to statsd at %s:%d", spec.name, *address)
    classes = None
    if spec.tracker and spec.tracker.model_type == "classification":
        inside = spec.metrics.classes_folder.format(id=spec.id)
        folder = urls.join(spec.state_root(state_dir), inside)
        classes = ClassRegistry(stores.of(folder), folder, spec.tracker.max_classes)
    statsd = StatsdWriter(address, spec.statsd.tag_sets, **asdict(spec.statsd.names))
    return Recorder(statsd, MetricsClient(address), _tracker(spec), classes)


def silent_recorder(spec: ApiSpec) -> Recorder:
    """Return a recorder that sends and stores nothing, for an API that serves no callers."""
    statsd = StatsdWriter(None, (), **asdict(spec.statsd.names))
    return Recorder(statsd, MetricsClient(None), _tracker(spec), None)


def _tracker(spec: ApiSpec) -> Tracker | None:
    if spec.tracker is None:
        return None
    is_classifier = spec.tracker.model_type == "classification"
    return Tracker(spec.tracker.key, is_classifier, spec.metrics.tracks_rows)

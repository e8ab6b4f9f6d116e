"""Builds an `Api` from its spec: its models, its predictor and the recorder of its metrics."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from msgspec.structs import asdict

from cortex.config import plugins
from cortex.config.options import LoadOptions
from cortex.config.spec import ApiSpec
from cortex.core.api import Api
from cortex.core.dry_run import dry_run
from cortex.core.executor import Executor
from cortex.core.predictor.base import Predictor, PredictorFactory
from cortex.core.predictor.classes import class_factory, task_factory
from cortex.core.predictor.model import model_factory
from cortex.core.predictor.source import PredictorSource
from cortex.core.project import Project
from cortex.lib.examples import EXAMPLES, examples_in, read_examples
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
from cortex.models.records import ProjectDigest, digest_project
from cortex.models.registry import ModelRegistry


def load_api(
    spec: ApiSpec,
    project: Project | None,
    recorder: Recorder,
    options: ModelOptions,
    job_spec: Mapping[str, object] | None = None,
    *,
    is_gated: bool = True,
) -> Api:
    """Load the models and the predictor, and run the examples if `is_gated`. Raises StartError.

    An API that runs only in jobs needs a `job_spec` for its predictor. Without one, its models are
    fetched and its code is checked, but the result has no predictor.
    """
    executor = Executor(spec, recorder, has_code=spec.predictor.has_code)
    models = ModelRegistry(spec)
    on_thread = executor.run_task if spec.predictor.threads == 1 else None
    source = PredictorSource(
        spec, project, models, options, recorder.metrics_client, on_thread, job_spec
    )
    try:
        return _load_steps(source, executor, recorder, is_gated=is_gated)
    except BaseException:
        models.close()  # The process may live on, as after a failed `cortex.load`.
        raise


def _load_steps(
    source: PredictorSource,
    executor: Executor,
    recorder: Recorder,
    *,
    is_gated: bool,
) -> Api:
    spec, models = source.spec, source.models

    # 1. Fetch the models. A module of plain functions fetches its own file, which has no versions.
    if spec.predictor.models and not source.is_function_module:
        models.open(source.options, lambda: source.names, _project_digest(source))

    # 2. Import the user's code, and check that it has the form of a predictor.
    factory = _predictor_factory(source) if spec.predictor.has_code else model_factory(source)
    if models.is_open and factory.on_load:
        models.on_load(factory.on_load)
    if spec.runs_only_in_jobs and source.job_spec is None:
        return api_without_predictor(spec, recorder, models)

    # 3. Build the predictor and run the examples. If a model's version fails, the registry falls
    # back on the one before it, and calls this again.
    api: Api

    def build() -> Gate | None:
        nonlocal api
        api = Api(spec, factory.build(), executor, models, recorder)
        return _gate(api, source) if is_gated else None

    if models.is_open:
        models.start(build, is_lazy=factory.loads_models)
    elif gate := build():
        gate.check_project()
        if count := len(gate.examples):
            logger.info("%d of %d examples have passed", count, count)
    return api


def api_without_predictor(
    spec: ApiSpec, recorder: Recorder, models: ModelRegistry | None = None
) -> Api:
    """Return an API that answers no requests, as other processes run the work that it accepts."""
    executor = Executor(spec, recorder, has_code=False)
    return Api(spec, Predictor(has_code=False), executor, models or ModelRegistry(spec), recorder)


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


def _gate(api: Api, source: PredictorSource) -> Gate:
    """Return the gate that runs examples on each model version before it may serve."""
    path = examples_in(source.folder) if source.folder else None
    examples = read_examples(path, EXAMPLES) if path else []
    return Gate(partial(dry_run, api), examples, api.predictor().model is not None)


def _project_digest(source: PredictorSource) -> ProjectDigest | None:
    """Return the project's digest, by which a refused version gets another try if it changes.

    With None, every stored refusal holds. So it is for a job with its own config, which would
    otherwise pass for a changed project.
    """
    options = source.options
    if options.state_dir is None or (source.job_spec and source.job_spec.get("config")):
        return None
    return digest_project(source.spec, source.folder, options.cache.root, options.state_dir)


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
    logger.info("metrics go to statsd at %s:%d", *address)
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

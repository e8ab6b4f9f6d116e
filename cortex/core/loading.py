"""Builds an `Api` from its spec: fetches the models, builds the predictor and runs the examples."""

from collections.abc import Mapping
from functools import partial

from cortex.config import plugins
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
from cortex.lib.metrics.recorder import Recorder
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
    has_code = spec.predictor.code is not None or spec.predictor.has_handlers
    executor, models = Executor(spec, recorder, has_code=has_code), ModelRegistry(spec)
    on_thread = executor.run_task if spec.predictor.threads == 1 else None
    source = PredictorSource(
        spec, project, models, options, recorder.metrics_client, on_thread, job_spec
    )
    try:
        return _load_steps(source, executor, recorder, has_code=has_code, is_gated=is_gated)
    except BaseException:
        models.close()  # The process may live on, as after a failed `cortex.load`.
        raise


def _load_steps(
    source: PredictorSource,
    executor: Executor,
    recorder: Recorder,
    *,
    has_code: bool,
    is_gated: bool,
) -> Api:
    spec, models = source.spec, source.models

    # 1. Fetch the models. A module of plain functions fetches its own file, which has no versions.
    if spec.predictor.models and not source.is_function_module:
        models.open(source.options, lambda: source.names, _project_digest(source))

    # 2. Import the user's code, and check that it has the form of a predictor.
    factory = _predictor_factory(source) if has_code else model_factory(source)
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
    nothing = Predictor({}, None, None, lambda: None, has_code=False)
    executor = Executor(spec, recorder, has_code=False)
    return Api(spec, nothing, executor, models or ModelRegistry(spec), recorder)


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
    """Return the gate, with the project's own examples."""
    path = examples_in(source.folder) if source.folder else None
    examples = read_examples(path, EXAMPLES) if path else []
    return Gate(partial(dry_run, api), examples, api.predictor().model is not None)


def _project_digest(source: PredictorSource) -> ProjectDigest | None:
    """Return what identifies this project in a record of refusals, or None to heed them all.

    A job's own config is no change to the project, so such a job heeds every refusal.
    """
    options = source.options
    if options.state_dir is None or (source.job_spec and source.job_spec.get("config")):
        return None
    return digest_project(source.spec, source.folder, options.cache.root, options.state_dir)

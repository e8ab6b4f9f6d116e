"""From a spec to an `Api`: models, client, predictor, gate."""

import copy
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from cortex.compat.cortex.functions import adapt_handlers, adapt_module
from cortex.config import plugins
from cortex.config.models import handed_over
from cortex.config.predictor_spec import CLASS_NAMES
from cortex.config.spec import ApiSpec
from cortex.core.api import Api
from cortex.core.context import PREDICT, Handler
from cortex.core.dry_run import dry_run
from cortex.core.executor import Executor
from cortex.core.payloads.annotations import declared_signature, has_validators
from cortex.core.predictor.base import Predictor
from cortex.core.predictor.calling import OnThread
from cortex.core.predictor.classes import Instances, PredictorClass, TaskClass
from cortex.core.predictor.importing import import_predictor
from cortex.core.predictor.model import model_predictor, require_json_form
from cortex.core.project import Project
from cortex.lib.client.clients import ModelClient
from cortex.lib.errors import SpecError
from cortex.lib.examples import EXAMPLES, examples_in, first_example, read_examples
from cortex.lib.log import logger
from cortex.lib.metrics.recorder import Recorder
from cortex.models.discovery import file_or_folder
from cortex.models.gate import Gate
from cortex.models.loader import LoadOptions
from cortex.models.records import ProjectDigest, digest_project
from cortex.models.registry import ModelRegistry


def load_api(
    spec: ApiSpec,
    project: Project | None,
    recorder: Recorder,
    setting: LoadOptions,
    job_spec: Mapping[str, object] | None = None,
    *,
    is_gated: bool = True,
    is_thorough: bool = False,
) -> Api:
    """Load the models and the predictor, and run the examples. Raises StartError."""
    loader = _Loader(spec, setting, recorder, project, is_gated, job_spec)
    if spec.runs_only_in_jobs and job_spec is None:
        loader.inspect()
        return api_without_predictor(spec, recorder)
    return loader.load(is_thorough)


def api_without_predictor(spec: ApiSpec, recorder: Recorder) -> Api:
    """Return an API that only accepts work, which other processes then run."""
    nothing = Predictor({}, None, None, lambda: None, has_code=False)
    return Api(
        spec, nothing, Executor(spec, recorder, has_code=False), ModelRegistry(spec), recorder
    )


class _Loader:
    def __init__(
        self,
        spec: ApiSpec,
        setting: LoadOptions,
        recorder: Recorder,
        project: Project | None,
        is_gated: bool,
        job_spec: Mapping[str, object] | None,
    ) -> None:
        self._job_spec = job_spec
        self._spec = spec
        self._setting = setting
        self._recorder = recorder
        self._project = project
        self._is_gated = is_gated
        self._config = copy.deepcopy(dict(spec.predictor.config))
        self._models = ModelRegistry(spec)
        self._api: Api | None = None
        has_code = spec.predictor.code is not None or spec.predictor.has_handlers
        self._has_code = has_code or spec.predictor.models is None
        self._executor = Executor(spec, recorder, has_code=self._has_code)
        self._on_thread: OnThread = self._executor.run_task if spec.predictor.threads == 1 else None

    def load(self, is_thorough: bool) -> Api:
        spec = self._spec
        if spec.predictor.models is None or self._is_module():
            if gate := self._assemble(self._blueprint()[0]):
                gate.check_project()
                if gate.examples:
                    logger.info("%d of %d examples have passed", *[len(gate.examples)] * 2)
        else:
            is_job = self._job_spec is not None
            options = replace(self._setting, is_thorough=is_thorough, is_job=is_job)
            self._models.open(options, lambda: self._names, self._stamp())
            build, is_lazy = self._blueprint()
            self._models.start(partial(self._assemble, build), is_lazy=is_lazy)
        assert self._api is not None
        return self._api

    def inspect(self) -> None:
        if self._spec.predictor.models:
            self._models.open(self._setting, lambda: self._names)
        self._blueprint()

    def _stamp(self) -> ProjectDigest | None:
        """Return what identifies this project in a record of refusals, or None to heed them all.

        A job's own config is no change to the project, so such a job heeds every refusal.
        """
        state_dir = self._setting.state_dir
        if state_dir is None or (self._job_spec and self._job_spec.get("config")):
            return None
        return digest_project(self._spec, self._home, self._setting.cache.root, state_dir)

    def _assemble(self, build: Callable[[], Predictor]) -> Gate | None:
        predictor = build()
        self._api = api = Api(self._spec, predictor, self._executor, self._models, self._recorder)
        if not self._is_gated:
            return None
        path = examples_in(self._home) if self._home else None
        examples = read_examples(path, EXAMPLES) if path else []
        return Gate(partial(dry_run, api), examples, predictor.model is not None)

    def _blueprint(self) -> tuple[Callable[[], Predictor], bool]:
        """What builds the predictor, and whether no version can be loaded before that."""
        spec, models, code = self._spec, self._models, self._spec.predictor.code
        lone, client = models.single, models.loader.client if models.is_open else None
        if client and not self._has_code:
            tracked = spec.tracker.key if spec.tracker else None
            models.on_load(partial(require_json_form, tracked))
            bare = model_predictor(models, client, lone)
            given = self._example()
            return lambda: replace(bare, example=lambda: given or bare.example()), False

        example = self._example()
        plain = Predictor({}, lone, client, lambda: example)
        plain = replace(plain, declared=declared_signature(spec.predictor))
        if convention := spec.predictor.convention:
            assert self._project is not None
            build = plugins.load(plugins.BUILD_PREDICTOR[convention.name])
            parts = spec, self._project, plain, self._recorder.metrics_client, self._on_thread
            return partial(build, *parts), False
        if spec.predictor.has_handlers or self._is_module():
            adapt = self._handlers if spec.predictor.has_handlers else self._module
            return lambda: self._announce(replace(plain, handlers={PREDICT: adapt()})), False
        offered = {"config": self._config, "metrics_client": self._recorder.metrics_client}
        if self._job_spec:
            offered["job_spec"] = copy.deepcopy(self._job_spec)
        if spec.kind == "task" and code:
            task = TaskClass(self._names, code, {"job_spec": None} | offered)
            return lambda: replace(plain, handlers={PREDICT: task.build(self._on_thread)}), False
        kind = models.loader.runtime.name if models.is_open else "python"
        if client:
            offered[f"{kind}_client"] = client
        names = (
            [*offered, "model_path"]
            if lone and lone not in models.loader.external
            else list(offered)
        )
        if self._proto_module:
            offered["proto_module_pb2"] = self._proto_module
        cls = PredictorClass(self._names, spec, kind, names)
        if example is None and cls.payload_type:
            example = cls.payload_type.example()
        plain = replace(
            plain,
            declared=cls.declared,
            annotations=cls.annotations,
            columns=cls.columns,
            has_validators=has_validators(cls.annotations.payload),
            proto_module=self._proto_module,
        )
        instances = Instances(cls, plain, offered, self._on_thread)
        if models.is_open:
            models.on_load(instances.finish)
        return lambda: self._announce(instances.build()), instances.loads_models

    @cached_property
    def _home(self) -> Path | None:
        """Where the project's examples are."""
        if self._project:
            return self._project.folder
        return Path(self._spec.home) if self._spec.home else None

    def _example(self) -> object | None:
        return self._home and first_example(self._home)

    def _announce(self, predictor: Predictor) -> Predictor:
        threads, batching = self._executor.threads, self._spec.batching
        code = self._spec.predictor.code
        is_running = isinstance(predictor.client, ModelClient)
        if code:
            logger.info("loaded %s; calls at a time: %d", code.path, threads)
        if batching is None:
            pass
        elif predictor.takes_batches:
            logger.info("the predictor takes batches of up to %d requests", batching.max_batch_size)
        elif batching.through_predict:
            raise SpecError("predictor.server_side_batching: it needs a predictor class")
        elif threads == 1 and is_running:
            logger.info(
                "no batching: it needs several calls at a time (--threads), or predict_batch"
            )
        elif not batching.is_auto and not is_running:
            logger.info("no batching: a Python predictor needs predict_batch")
        return predictor

    @cached_property
    def _names(self) -> Mapping[str, Any]:
        """What the user's file defines. It is imported late, so that it cannot upset a download."""
        code = self._spec.predictor.code
        if code is None or self._project is None:
            return {}
        _ = self._proto_module  # the code may import it
        return import_predictor(code, self._project, self._spec)

    @cached_property
    def _proto_module(self) -> Any:
        code = self._spec.predictor.code
        if code is None or code.protobuf_path is None or self._project is None:
            return None
        from cortex.core.predictor.importing import compile_service

        return compile_service(self._project.folder, code.protobuf_path, self._setting.cache.root)

    def _is_module(self) -> bool:
        predictor = self._spec.predictor
        if not self._spec.loading.module_functions or predictor.type not in (None, "python"):
            return False
        return "predict" in self._names and self._names.keys().isdisjoint(CLASS_NAMES.values())

    def _handlers(self) -> Handler:
        code, label = self._spec.predictor.code, self._spec.loading.payload_label
        client = self._models.loader.client
        assert isinstance(client, ModelClient)
        return adapt_handlers(self._names, code.path if code else "", client, self._config, label)

    def _module(self) -> Handler:
        """Its `init` gets the file or folder as it is, with no look for versions."""
        spec, code, models = self._spec, self._spec.predictor.code, self._spec.predictor.models
        assert code is not None
        cache, path = self._setting.cache, None
        if models and models.named:
            url = str(handed_over(spec, models, self._setting.model_dir).named[0].path)
            path = str(file_or_folder(url, cache.fetch_file, cache.fetch_folder))
        label = spec.loading.payload_label
        return adapt_module(self._names, code.path, path, self._config, label, self._on_thread)

"""Builds a Seldon class, and adapts it to a `Predictor`."""

import copy
import inspect
import logging
from collections.abc import Mapping
from importlib import import_module
from pathlib import PurePosixPath
from typing import Any

from msgspec.structs import replace

from cortex.config.spec import ApiSpec, CodeSpec
from cortex.core.predictor.base import Handler, Predictor
from cortex.core.predictor.calling import OnThread, run_constructor
from cortex.core.predictor.importing import enter_project, import_predictor, user_code
from cortex.core.predictor.seldon import stand_ins
from cortex.core.predictor.seldon.failures import Failures
from cortex.core.predictor.seldon.hooks import Hooks
from cortex.core.predictor.seldon.metadata import model_metadata
from cortex.core.predictor.seldon.metrics import Metrics
from cortex.core.predictor.seldon.operations import Operation
from cortex.core.project import Project
from cortex.lib.call import PREDICT, Native
from cortex.lib.errors import SpecError, UnwritableResult, UserCodeError
from cortex.lib.log import logger
from cortex.lib.metrics.client import MetricsClient
from cortex.lib.spec.seldon.settings import SeldonSettings
from cortex.lib.wire.seldon import (
    AGGREGATE,
    FEEDBACK,
    HEALTH,
    METADATA,
    ROUTE,
    TRANSFORMS,
    SeldonError,
)
from cortex.lib.wording import listing, quote

_OPERATIONS = (PREDICT, FEEDBACK, *TRANSFORMS, ROUTE, AGGREGATE, HEALTH)


def adapt(
    spec: ApiSpec,
    project: Project,
    plain: Predictor,
    metrics_client: MetricsClient,
    on_thread: OnThread,
) -> Predictor:
    code, settings = spec.predictor.code, spec.predictor.convention
    assert code and isinstance(settings, SeldonSettings)
    _show_logs(spec.log_level)
    cls = _find_class(_imported(code, project, spec), code)
    place, parameters = f"{code.path}: {code.class_name}", copy.deepcopy(dict(settings.parameters))
    instance = run_constructor(lambda: cls(**parameters), f"{place}()", on_thread)
    if callable(service := getattr(instance, "custom_service", None)):
        from cortex.core.predictor.seldon.service import start_service

        start_service(service)
    own_metadata = _at_start(instance, "init_metadata", place, on_thread)
    _at_start(instance, "load", place, on_thread)
    with user_code(f"{place}.model_error_handler"):
        failures = Failures(getattr(instance, "model_error_handler", None), settings.is_old)

    found = Hooks(instance, code.path, failures, settings.is_old)
    metrics = Metrics(metrics_client, settings)
    handlers = {METADATA: _metadata_handler(own_metadata, settings)}
    for name in _OPERATIONS:
        with user_code(f"{place}.{name}"):  # it may be a property
            operation = Operation(name, found, metrics, settings, spec.limits.max_tensor_elements)
        handlers[name] = Handler(operation.prepare, operation.run)
    generation = "0.2" if settings.is_old else "1"
    logger.info(
        "loaded %s as Seldon %s would; calls at a time: %d",
        place,
        generation,
        spec.predictor.threads,
    )
    return replace(plain, handlers=handlers)


def _show_logs(level: str) -> None:
    """Under Seldon a class's own loggers needed no setting up."""
    logging.getLogger().setLevel(level.upper())
    if logging.lastResort:
        logging.lastResort.setLevel(level.upper())


def _imported(code: CodeSpec, project: Project, spec: ApiSpec) -> Mapping[str, Any]:
    """A module in a package is imported as such, for its relative imports."""
    stand_ins.install()
    parts = PurePosixPath(code.path).with_suffix("").parts
    is_in_package = len(parts) > 1 and all(map(str.isidentifier, parts))
    if not is_in_package or not (project.folder / code.path).is_file():
        return import_predictor(code, project, spec)
    enter_project(code, project, spec)
    with user_code(f"importing {code.path}"):
        return vars(import_module(".".join(parts).removesuffix(".__init__")))


def _find_class(names: Mapping[str, Any], code: CodeSpec) -> Any:
    if not callable(cls := names.get(code.class_name or "")):
        classes = listing(key for key, value in names.items() if inspect.isclass(value))
        raise UserCodeError(
            f"{code.path} has no class {quote(code.class_name)}; its classes: {classes}"
        )
    return cls


def _at_start(instance: object, name: str, place: str, on_thread: OnThread) -> Any:
    """None if the hook is absent."""

    def call() -> Any:
        try:
            hook = getattr(instance, name, None)
            return hook() if callable(hook) else None
        except Exception as error:
            absent = (NotImplementedError, stand_ins.SeldonNotImplementedError)
            if any(stand_ins.is_a(error, kind) for kind in absent):
                return None
            raise

    return run_constructor(call, f"{place}.{name}()", on_thread)


def _metadata_handler(own: object, settings: SeldonSettings) -> Handler:
    """As under Seldon, wrong metadata fails only the requests for it."""
    try:
        metadata = Native(model_metadata(own, settings))
    except (SpecError, UnwritableResult) as error:
        logger.error(problem := f"the model's metadata is wrong: {error}")

        def refuse(*_: object) -> None:
            raise SeldonError(500, problem, "MICROSERVICE_BAD_METADATA")

        return Handler(refuse, refuse)
    return Handler(lambda *_: None, lambda _: metadata)

"""Runs `custom_service` in a process of its own."""

import copy
import fcntl
import inspect
import logging
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import PurePosixPath
from typing import Any

from msgspec import Struct, ValidationError, convert
from msgspec.structs import replace

from cortex.compat.seldon import seldon_core as stand_ins
from cortex.compat.seldon.hooks import Failures, Hooks, Metrics
from cortex.compat.seldon.messages import (
    AGGREGATE,
    FEEDBACK,
    HEALTH,
    METADATA,
    ROUTE,
    TRANSFORMS,
    SeldonError,
    plain,
)
from cortex.compat.seldon.operations import Operation
from cortex.compat.seldon.settings import SeldonSettings, split_image
from cortex.config.document import Document
from cortex.config.spec import ApiSpec, CodeSpec
from cortex.core.context import PREDICT, Handler, Native
from cortex.core.open_inference import DATATYPES
from cortex.core.predictor.base import Predictor
from cortex.core.predictor.calling import OnThread, run_constructor
from cortex.core.predictor.importing import enter_project, import_predictor, user_code
from cortex.core.project import Project
from cortex.lib.errors import SpecError, UnwritableResult, UserCodeError
from cortex.lib.log import logger, user_traceback
from cortex.lib.metrics.client import MetricsClient
from cortex.lib.wording import listing, quote


def start_service(service: Callable[[], object]) -> None:
    """It ends with this worker. Each worker forks one, and all but one wait for their turn."""
    fork = multiprocessing.get_context("fork")
    fork.Process(target=_run, args=(service, os.getppid()), daemon=True).start()


def _run(service: Callable[[], object], server: int) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        # A server's lock is the byte at its process id, so that no file is left for each.
        path = os.path.join(tempfile.gettempdir(), f"cortex-custom-service-{os.getuid()}.lock")
        lock = os.open(path, os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW, 0o600)
        fcntl.lockf(lock, fcntl.LOCK_EX, 1, server)
    except OSError as error:
        logger.warning("custom_service runs once for each worker, as it has no lock: %s", error)
    try:
        service()
    except Exception as error:
        logger.error("custom_service failed:\n%s", user_traceback(error))
    threading.Event().wait()  # or the next would take its turn


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)


# What a class and MODEL_METADATA say of the model.


class _Item(Struct, forbid_unknown_fields=True):
    name: str = ""
    datatype: str | None = None
    shape: list[int] = []
    messagetype: str = ""
    schema: dict[str, Any] = {}


class _Metadata(Struct, forbid_unknown_fields=True):
    name: str
    versions: list[str]
    platform: str
    inputs: list[_Item]
    outputs: list[_Item]
    custom: dict[str, str]


def model_metadata(own: object, settings: SeldonSettings) -> dict[str, Any]:
    """Raises SpecError or UnwritableResult."""
    name, version = split_image(settings.image)
    metadata: dict[str, Any] = {"name": name, "versions": [version], "platform": ""}
    metadata |= {"inputs": [], "outputs": [], "custom": {}}
    text = (settings.metadata or "{}").encode(errors="replace")
    parts = {"init_metadata": own, "MODEL_METADATA": Document.parse("MODEL_METADATA", text).value}
    for source, part in parts.items():
        if not isinstance(part, dict | None):
            raise SpecError(f"{source}: expected keys and values, got {quote(part)}")
        metadata |= plain(part or {})
    try:
        checked = convert(metadata, _Metadata)
    except ValidationError as error:
        raise SpecError(str(error)) from None
    for item in (*checked.inputs, *checked.outputs):
        if item.datatype not in (None, *DATATYPES):
            raise SpecError(f"{quote(item.datatype)} is not a datatype, such as FP32 or BYTES")
    return metadata


# Builds a Seldon class, and adapts it to a `Predictor`.

_OPERATIONS = (PREDICT, FEEDBACK, *TRANSFORMS, ROUTE, AGGREGATE, HEALTH)


def build_predictor(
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

"""Imports and constructs a Seldon class, and makes a `Predictor` of it."""

import copy
import fcntl
import logging
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pathlib import PurePosixPath
from typing import Any

from msgspec import Struct, ValidationError, convert
from msgspec.structs import replace

from cortex.compat.seldon.hooks import Hooks
from cortex.compat.seldon.messages import METADATA, OPERATIONS, SeldonError, in_json_types
from cortex.compat.seldon.operations import Operation
from cortex.compat.seldon.seldon_core import SeldonNotImplementedError, install_seldon_core, is_a
from cortex.compat.seldon.settings import SeldonSettings, split_image
from cortex.config.predictor_spec import CodeSpec
from cortex.config.spec import ApiSpec
from cortex.core.context import Handler, Native
from cortex.core.open_inference import DATATYPES
from cortex.core.predictor.base import Predictor, run_constructor, user_code
from cortex.core.predictor.source import PredictorSource, enter_project, import_predictor
from cortex.core.project import Project
from cortex.lib.document import Document
from cortex.lib.errors import SpecError, UnwritableResult, UserCodeError
from cortex.lib.log import logger, user_traceback
from cortex.lib.wording import listing, quote


def build_predictor(source: PredictorSource) -> Predictor:
    """Start the class as Seldon's server did, and return the predictor with its handlers."""
    spec, project, base = source.spec, source.project, source.base
    code, settings = spec.predictor.code, spec.predictor.convention
    assert project and code and isinstance(settings, SeldonSettings)
    logging.getLogger().setLevel(spec.log_level.upper())  # as Seldon did, for the class's loggers
    if logging.lastResort:
        logging.lastResort.setLevel(spec.log_level.upper())
    cls, place = _import_class(code, project, spec), f"{code.path}: {code.class_name}"
    parameters = copy.deepcopy(dict(settings.parameters))
    instance = run_constructor(lambda: cls(**parameters), f"{place}()", source.on_thread)
    if callable(service := getattr(instance, "custom_service", None)):
        fork = multiprocessing.get_context("fork")
        fork.Process(target=_run_service, args=(service, os.getppid()), daemon=True).start()

    def call_at_start(name: str) -> Any:
        call = partial(_call_if_present, instance, name)
        return run_constructor(call, f"{place}.{name}()", source.on_thread)

    metadata = call_at_start("init_metadata")
    call_at_start("load")
    with user_code(f"{place}.model_error_handler"):
        hooks = Hooks(instance, code.path, settings.is_old)
    handlers = {METADATA: _metadata_handler(metadata, settings)}
    for name in OPERATIONS:
        with user_code(f"{place}.{name}"):  # looking up a hook may run a property
            operation = Operation(name, hooks, source.metrics_client, spec)
        handlers[name] = Handler(operation.prepare, operation.run)
    release, threads = "0.2" if settings.is_old else "1", spec.predictor.threads
    logger.info("loaded %s as Seldon %s would; calls at a time: %d", place, release, threads)
    return replace(base, handlers=handlers)


def _import_class(code: CodeSpec, project: Project, spec: ApiSpec) -> Any:
    install_seldon_core()
    parts = PurePosixPath(code.path).with_suffix("").parts
    is_in_package = len(parts) > 1 and all(map(str.isidentifier, parts))
    names: Mapping[str, Any]
    if is_in_package and (project.folder / code.path).is_file():
        enter_project(code, project, spec)
        with user_code(f"importing {code.path}"):  # by its full name, so relative imports work
            names = vars(import_module(".".join(parts).removesuffix(".__init__")))
    else:
        names = import_predictor(code, project, spec)
    if not callable(cls := names.get(code.class_name or "")):
        classes = listing(key for key, value in names.items() if isinstance(value, type))
        raise UserCodeError(
            f"{code.path} has no class {quote(code.class_name)}; its classes: {classes}"
        )
    return cls


def _call_if_present(instance: object, name: str) -> Any:
    try:
        hook = getattr(instance, name, None)
        return hook() if callable(hook) else None
    except Exception as error:
        if is_a(error, NotImplementedError) or is_a(error, SeldonNotImplementedError):
            return None
        raise


def _run_service(service: Callable[[], object], server_pid: int) -> None:
    """Run `custom_service` in this child process, until its worker ends.

    Every worker forks one. They wait for a lock, so that only one in each server runs the service.
    """
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        # A server's lock is the byte at its process id, so that servers can share one file.
        path = os.path.join(tempfile.gettempdir(), f"cortex-custom-service-{os.getuid()}.lock")
        lock = os.open(path, os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW, 0o600)
        fcntl.lockf(lock, fcntl.LOCK_EX, 1, server_pid)
    except OSError as error:
        logger.warning("custom_service runs once for each worker, as it has no lock: %s", error)
    try:
        service()
    except Exception as error:
        logger.error("custom_service failed:\n%s", user_traceback(error))
    threading.Event().wait()  # keep the lock, or the next child would run the service again


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)


class _TensorMetadata(Struct, forbid_unknown_fields=True):
    """Gives the schema of one input or output in a model's metadata."""

    name: str = ""
    datatype: str | None = None
    shape: list[int] = []
    messagetype: str = ""
    schema: dict[str, Any] = {}


class _ModelMetadata(Struct, forbid_unknown_fields=True):
    """Gives the schema of a model's metadata."""

    name: str
    versions: list[str]
    platform: str
    inputs: list[_TensorMetadata]
    outputs: list[_TensorMetadata]
    custom: dict[str, str]


def _metadata_handler(from_class: object, settings: SeldonSettings) -> Handler:
    """Return the handler for metadata. As under Seldon, bad metadata does not stop the start."""
    try:
        metadata = Native(_merged_metadata(from_class, settings))
    except (SpecError, UnwritableResult, ValidationError) as error:
        logger.error(problem := f"the model's metadata is wrong: {error}")

        def refuse(*_: object) -> None:
            raise SeldonError(500, problem, "MICROSERVICE_BAD_METADATA")

        return Handler(refuse, refuse)
    return Handler(lambda *_: None, lambda _: metadata)


def _merged_metadata(from_class: object, settings: SeldonSettings) -> dict[str, Any]:
    """Merge the defaults, the result of `init_metadata` and MODEL_METADATA. The last wins."""
    name, version = split_image(settings.image)
    metadata: dict[str, Any] = {"name": name, "versions": [version], "platform": ""}
    metadata |= {"inputs": [], "outputs": [], "custom": {}}
    text = (settings.metadata or "{}").encode(errors="replace")
    from_variable = Document.parse("MODEL_METADATA", text).value
    for source, part in (("init_metadata", from_class), ("MODEL_METADATA", from_variable)):
        if not isinstance(part, dict | None):
            raise SpecError(f"{source}: expected keys and values, got {quote(part)}")
        metadata |= in_json_types(part or {})
    checked = convert(metadata, _ModelMetadata)
    for tensor in (*checked.inputs, *checked.outputs):
        if tensor.datatype not in (None, *DATATYPES):
            raise SpecError(f"{quote(tensor.datatype)} is not a datatype, such as FP32 or BYTES")
    return metadata

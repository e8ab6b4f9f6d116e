"""Builds a predictor from a user's class. Each method gets, by name, the arguments it declares."""

import copy
import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec.structs import replace

from cortex.config import plugins
from cortex.config.spec import ApiSpec
from cortex.core.context import JOB_COMPLETE, PREDICT, PREDICT_MESSAGE, Handler, RequestContext
from cortex.core.payloads.annotations import (
    PayloadType,
    declared_signature,
    has_validators,
    is_image,
    is_record,
    read_annotations,
)
from cortex.core.payloads.records import RecordPayload
from cortex.core.predictor.base import (
    OnThread,
    Predictor,
    PredictorFactory,
    guarded,
    is_async,
    read_payload,
    run_constructor,
)
from cortex.core.predictor.source import PredictorSource
from cortex.lib.client.clients import PythonClient
from cortex.lib.client.runtimes import RUNTIMES
from cortex.lib.client.settings import LATEST
from cortex.lib.errors import UnwritableResult, UserCodeError
from cortex.lib.log import logger, user_traceback
from cortex.lib.mappings import Headers
from cortex.lib.threads import ThreadPool
from cortex.lib.wording import listing, quote, suggest
from cortex.models.context import ModelContext, current_context
from cortex.models.version import ModelVersion

_Reader = Callable[[RequestContext], object]

# What to do about an argument that the server knows, but cannot give to this API.
_ARGUMENT_HINTS = {
    "model_path": "it needs predictor.models.path",
    "apis": 'list the APIs that it calls under "calls"',
} | {
    runtime.client_argument: f"it needs predictor.models, and type: {runtime.name}"
    for runtime in RUNTIMES.values()
}
_ID_ARGUMENTS = {"batch_id", "request_id"}
# A `**kwargs` is not given these, as it may hand what it gets to code that does not expect them.
_ONLY_IF_NAMED = {"job_spec", "proto_module_pb2", "metrics_client", "python_client", *_ID_ARGUMENTS}
_BATCH_METHOD = "predict_batch"
_BATCH_ARGUMENTS = {"payloads", "query_params", "headers"}


def class_factory(source: PredictorSource) -> PredictorFactory:
    """Check the user's predictor class, and return its factory. Raises UserCodeError."""
    cls = PredictorClass(source)
    return PredictorFactory(lambda: source.log_loaded(cls.build()), cls.on_load, cls.loads_models)


def task_factory(source: PredictorSource) -> PredictorFactory:
    """Check a TaskAPI's class, and return its factory. A task's one payload is the job's config."""
    cls, place = _find_class(source, "Task")
    if not any("__call__" in vars(each) for each in cls.__mro__):
        raise UserCodeError(f"{place} cannot be called; add `def __call__(self, config)`")
    offered = _common_arguments(source)
    arguments = {x: offered[x] for x in _constructor_arguments(cls, offered, place)}

    def build() -> Predictor:
        task = run_constructor(lambda: cls(**arguments), f"{place}()", source.on_thread)
        takes = _declared_arguments(task, ["config"], f"{place}.__call__")
        call = guarded(task, f"{place}.__call__", source.spec.name)
        handler = Handler(
            lambda context: context.body.payload(),
            lambda config: call(**dict.fromkeys(takes, config)),
        )
        return replace(source.base, handlers={PREDICT: handler})

    return PredictorFactory(build)


class PredictorClass:
    """Makes instances of a predictor class: one, or one for each model version.

    Each version needs its own if the constructor takes `model_path`, or takes the model itself from
    its client. Every method raises StartError.
    """

    def __init__(self, source: PredictorSource) -> None:
        spec, models, base = source.spec, source.models, source.base
        assert spec.predictor.code is not None
        self._spec, self._path, self._on_thread = spec, spec.predictor.code.path, source.on_thread
        runtime = models.loader.runtime if models.is_open else RUNTIMES["python"]
        self._class, self._place = cls, place = _find_class(source, runtime.predictor_class)

        self._offered = offered = _common_arguments(source)
        offered["proto_module_pb2"] = source.proto_module
        if base.client:
            offered[runtime.client_argument] = base.client
        if base.model and base.model not in models.loader.external:
            offered["model_path"] = None  # `on_load` gives each version's
        self._arguments = _constructor_arguments(cls, offered, place)
        self._is_per_version = "model_path" in self._arguments

        self._method = _predict_method(cls, spec, place)
        self._base, self._payload_type = self._read_annotations(base, source.proto_module)

        self._python_client: PythonClient | None = None
        if "python_client" in self._arguments and isinstance(base.client, PythonClient):
            self._python_client = base.client
            _require_method(cls, "load_model", "model_path", place)
            if is_async(cls.load_model):
                raise UserCodeError(f"{place}.load_model is async; make it a plain `def`")
        self.loads_models = self._python_client is not None and not self._is_per_version

    def build(self) -> Predictor:
        """Return the API's predictor. It has no handlers if each version gets its own instance."""
        if self._base.is_per_version:
            return self._base
        context = ModelContext(is_live=False, tree=current_context().tree)
        predictor, instance = self._instantiate(self._base, self._offered, context)
        if self._python_client:
            self._python_client.set_load_method(instance.load_model)
        # The revision whose model the constructor has taken from its client, if it has.
        kept = next((each.revision for each in context.used if context.is_exposed), None)
        if not (kept and predictor.model):
            return predictor
        # This instance serves the version that is loaded, and each later one gets its own.
        logger.info("the constructor takes the model from its client, so it runs for each version")
        self._is_per_version = True
        return replace(predictor, kept=kept, is_per_version=True)

    def on_load(self, version: ModelVersion) -> None:
        """Give a version that is being loaded its own instance, and call `load_model` on it."""
        load = self._python_client.load if self._python_client else None
        if self._is_per_version:
            # With a thread of its own, it can be built while the instance before it serves.
            thread = ThreadPool("cortex-predictor", 1) if self._on_thread else None
            version.predictor = replace(self._base, thread=thread)
            context = ModelContext(is_live=False)
            context.acquired[version.name, LATEST] = version
            context.acquired[version.name, version.version] = version
            config = copy.deepcopy(self._offered["config"])  # a constructor may pop its keys
            offered = {**self._offered, "config": config, "model_path": str(version.folder)}
            version.predictor, instance = self._instantiate(version.predictor, offered, context)
            if self._python_client:
                load = instance.load_model
                # `get_model` needs some method to be set. This one is never used for a model, and
                # the instance's own would keep the instance alive.
                self._python_client.set_load_method(str)
        if load:
            version.user_model = _load_model(load, version)

    def _read_annotations(
        self, base: Predictor, proto_module: Any
    ) -> tuple[Predictor, PayloadType | None]:
        """Return `base` with what the method's annotations say, and the reader of its payload."""
        spec, place = self._spec, f"{self._place}.{self._method}"
        takes_batches = self._method == _BATCH_METHOD or bool(
            spec.batching and spec.batching.through_predict
        )
        method = getattr(self._class, self._method)
        annotations = read_annotations(method, place, takes_lists=takes_batches)
        declared = declared_signature(spec.predictor, None if takes_batches else annotations)
        payload_type = _payload_type(annotations.payload, spec, place)
        columns = payload_type.columns if payload_type else {}
        inputs = [field.name for field in declared.signature.inputs]
        if inputs and columns and columns.keys().isdisjoint(inputs):
            logger.warning(
                "predictor.signature has the inputs %s, and %s takes %s; change or remove it",
                *(listing(inputs), place, listing(columns)),
            )
        if (example := base.example()) is None and payload_type:
            example = payload_type.example()
        predictor = replace(
            base,
            example=lambda: example,
            loop=spec.name,
            description=_docstring(method) or _docstring(self._class),
            has_validators=has_validators(annotations.payload),
            takes_batches=takes_batches,
            is_per_version=self._is_per_version,
            declared=declared,
            annotations=annotations,
            columns=columns,
            proto_module=proto_module,
        )
        return predictor, payload_type

    def _instantiate(
        self, base: Predictor, offered: Mapping[str, object], context: ModelContext
    ) -> tuple[Predictor, Any]:
        """Run the constructor. Return `base` with the instance's handlers, and the instance."""
        own, place = base.thread, self._place
        on_thread: OnThread = (lambda task: own.submit(task).result()) if own else self._on_thread
        construct = partial(self._class, **{name: offered[name] for name in self._arguments})
        for_async = is_async(getattr(self._class, self._method))
        loop = base.loop if for_async else None
        try:
            instance = context.run(
                lambda: run_constructor(construct, f"{place}()", on_thread, loop=loop)
            )
        finally:
            context.end()
        operation = PREDICT_MESSAGE if base.proto_module else PREDICT
        handlers = {operation: self._predict_handler(instance, for_async)}
        if offered["job_spec"] and (on_complete := getattr(instance, "on_job_complete", None)):
            _declared_arguments(on_complete, (), f"{place}.on_job_complete")
            call = guarded(on_complete, f"{self._path}: on_job_complete", base.loop)
            handlers[JOB_COMPLETE] = Handler(_none, lambda _: call())
        return replace(base, handlers=handlers), instance

    def _predict_handler(self, instance: Any, for_async: bool) -> Handler:
        """Return the handler that reads a request's arguments and calls the instance's method."""
        method, place, path = self._method, self._place, self._path
        readers = self._argument_readers()
        function = getattr(instance, method)
        call = guarded(function, f"{path}: {method}", self._base.loop)
        kind = self._payload_type  # a record is complete once it is read
        finish = (
            partial(_finish_payload, kind) if kind and type(kind) is not RecordPayload else None
        )
        known = sorted(_BATCH_ARGUMENTS) if method == _BATCH_METHOD else list(readers)
        declared = _declared_arguments(function, known, f"{place}.{method}")
        # Each declared argument, and the name of its reader.
        takes = {name: "payload" if name == "payloads" else name for name in declared}
        after_takes, after = _post_predict(
            instance, readers.keys() - _ID_ARGUMENTS, place, path, for_async, self._base.loop
        )
        wanted = {*takes.values(), *after_takes}
        chosen = [(name, reader) for name, reader in readers.items() if name in wanted]

        def read(context: RequestContext) -> dict[str, object]:
            return {name: reader(context) for name, reader in chosen}

        if self._base.takes_batches:
            run_batch = partial(_run_batch, call, takes, finish, f"{path}: {method}")
            return Handler(
                read,
                lambda values: run_batch([values])[0],
                after,
                lambda requests: run_batch([each.item for each in requests]),
                _versions_asked_for,
            )
        if after is None and finish is None:
            return Handler(read, lambda values: call(**values))

        def run(values: dict[str, object]) -> Any:
            if finish:
                finish(values)
            return call(**{name: values[name] for name in takes})

        return Handler(read, run, after)

    def _argument_readers(self) -> dict[str, _Reader]:
        """Return the functions that read each of `predict`'s possible arguments from a request."""
        spec = self._spec
        is_job = spec.kind == "batch"  # a job's batch has an id, but no query or headers
        readers: dict[str, _Reader] = {
            "payload": partial(read_payload, spec.loading.payload_label, self._payload_type),
            "query_params": _none if is_job else attrgetter("query"),
            "headers": _none if is_job else lambda context: Headers(context.headers),
            "batch_id": attrgetter("id") if is_job else _none,
            "request_id": _none if is_job else attrgetter("id"),
        }
        if spec.predictor.code and spec.predictor.code.protobuf_path:
            readers["context"] = lambda context: getattr(context.body, "context", None)
        return readers


def _common_arguments(source: PredictorSource) -> dict[str, object]:
    """Return the arguments that any constructor may declare."""
    return {
        "config": source.config,
        "metrics_client": source.metrics_client,
        "job_spec": copy.deepcopy(source.job_spec) or None,
    } | ({"apis": source.called} if source.called else {})


def _constructor_arguments(cls: Any, offered: Collection[str], place: str) -> list[str]:
    """Return the arguments that a class's constructor takes."""
    names = _declared_arguments(cls, offered, f"{place}.__init__")
    if "apis" in offered and "apis" not in names:
        raise UserCodeError(f'the API has "calls", so {place} needs `def __init__(self, apis)`')
    return names


def _docstring(owner: Any) -> str | None:
    """Return a function's or a class's own docstring, and not one that it inherits."""
    return inspect.cleandoc(owner.__doc__) if isinstance(owner.__doc__, str) else None


def _find_class(source: PredictorSource, default_name: str) -> tuple[Any, str]:
    """Return the user's class, and its name with its file's for messages."""
    code = source.spec.predictor.code
    assert code is not None
    name = code.class_name or default_name
    classes = {key: value for key, value in source.names.items() if inspect.isclass(value)}
    if (cls := classes.get(name)) is not None:
        return cls, f"{code.path}: {cls.__name__}"
    hint = f"its classes: {listing(classes)}"
    if source.spec.kind != "task":
        other = next((x for x in RUNTIMES.values() if x.predictor_class in classes), None)
        if other and code.class_name is None:
            hint = f"for its {other.predictor_class}, {other.how_to_choose}"
        else:
            hint = plugins.load(plugins.MISSING_CLASS_HINT)(source.names, name) or hint
    raise UserCodeError(f"{code.path} has no class {quote(name)}; {hint}")


def _predict_method(cls: Any, spec: ApiSpec, place: str) -> str:
    """Return the name of the method that answers requests: `predict` or `predict_batch`.

    Beside `predict`, a `predict_batch` that takes other arguments is the class's own helper.
    """
    batch, has_predict = getattr(cls, _BATCH_METHOD, None), callable(getattr(cls, "predict", None))
    if callable(batch) and not (spec.batching and spec.batching.through_predict):
        if not has_predict:
            return _BATCH_METHOD
        names = list(inspect.signature(batch).parameters)
        if spec.batching and "payloads" in names and {*names[1:]} <= _BATCH_ARGUMENTS:
            return _BATCH_METHOD
        if spec.batching:
            logger.info("%s.predict_batch is not used: it must take (self, payloads)", place)
    _require_method(cls, "predict", "payload", place)
    return "predict"


def _require_method(cls: Any, name: str, argument: str, place: str) -> None:
    if not callable(getattr(cls, name, None)):
        raise UserCodeError(f"{place} has no {name} method; add `def {name}(self, {argument})`")


def _declared_arguments(function: Any, offered: Collection[str], place: str) -> list[str]:
    """Return those of the offered arguments that a function takes. Refuse any other."""
    names: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            return [name for name in offered if name in names or name not in _ONLY_IF_NAMED]
        if parameter.kind is parameter.VAR_POSITIONAL:
            continue
        if parameter.name not in offered:
            hint = _ARGUMENT_HINTS.get(parameter.name) or suggest(parameter.name, offered)
            raise UserCodeError(
                f"{place} takes the unknown argument {quote(parameter.name)}; {hint}"
            )
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise UserCodeError(f'{place}: arguments are passed by name; remove the "/"')
        names.append(parameter.name)
    return names


def _payload_type(annotation: Any, spec: ApiSpec, place: str) -> PayloadType | None:
    """Return the reader for an annotated payload, or None to leave the payload as it came."""
    if is_image(annotation):
        from cortex.core.payloads.images import ImagePayload  # Pillow is optional

        return ImagePayload(spec.limits.max_image_pixels)
    if is_record(annotation):
        return RecordPayload(annotation, place, allows_nan=spec.predictor.missing_values == "nan")
    return None


def _none(_: object) -> None:
    return None


def _finish_payload(kind: PayloadType, values: dict[str, object]) -> None:
    """Complete a typed payload in place, so that `post_predict` gets the same object."""
    if "payload" in values:
        values["payload"] = kind.finish(values["payload"])


def _run_batch(
    call: Callable[..., Any],
    takes: Mapping[str, str],
    finish: Callable[[dict[str, object]], None] | None,
    place: str,
    batch: list[dict[str, object]],
) -> Sequence[Any]:
    """Call a batch method with a list for each argument, and check its list of results."""
    if finish:
        for values in batch:
            finish(values)
    results = call(**{name: [values[key] for values in batch] for name, key in takes.items()})
    is_list = isinstance(results, list | tuple) or (type(results) is np.ndarray and results.ndim)
    if is_list and results is current_context().outputs:  # its length may match by chance
        raise UnwritableResult(
            f"{place} returned the client's list of outputs; it must return one result for each "
            "request, such as the rows of outputs[0]"
        )
    if not is_list or len(results) != len(batch):
        got = (
            f"a list of {len(results)}" if is_list else f"a value of type {type(results).__name__}"
        )
        raise UnwritableResult(
            f"{place} must return a list with one result for each request; "
            f"it was given {len(batch)} and returned {got}"
        )
    return list(results)


def _versions_asked_for(context: RequestContext, max_size: int) -> tuple[Hashable, int]:
    """Return the batch key of a predictor's own batch method: one call sees one set of versions."""
    released = context.released.values() if context.released else ()
    return (*context.pins.items(), *context.acquired.values(), *released), 1


def _post_predict(
    instance: Any, offered: Collection[str], place: str, path: str, for_async: bool, loop: str
) -> tuple[list[str], Callable[[Any, Any], None] | None]:
    """Return the arguments that `post_predict` takes, and the function that calls it."""
    if (function := getattr(instance, "post_predict", None)) is None:
        return [], None
    takes = _declared_arguments(function, ["response", *sorted(offered)], f"{place}.post_predict")

    async def on_the_loop(**named: Any) -> Any:  # an async predictor's methods share its thread
        return function(**named)

    call = guarded(on_the_loop if for_async else function, f"{path}: post_predict", loop)
    return takes, lambda values, result: call(**{name: values.get(name, result) for name in takes})


def _load_model(load: Callable[[str], Any], version: ModelVersion) -> Any:
    try:
        return load(str(version.folder))
    except (Exception, SystemExit) as error:
        problem = f"load_model failed on version {version.version}:\n{user_traceback(error)}"
        raise UserCodeError(problem) from (error if isinstance(error, Exception) else None)

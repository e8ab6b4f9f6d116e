"""Adapts a predictor class. Arguments go by name, if declared."""

import copy
import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from cortex.config.predictor_spec import CLASS_NAMES, CodeSpec
from cortex.config.spec import ApiSpec
from cortex.core.context import JOB_COMPLETE, PREDICT, PREDICT_MESSAGE, Handler, RequestContext
from cortex.core.payloads.annotations import (
    PayloadType,
    declared_signature,
    is_image,
    is_record,
    read_annotations,
)
from cortex.core.payloads.records import RecordPayload
from cortex.core.predictor.base import Predictor
from cortex.core.predictor.calling import (
    OnThread,
    guarded,
    is_async,
    on_the_loop,
    read_payload,
    run_constructor,
)
from cortex.lib.client.clients import PythonClient
from cortex.lib.errors import UnwritableResult, UserCodeError
from cortex.lib.log import logger, user_traceback
from cortex.lib.mappings import Headers
from cortex.lib.threads import ThreadPool
from cortex.lib.wording import listing, quote, suggest
from cortex.models.context import ModelContext, current_context
from cortex.models.version import LATEST, ModelVersion

_HOW_TO_CHOOSE = {
    "python": "set predictor.type to python",
    "onnx": "give an ONNX model in predictor.models.path, and type: onnx",
    "tensorflow": "give a SavedModel in predictor.models.path, or predictor.tf_serving.address, "
    "and type: tensorflow",
    "openvino": "give an IR or an ONNX model in predictor.models.path, and type: openvino",
}
_NEEDS = {
    "model_path": "it needs predictor.models.path",
    "python_client": "it needs predictor.models, and type: python",
    "onnx_client": "it needs predictor.models, with an ONNX model",
    "tensorflow_client": "it needs type: tensorflow",
    "openvino_client": "it needs predictor.models, and type: openvino",
}
# A `**kwargs` is not given these, as it may hand what it gets to code that does not expect them.
_IDS = {"batch_id", "request_id"}
_ONLY_IF_NAMED = {"job_spec", "proto_module_pb2", "metrics_client", "python_client", *_IDS}
_ABSENT = ("job_spec", "proto_module_pb2")  # None, where they do not apply
_BATCH_METHOD = "predict_batch"
_BATCH_ARGUMENTS = {"payloads", "query_params", "headers"}
_SINGULAR = {"payloads": "payload"}


class PredictorClass:
    """It is built from those of the offered arguments that it declares."""

    def __init__(
        self, names: Mapping[str, Any], spec: ApiSpec, kind: str, offered: Collection[str]
    ) -> None:
        code = spec.predictor.code
        assert code is not None
        self._spec, self._path = spec, code.path
        self._class = cls = _find_class(names, code, kind)
        self._place = place = f"{code.path}: {cls.__name__}"
        self.arguments = declared_arguments(cls, [*offered, *_ABSENT], f"{place}.__init__")
        self._method = _method(cls, spec, place)
        self.takes_batches = self._method == _BATCH_METHOD or bool(
            spec.batching and spec.batching.through_predict
        )
        method = f"{place}.{self._method}"
        self.annotations = annotations = read_annotations(
            getattr(cls, self._method), method, takes_lists=self.takes_batches
        )
        self.declared = declared_signature(
            spec.predictor, None if self.takes_batches else annotations
        )
        self.payload_type = _payload_type(annotations.payload, spec, method)
        self.columns = self.payload_type.columns if self.payload_type else {}
        inputs = [field.name for field in self.declared.signature.inputs]
        if inputs and self.columns and self.columns.keys().isdisjoint(inputs):
            logger.warning(
                "predictor.signature has the inputs %s, and %s takes %s; change or remove it",
                *(listing(inputs), method, listing(self.columns)),
            )
        if "python_client" in self.arguments:
            _require(cls, "load_model", "model_path", place)
            if is_async(cls.load_model):
                raise UserCodeError(f"{place}.load_model is async; make it a plain `def`")

    def build(
        self, offered: Mapping[str, object], on_thread: OnThread
    ) -> tuple[dict[str, Handler], Any]:
        """Its handlers, and the instance."""
        cls, method, place = self._class, self._method, self._place
        arguments = {name: offered.get(name) for name in self.arguments}
        for_async = is_async(getattr(cls, method))
        instance = run_constructor(
            lambda: cls(**arguments), f"{place}()", on_thread, for_async=for_async
        )
        operation = PREDICT_MESSAGE if offered.get("proto_module_pb2") else PREDICT
        handlers = {operation: self._predicting(instance, for_async)}
        if offered.get("job_spec") and (last := getattr(instance, "on_job_complete", None)):
            declared_arguments(last, (), f"{place}.on_job_complete")
            call = guarded(last, f"{self._path}: on_job_complete")
            handlers[JOB_COMPLETE] = Handler(lambda _: None, lambda _: call())
        return handlers, instance

    def _predicting(self, instance: Any, for_async: bool) -> Handler:
        method, place, path = self._method, self._place, self._path
        readers: dict[str, Callable[[RequestContext], object]] = {
            "payload": partial(read_payload, self._spec.loading.payload_label, self.payload_type),
            "query_params": lambda context: context.query,
            "headers": lambda context: Headers(context.headers),
            "batch_id": lambda _: None,
            "request_id": lambda context: context.id,
        }
        if self._spec.kind == "batch":
            readers |= dict.fromkeys(("query_params", "headers"), lambda _: None)
            readers["batch_id"], readers["request_id"] = readers["request_id"], readers["batch_id"]
        if self._spec.predictor.code and self._spec.predictor.code.protobuf_path:
            readers["context"] = lambda context: getattr(context.body, "context", None)
        function = getattr(instance, method)
        call = guarded(function, f"{path}: {method}")
        finish = partial(_finish_payload, self.payload_type) if self.payload_type else None
        known = sorted(_BATCH_ARGUMENTS) if method == _BATCH_METHOD else list(readers)
        takes = {
            x: _SINGULAR.get(x, x) for x in declared_arguments(function, known, f"{place}.{method}")
        }
        later, after = _post_predict(instance, readers.keys() - _IDS, place, path, for_async)
        read = _reader(readers, [*takes.values(), *later])
        if self.takes_batches:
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


def _payload_type(annotation: Any, spec: ApiSpec, place: str) -> PayloadType | None:
    """Return the reader for an annotated payload, or None to leave the payload as it came."""
    if is_image(annotation):
        from cortex.core.payloads.images import ImagePayload  # Pillow is optional

        return ImagePayload(spec.limits.max_image_pixels)
    if is_record(annotation):
        return RecordPayload(annotation, place, allows_nan=spec.predictor.missing_values == "nan")
    return None


def _versions_asked_for(context: RequestContext, most: int) -> tuple[Hashable, int]:
    """Return the batch key of a predictor's own batch method: one call sees one set of versions."""
    released = context.released.values() if context.released else ()
    return (*context.pins.items(), *context.leases.values(), *released), 1


def _finish_payload(kind: PayloadType, values: dict[str, object]) -> None:
    """In place, so that `post_predict` has the same object."""
    if "payload" in values:
        values["payload"] = kind.finish(values["payload"])


def _method(cls: Any, spec: ApiSpec, place: str) -> str:
    """Beside `predict`, a `predict_batch` that takes other arguments is the class's own affair."""
    batch, has_predict = getattr(cls, _BATCH_METHOD, None), callable(getattr(cls, "predict", None))
    if callable(batch) and not (spec.batching and spec.batching.through_predict):
        if not has_predict:
            return _BATCH_METHOD
        names = list(inspect.signature(batch).parameters)
        if spec.batching and "payloads" in names and {*names[1:]} <= _BATCH_ARGUMENTS:
            return _BATCH_METHOD
        if spec.batching:
            logger.info("%s.predict_batch is not used: it must take (self, payloads)", place)
    _require(cls, "predict", "payload", place)
    return "predict"


def _run_batch(
    call: Callable[..., Any],
    takes: Mapping[str, str],
    finish: Callable[[dict[str, object]], None] | None,
    place: str,
    batch: list[dict[str, object]],
) -> Sequence[Any]:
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


def _post_predict(
    instance: Any, offered: Collection[str], place: str, path: str, for_async: bool
) -> tuple[list[str], Callable[[Any, Any], None] | None]:
    """The arguments that it takes, and the handler's `after`."""
    if (function := getattr(instance, "post_predict", None)) is None:
        return [], None
    later = declared_arguments(function, ["response", *sorted(offered)], f"{place}.post_predict")
    call = guarded(on_the_loop(function) if for_async else function, f"{path}: post_predict")
    return later, lambda values, result: call(**{name: values.get(name, result) for name in later})


def _reader(
    readers: Mapping[str, Callable[[RequestContext], object]], wanted: Collection[str]
) -> Callable[[RequestContext], dict[str, object]]:
    chosen = [(name, reader) for name, reader in readers.items() if name in wanted]
    return lambda context: {name: reader(context) for name, reader in chosen}


def _find_class(names: Mapping[str, Any], code: CodeSpec, kind: str) -> Any:
    name = code.class_name or CLASS_NAMES[kind]
    classes = {key: value for key, value in names.items() if inspect.isclass(value)}
    if name in classes:
        return classes[name]
    other = next((each for each, known in CLASS_NAMES.items() if known in classes), None)
    if other and code.class_name is None:
        hint = f"for its {CLASS_NAMES[other]}, {_HOW_TO_CHOOSE[other]}"
    elif "Handler" in classes:
        hint = f"Handler is Cortex 0.34's: rename it to {name}, and its handle_post to predict"
    elif inspect.isfunction(names.get("predict")) and not classes:
        hint = 'for its function predict, as Cortex 0.11 called it, set compat: "0.11"'
    else:
        hint = f"its classes: {listing(classes)}"
    raise UserCodeError(f"{code.path} has no class {quote(name)}; {hint}")


def _require(cls: Any, name: str, argument: str, place: str) -> None:
    if not callable(getattr(cls, name, None)):
        raise UserCodeError(f"{place} has no {name} method; add `def {name}(self, {argument})`")


def declared_arguments(function: Any, offered: Collection[str], place: str) -> list[str]:
    names: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            return [name for name in offered if name in names or name not in _ONLY_IF_NAMED]
        if parameter.kind is parameter.VAR_POSITIONAL:
            continue
        if parameter.name not in offered:
            hint = _NEEDS.get(parameter.name) or suggest(parameter.name, offered)
            raise UserCodeError(
                f"{place} takes the unknown argument {quote(parameter.name)}; {hint}"
            )
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise UserCodeError(f'{place}: arguments are passed by name; remove the "/"')
        names.append(parameter.name)
    return names


# Builds a predictor class: once, or for each version if its constructor takes the model.


class Instances:
    """`plain` is the predictor less its handlers. Each method raises StartError."""

    def __init__(
        self,
        cls: PredictorClass,
        plain: Predictor,
        offered: Mapping[str, object],
        on_thread: OnThread,
    ) -> None:
        self._on_thread = on_thread
        self._class = cls
        self._offered = offered
        self._is_per_version = "model_path" in cls.arguments
        self._plain = replace(
            plain, takes_batches=cls.takes_batches, is_per_version=self._is_per_version
        )
        takes_client = "python_client" in cls.arguments
        self._client = plain.client if isinstance(plain.client, PythonClient) else None
        self._client = self._client if takes_client else None
        self.loads_models = takes_client and not self._is_per_version  # so only once it is built

    def build(self) -> Predictor:
        if self._plain.is_per_version:
            return self._plain
        context = ModelContext(is_live=False)
        predictor, instance = self._build(self._plain, self._offered, context)
        if self._client:
            self._client.set_load_method(instance.load_model)
        kept = next((each.revision for each in context.used if context.is_exposed), None)
        if not (kept and predictor.model):
            return predictor
        # This instance serves the version that is loaded, and each later one gets its own.
        logger.info("the constructor takes the model from its client, so it runs for each version")
        self._is_per_version = True
        return replace(predictor, kept=kept, is_per_version=True)

    def finish(self, version: ModelVersion) -> None:
        """The predictor's part in loading a version."""
        load = self._client.load if self._client else None
        if self._is_per_version:
            # With a thread of its own, it can be built while the instance before it serves.
            thread = ThreadPool("cortex-predictor", 1) if self._on_thread else None
            version.predictor = replace(self._plain, thread=thread)
            context = ModelContext(is_live=False)
            context.leases[version.name, LATEST] = version
            context.leases[version.name, version.version] = version
            config = copy.deepcopy(self._offered["config"])  # a constructor may pop its keys
            offered = {**self._offered, "config": config, "model_path": str(version.folder)}
            version.predictor, instance = self._build(version.predictor, offered, context)
            if self._client:
                load = instance.load_model
                self._client.set_load_method(str)  # the client is not to keep an instance alive
        if load:
            version.own = _load_model(load, version)

    def _build(
        self, plain: Predictor, offered: Mapping[str, object], context: ModelContext
    ) -> tuple[Predictor, Any]:
        own = plain.thread
        on_thread: OnThread = (lambda task: own.submit(task).result()) if own else self._on_thread
        try:
            handlers, instance = context.run(self._class.build, offered, on_thread)
        finally:
            context.end()
        return replace(plain, handlers=handlers), instance


def _load_model(load: Callable[[str], Any], version: ModelVersion) -> Any:
    try:
        return load(str(version.folder))
    except (Exception, SystemExit) as error:
        problem = f"load_model failed on version {version.version}:\n{user_traceback(error)}"
        raise UserCodeError(problem) from (error if isinstance(error, Exception) else None)


# Adapts a TaskAPI's class. Its one call is a prediction whose payload is the config.


class TaskClass:
    def __init__(
        self, names: Mapping[str, Any], code: CodeSpec, offered: Mapping[str, object]
    ) -> None:
        name = code.class_name or "Task"
        if not isinstance(cls := names.get(name), type):
            classes = listing(key for key, value in names.items() if isinstance(value, type))
            raise UserCodeError(f"{code.path} has no class {quote(name)}; its classes: {classes}")
        self._class, self._place = cls, f"{code.path}: {name}"
        if not any("__call__" in vars(each) for each in cls.__mro__):
            raise UserCodeError(f"{self._place} cannot be called; add `def __call__(self, config)`")
        wanted = declared_arguments(cls, offered, f"{self._place}.__init__")
        self._arguments = {each: offered[each] for each in wanted}

    def build(self, on_thread: OnThread) -> Handler:
        place = f"{self._place}.__call__"
        task = run_constructor(
            lambda: self._class(**self._arguments), f"{self._place}()", on_thread
        )
        takes, call = declared_arguments(task, ["config"], place), guarded(task, place)
        return Handler(
            lambda context: context.body.payload(),
            lambda config: call(**dict.fromkeys(takes, config)),
        )

"""Adapts a predictor class. Arguments go by name, if declared."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from cortex.lib.call import Request
from cortex.lib.client.python import PythonClient
from cortex.lib.context import CallContext
from cortex.lib.errors import UserCodeError
from cortex.lib.predictor.base import Hook
from cortex.lib.predictor.calling import guarded, is_async, on_the_loop, read_payload, set_up
from cortex.lib.slots import Slots
from cortex.lib.spec.api_spec import CLASS_NAMES, ApiSpec, CodeSpec, PredictorType
from cortex.lib.wording import listing, quote, suggest

_HOW_TO_CHOOSE = {
    "python": "set predictor.type to python",
    "onnx": "give an ONNX model in predictor.models.path, and type: onnx",
    "tensorflow": "give a SavedModel in predictor.models.path, or predictor.tf_serving.address, "
    "and type: tensorflow",
}
_NEEDS = {
    "model_path": "it needs predictor.models.path",
    "python_client": "it needs predictor.models, and type: python",
    "onnx_client": "it needs predictor.models, with an ONNX model",
    "tensorflow_client": "it needs type: tensorflow",
}
# A `**kwargs` is not given these, as it may hand what it gets to code that does not expect them.
_ONLY_IF_NAMED = {"job_spec", "proto_module_pb2", "metrics_client", "python_client", "batch_id"}


def adapt_class(
    names: Mapping[str, Any],
    spec: ApiSpec,
    kind: PredictorType,
    offered: Mapping[str, object],
    slots: Slots,
) -> Hook:
    """Builds the predictor from those of the `offered` arguments that it declares."""
    code = spec.predictor.code
    assert code is not None
    cls = _find_class(names, code, kind)
    place = f"{code.path}: {cls.__name__}"
    offered = {**offered, "job_spec": None, "proto_module_pb2": None}
    arguments = {name: offered[name] for name in _declared(cls, offered, f"{place}.__init__")}
    _require(cls, "predict", "payload", place)
    if isinstance(client := arguments.get("python_client"), PythonClient):
        _require(cls, "load_model", "model_path", place)
        if is_async(cls.load_model):
            raise UserCodeError(f"{place}.load_model is async; make it a plain `def`")
    for_async = is_async(cls.predict)
    instance = set_up(lambda: cls(**arguments), f"{place}()", slots, for_async=for_async)
    if isinstance(client, PythonClient):
        client.set_load_method(instance.load_model)

    readers: dict[str, Callable[[Request, CallContext], object]] = {
        "payload": partial(read_payload, spec.dialect.payload_label),
        "query_params": lambda request, _: request.query,
        "headers": lambda request, _: request.headers,
        "batch_id": lambda request, _: None,
    }
    takes = _declared(instance.predict, readers, f"{place}.predict")
    predict = guarded(instance.predict, f"{code.path}: predict")
    if getattr(instance, "post_predict", None) is None:
        return Hook(_reader(readers, takes), lambda values: predict(**values))

    known = ["response", "payload", "query_params", "headers"]
    later = _declared(instance.post_predict, known, f"{place}.post_predict")
    post_predict = guarded(
        on_the_loop(instance.post_predict) if for_async else instance.post_predict,
        f"{code.path}: post_predict",
    )
    return Hook(
        _reader(readers, [*takes, *later]),
        lambda values: predict(**{name: values[name] for name in takes}),
        lambda values, result: post_predict(**{name: values.get(name, result) for name in later}),
    )


def _reader(
    readers: Mapping[str, Callable[[Request, CallContext], object]], wanted: Collection[str]
) -> Callable[[Request, CallContext], dict[str, object]]:
    chosen = [(name, reader) for name, reader in readers.items() if name in wanted]
    return lambda request, context: {name: reader(request, context) for name, reader in chosen}


def _find_class(names: Mapping[str, Any], code: CodeSpec, kind: PredictorType) -> Any:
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


def _declared(function: Any, offered: Collection[str], place: str) -> list[str]:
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

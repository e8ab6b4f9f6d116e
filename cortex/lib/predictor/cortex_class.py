"""Adapts a `PythonPredictor` or `ONNXPredictor` class. Arguments go by name, if declared."""

import inspect
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any

from cortex.lib.call import Request
from cortex.lib.context import CallContext
from cortex.lib.errors import HTTPError, InputError, PredictorError, UserCodeError
from cortex.lib.predictor.base import Hook
from cortex.lib.predictor.importing import user_code
from cortex.lib.slots import Slots
from cortex.lib.spec.api_spec import CodeSpec, PredictorType
from cortex.lib.wording import listing, quote, suggest

_CLASS_NAMES = {"python": "PythonPredictor", "onnx": "ONNXPredictor"}
_HOW_TO_CHOOSE = {
    "python": "set predictor.type to python",
    "onnx": "give an ONNX model in predictor.models.path, and type: onnx",
}


def _payload(request: Request, context: CallContext) -> object:
    payload = request.body.payload()
    context.show("payload", payload)
    return payload


_PREDICT_ARGUMENTS: dict[str, Callable[[Request, CallContext], object]] = {
    "payload": _payload,
    "query_params": lambda request, _: request.query,
    "headers": lambda request, _: request.headers,
}


def adapt_class(
    module: ModuleType,
    code: CodeSpec,
    kind: PredictorType,
    offered: Mapping[str, object],
    slots: Slots,
) -> Hook:
    """Builds the predictor from those of the `offered` arguments that it declares."""
    cls = _find_class(module, code, kind)
    place = f"{code.path}: {cls.__name__}"
    if not callable(getattr(cls, "predict", None)):
        raise UserCodeError(f"{place} has no predict method; add `def predict(self, payload)`")
    if inspect.iscoroutinefunction(cls.predict):
        raise UserCodeError(f"{place}.predict is async; make it a plain `def`")
    arguments = {name: offered[name] for name in _declared(cls, offered, f"{place}.__init__")}

    def build() -> Any:
        with user_code(f"{place}()"):
            return cls(**arguments)

    # Some frameworks must be used on the thread that set them up.
    predict = (slots.submit(build).result() if slots.count == 1 else build()).predict
    declared = _declared(predict, _PREDICT_ARGUMENTS, f"{place}.predict")
    readers = [(name, _PREDICT_ARGUMENTS[name]) for name in declared]

    def read(request: Request, context: CallContext) -> dict[str, object]:
        return {name: reader(request, context) for name, reader in readers}

    def run(values: dict[str, object]) -> object:
        try:
            return predict(**values)
        except BaseException as error:  # sys.exit() too: it ends one request, not a slot
            if isinstance(error, HTTPError) and not isinstance(error, InputError):
                raise
            raise PredictorError(f"{code.path}: predict", error) from None

    return Hook(read, run)


def _find_class(module: ModuleType, code: CodeSpec, kind: PredictorType) -> Any:
    name = code.class_name or _CLASS_NAMES[kind]
    classes = {key: value for key, value in vars(module).items() if inspect.isclass(value)}
    if name in classes:
        return classes[name]
    other = next((each for each, known in _CLASS_NAMES.items() if known in classes), None)
    if other and code.class_name is None:
        hint = f"for its {_CLASS_NAMES[other]}, {_HOW_TO_CHOOSE[other]}"
    else:
        hint = f"its classes: {listing(classes)}"
    raise UserCodeError(f"{code.path} has no class {quote(name)}; {hint}")


def _declared(function: Any, offered: Collection[str], place: str) -> list[str]:
    names = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            return list(offered)
        if parameter.kind is parameter.VAR_POSITIONAL:
            continue
        if parameter.name not in offered:
            hint = suggest(parameter.name, offered)
            if parameter.name in ("onnx_client", "model_path"):
                hint = "it needs predictor.models, and for onnx_client an ONNX model"
            raise UserCodeError(
                f"{place} takes the unknown argument {quote(parameter.name)}; {hint}"
            )
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise UserCodeError(f'{place}: arguments are passed by name; remove the "/"')
        names.append(parameter.name)
    return names

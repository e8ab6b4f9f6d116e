"""What a class may import from `seldon_core`, where that is not installed."""

import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any

HOME = "seldon_core.user_model"
KINDS = ("COUNTER", "GAUGE", "TIMER")

_OPERATIONS = (
    "predict",
    "send_feedback",
    "transform_input",
    "transform_output",
    "route",
    "aggregate",
    "health_status",
)
_OTHER_HOOKS = ("tags", "metrics", "class_names", "feature_names", "metadata", "init_metadata")
_MESSAGES = (
    *("SeldonMessage", "DefaultData", "Tensor", "Meta", "Metric", "Status", "Feedback"),
    *("SeldonMessageList", "SeldonModelMetadata", "SeldonMessageMetadata"),
)


class SeldonMicroserviceException(Exception):
    status_code = 400

    def __init__(
        self,
        message: object,
        status_code: int | None = None,
        payload: object = None,
        reason: str = "MICROSERVICE_BAD_DATA",
    ) -> None:
        super().__init__(message)
        self.message, self.payload, self.reason = message, payload, reason
        self.status_code = status_code or self.status_code

    def to_dict(self) -> dict[str, Any]:
        return {"status": {"status": 1, "code": -1, "info": self.message, "reason": self.reason}}


class SeldonNotImplementedError(SeldonMicroserviceException):
    """The hook counts as absent."""


class SeldonResponse:
    def __init__(self, data: Any, tags: Any = None, metrics: Any = None) -> None:
        self.data, self.tags, self.metrics = data, tags or {}, metrics or []

    @classmethod
    def create(cls, data: Any) -> "SeldonResponse":
        return data if isinstance(data, cls) else cls(data)


class SeldonComponent:
    """It has every hook, and each counts as absent."""

    def __init__(self, **parameters: Any) -> None:
        """They are for a subclass to keep."""

    def load(self) -> None:
        """A subclass may call it."""


def _absent(self: object, *arguments: Any, **named: Any) -> Any:
    raise SeldonNotImplementedError("the class does not have this hook")


_absent.__module__ = HOME
for _hook in (*_OTHER_HOOKS, *(x + end for x in _OPERATIONS for end in ("", "_raw"))):
    setattr(SeldonComponent, _hook, _absent)


def is_a(value: object, kind: type) -> bool:
    """By name, as it may be of seldon-core's own class."""
    return any(each.__name__ == kind.__name__ for each in type(value).__mro__)


def install() -> None:
    if "seldon_core" in sys.modules or find_spec("seldon_core"):
        return
    error = {"SeldonMicroserviceException": SeldonMicroserviceException}
    classes = (SeldonComponent, SeldonResponse, SeldonNotImplementedError)
    makers = {f"create_{kind.lower()}": partial(_metric, kind) for kind in KINDS}
    modules: dict[str, dict[str, Any]] = {
        "seldon_core": {},
        HOME: {each.__name__: each for each in classes} | error,
        "seldon_core.flask_utils": error,
        "seldon_core.microservice": error,
        "seldon_core.metrics": makers | {kind: kind for kind in KINDS},
        "seldon_core.proto": {},
        "seldon_core.proto.prediction_pb2": {"__getattr__": _message_class, "__all__": _MESSAGES},
    }
    for name, members in modules.items():
        spec = ModuleSpec(name, None, is_package=not members)
        module = sys.modules[name] = module_from_spec(spec)
        vars(module).update(members)
        parent, _, last = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], last, module)


def _metric(kind: str, key: str, value: float) -> dict[str, Any]:
    return {"key": key, "type": kind, "value": value}


def _message_class(name: str) -> Any:
    if name not in _MESSAGES:
        raise AttributeError(f"the stand-in for prediction_pb2 has no {name!r}")
    from cortex.compat.seldon.proto_codec import public

    return public(f"seldon.protos.{name}")

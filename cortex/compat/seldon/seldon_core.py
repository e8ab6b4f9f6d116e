"""Provides what a class may import from `seldon_core`, where that package is not installed."""

import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any

from cortex.compat.seldon.messages import OPERATIONS

USER_MODEL = "seldon_core.user_model"  # a hook that is defined in this module counts as absent
METRIC_TYPES = ("COUNTER", "GAUGE", "TIMER")

_OTHER_HOOKS = ("tags", "metrics", "class_names", "feature_names", "metadata", "init_metadata")
_MESSAGES = (
    *("SeldonMessage", "DefaultData", "Tensor", "Meta", "Metric", "Status", "Feedback"),
    *("SeldonMessageList", "SeldonModelMetadata", "SeldonMessageMetadata"),
)


def install_seldon_core() -> None:
    """Put our modules in `sys.modules`, unless the real package can be imported."""
    if "seldon_core" in sys.modules or find_spec("seldon_core"):
        return
    error = {"SeldonMicroserviceException": SeldonMicroserviceException}
    classes = (SeldonComponent, SeldonResponse, SeldonNotImplementedError)
    creators = {f"create_{kind.lower()}": partial(_metric, kind) for kind in METRIC_TYPES}
    modules: dict[str, dict[str, Any]] = {
        "seldon_core": {},
        USER_MODEL: {each.__name__: each for each in classes} | error,
        "seldon_core.flask_utils": error,
        "seldon_core.microservice": error,
        "seldon_core.metrics": creators | {kind: kind for kind in METRIC_TYPES},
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


def is_a(value: object, kind: type) -> bool:
    """Do `isinstance` by the class's name, so that the real package's classes match too."""
    return any(each.__name__ == kind.__name__ for each in type(value).__mro__)


class SeldonMicroserviceException(Exception):
    """Lets a hook fail with a status and a reason of its choice."""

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
        """Return the body of the failure's reply."""
        return {"status": {"status": 1, "code": -1, "info": self.message, "reason": self.reason}}


class SeldonNotImplementedError(SeldonMicroserviceException):
    """Lets a hook say that it is to count as absent."""


class SeldonResponse:
    """Holds a hook's result, with tags and metrics for this one request."""

    def __init__(self, data: Any, tags: Any = None, metrics: Any = None) -> None:
        self.data, self.tags, self.metrics = data, tags or {}, metrics or []

    @classmethod
    def create(cls, data: Any) -> "SeldonResponse":
        """Wrap a result, unless it is wrapped already."""
        return data if isinstance(data, cls) else cls(data)


class SeldonComponent:
    """Serves as an optional base class. It has every hook, and each counts as absent."""

    def __init__(self, **parameters: Any) -> None:
        """Accept any parameters."""

    def load(self) -> None:
        """Do nothing, so that a subclass may call it."""


def _absent_hook(self: object, *arguments: Any, **named: Any) -> Any:
    raise SeldonNotImplementedError("the class does not have this hook")


_absent_hook.__module__ = USER_MODEL
for _name in (*_OTHER_HOOKS, *OPERATIONS, *(f"{each}_raw" for each in OPERATIONS)):
    setattr(SeldonComponent, _name, _absent_hook)


def _metric(kind: str, key: str, value: float) -> dict[str, Any]:
    return {"key": key, "type": kind, "value": value}


def _message_class(name: str) -> Any:
    if name not in _MESSAGES:
        raise AttributeError(f"prediction_pb2 has no {name!r} unless seldon-core is installed")
    from cortex.compat.seldon.grpc import user_message_class  # loads protobuf

    return user_message_class(f"seldon.protos.{name}")

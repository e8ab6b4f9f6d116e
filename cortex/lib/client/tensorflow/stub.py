"""Makes a predictor's own gRPC calls name the version that we serve.

Asked for no version, TF Serving would use its highest, which may not have passed the gate. It may
also know a version by another number than our callers do.
"""

import copy
from collections.abc import Callable
from typing import Any

import grpc

from cortex.models.version import LATEST


class VersionInterceptor(grpc.UnaryUnaryClientInterceptor):
    """`number_of(name, version)` gives TF Serving's number, or None to leave the call as it is."""

    def __init__(self, number_of: Callable[[str, str], int | None]) -> None:
        self._number_of = number_of

    def intercept_unary_unary(self, continuation: Any, details: Any, request: Any) -> Any:
        request = copy.deepcopy(request)  # the predictor may send the same one again
        for task in getattr(request, "tasks", [request]):  # MultiInference has several
            spec = task.model_spec
            asked = str(spec.version.value) if spec.HasField("version") else spec.version_label
            if (number := self._number_of(spec.name, asked or LATEST)) is not None:
                spec.version.value = number
        return continuation(details, request)

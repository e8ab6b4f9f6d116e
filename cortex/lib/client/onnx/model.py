"""One ONNX graph, loaded."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from cortex.config.spec import ApiSpec, PredictorSpec
from cortex.lib.client.files import external_files
from cortex.lib.client.onnx.independence.graph import find_obstacle
from cortex.lib.client.onnx.narrow_floats import has_narrow_floats, run_with_narrow_floats
from cortex.lib.client.onnx.providers import CUDA, choose_providers
from cortex.lib.client.onnx.runtime import InvalidArgument, ort
from cortex.lib.client.onnx.signature import read_signature
from cortex.lib.client.onnx.threads import ThreadPools
from cortex.lib.errors import InputError, ModelError
from cortex.lib.log import logger
from cortex.lib.tensor.binding import Binder
from cortex.lib.tensor.signature import TensorType
from cortex.lib.wording import listing, one_line, quote, redact

# ONNX Runtime's status prefix, and the C++ file, line and function that it names.
_INTERNALS = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h|cpp):\d+ (.*?\) (const )?)?"
)
# Faults of the input that ONNX Runtime reports under the same status as running out of memory.
_CAUSED_BY_INPUT = re.compile(
    "(?i)unknown category|broadcast|cannot be reshaped|dimension mismatch|division by zero"
)
_FATAL_ONLY = 4


class OnnxModel:
    def __init__(self, path: Path, source: str, spec: ApiSpec, pools: ThreadPools) -> None:
        # Before the session opens, so that the two copies of the weights are not held at once.
        self.batching_obstacle = find_obstacle(path)
        self.session = _open_session(path, source, spec.predictor, pools)
        self.provider: str = self.session.get_providers()[0]
        self.signature = read_signature(self.session, self.batching_obstacle is None)
        self.binder = Binder(self.signature.inputs, spec.predictor.missing_values, spec.tensors)
        self._run: Callable[[Mapping[str, Any]], list[Any]]
        if has_narrow_floats(self.signature):
            self._run = partial(run_with_narrow_floats, self.session, self.signature)
        else:
            # The wrapper checks again what the binder has, and takes as long as a small model.
            session, names = self.session, [field.name for field in self.signature.outputs]
            self._run = lambda feed: getattr(session, "_sess", session).run(names, feed, None)

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        try:
            return self._run(feed)
        except Exception as error:
            if disagreement := self._disagreement(feed):
                raise InputError(disagreement) from None
            if isinstance(error, InvalidArgument) or _CAUSED_BY_INPUT.search(str(error)):
                raise InputError(f"the model refused the input: {redact(_reason(error))}") from None
            raise

    def _disagreement(self, feed: Mapping[str, Any]) -> str | None:
        """Asked only after a failure, as exporters also give one name to unrelated dimensions."""
        seen: dict[str, tuple[str, int]] = {}
        for field in self.signature.inputs:
            if field.name in feed and isinstance(field.type, TensorType):
                for label, size in zip(
                    field.type.shape or (), feed[field.name].shape, strict=False
                ):
                    if isinstance(label, str):
                        first, first_size = seen.setdefault(label, (field.name, size))
                        if size != first_size:
                            return (
                                f"input {quote(field.name)}: the dimension {quote(label)} is "
                                f"{size} here and {first_size} in {quote(first)}; they must agree"
                            )
        return None


def _open_session(path: Path, source: str, spec: PredictorSpec, pools: ThreadPools) -> Any:
    providers = choose_providers(spec.providers, ort.get_available_providers())
    names = [name for name, _ in providers]
    if CUDA in names:
        ort.preload_dlls()  # finds CUDA and cuDNN when pip installed them

    def start(options: Any) -> Any:
        options.log_severity_level = _FATAL_ONLY  # errors are raised too, and quote callers raw
        # By path and not from bytes, so that external weights are found beside the graph.
        return ort.InferenceSession(str(path), options, [(n, dict(o)) for n, o in providers])

    try:
        session = pools.open(path, start)
    except Exception as error:
        raise ModelError(f"{source}: {_load_problem(path, error)}") from None
    session.disable_fallback()  # it would swap the session under running requests
    if failed := [name for name in names if name not in session.get_providers()]:
        problem = f"{listing(failed)} did not start; check the driver and its libraries"
        if spec.providers:
            raise ModelError(f"predictor.providers: {problem}")
        logger.warning("%s runs on the CPU: %s", source, problem)
    return session


def _load_problem(path: Path, error: Exception) -> str:
    try:
        absent = sorted(name for name in external_files(path) if not (path.parent / name).exists())
        with path.open("rb") as file:
            is_pointer = file.read(64).startswith(b"version https://git-lfs")
    except OSError as unreadable:
        return f"cannot read {path.name}: {unreadable.strerror}"
    if absent:
        return f"{path.name} keeps weights in {listing(absent)}, which must lie beside it"
    if is_pointer:
        return f"{path.name} is a Git LFS pointer; fetch the model with `git lfs pull`"
    return f"ONNX Runtime cannot load {path.name}: {_reason(error)}"


def _reason(error: Exception) -> str:
    return one_line(_INTERNALS.sub("", str(error)))

"""Runs ONNX models in ONNX Runtime, and holds the `onnx_client` that predictors are given."""

import ctypes
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast
from weakref import WeakSet

import numpy as np
from google.protobuf.message import DecodeError

from cortex.lib.client.clients import ModelClient
from cortex.lib.client.files import ModelFiles, external_files
from cortex.lib.client.model import Model, refused_input
from cortex.lib.client.onnx_independence import find_obstacle
from cortex.lib.client.onnx_missing import inputs_that_take_nan
from cortex.lib.client.onnx_zipmap import ZipMap, cut_zipmaps
from cortex.lib.client.runtimes import RUNTIMES
from cortex.lib.client.settings import LATEST, Provider, RuntimeSettings
from cortex.lib.errors import InputError, ModelError
from cortex.lib.log import logger
from cortex.lib.protos.messages import message
from cortex.lib.tensor.arrays import from_bfloat16_bits, to_bfloat16_bits
from cortex.lib.tensor.results import MapRows
from cortex.lib.tensor.signature import (
    Array,
    Field,
    MapType,
    OpaqueType,
    SequenceType,
    Shape,
    Signature,
    TensorType,
    ValueType,
)
from cortex.lib.tensor.tables import is_table
from cortex.lib.wording import listing, one_line, quote

ort = RUNTIMES["onnx"].import_library()
ort.disable_telemetry_events()

_PROVIDER = "ExecutionProvider"
CPU, CUDA = "CPU" + _PROVIDER, "CUDA" + _PROVIDER
# TensorRT and CoreML must be asked for: the first takes minutes to start, and the second may round.
_GPUS = (CUDA, "ROCM" + _PROVIDER, "MIGraphX" + _PROVIDER, "Dml" + _PROVIDER)

_MAX_OWN_POOLS = 4  # how many open sessions get a thread pool of their own, whatever their size
_LARGE_BYTES = 8 * 2**20  # a model of this size always gets its own pool, which then costs little
_LOG_FATAL_ONLY = 4

# ONNX Runtime's status prefix, and the C++ file, line and function that it names.
_INTERNALS = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h|cpp):\d+ (.*?\) (const )?)?"
)
_InvalidArgument = ort.capi.onnxruntime_pybind11_state.InvalidArgument
# Faults of the input that ONNX Runtime reports under the same status as running out of memory.
_CAUSED_BY_INPUT = re.compile(
    "(?i)unknown category|broadcast|cannot be reshaped|dimension mismatch|division by zero"
)

_RENAMED_TYPES = {"float": "float32", "double": "float64"}
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = {name: name for name in ("bool", "float16", "float32", "float64", *_INTEGERS)}
_DTYPES["string"] = "object"
# NumPy lacks these types, so callers see them as float32.
_NARROW_INPUTS, _NARROW_OUTPUTS = ("bfloat16",), ("bfloat16", "float8e4m3fn")
_BFLOAT16 = 16  # TensorProto.BFLOAT16


class OnnxModel(Model):
    """An ONNX graph in an ONNX Runtime session."""

    platform = "onnx_onnxv1"

    def __init__(self, path: Path, files: ModelFiles, settings: RuntimeSettings) -> None:
        # The graph is read before the session opens, so that only one holds the weights at a time.
        self.batching_obstacle, nullable = inspect_graph(path)
        graph, self._zipmaps = _without_zipmaps(path) if settings.runs_by_column else (None, {})
        self.session = session = open_session(path, graph, files.source, settings)
        self.provider = session.get_providers()[0]
        signature = _read_signature(
            session, self._zipmaps, nullable, has_rows_first=self.batching_obstacle is None
        )
        required = [field for field in signature.inputs if field.required]
        columns = [field.name for field in required] if is_table(required) else None
        super().__init__(signature, settings, columns=columns)
        self._run: Callable[[Mapping[str, Any]], list[Any]]
        if any(x.type.name in _NARROW_OUTPUTS for x in (*signature.inputs, *signature.outputs)):
            self._run = partial(_run_with_narrow_floats, session, signature)
        else:
            # The session's Python wrapper repeats the binder's checks, and takes as long as a
            # small model does. So the private session inside it is called, where there is one.
            names = [field.name for field in signature.outputs]
            self._run = lambda feed: getattr(session, "_sess", session).run(names, feed, None)

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        outputs = self.run_by_column(feed)
        if not self._zipmaps:
            return outputs
        return [x.to_list() if type(x) is MapRows else x for x in outputs]

    def run_by_column(self, feed: Mapping[str, Any]) -> list[Any]:
        try:
            outputs = self._run(feed)
        except Exception as error:
            if conflict := self._dimension_conflict(feed):
                raise InputError(conflict) from None
            if isinstance(error, _InvalidArgument) or _CAUSED_BY_INPUT.search(str(error)):
                raise refused_input(_reason(error)) from None
            raise
        for at, field in enumerate(self.signature.outputs) if self._zipmaps else ():
            if zipmap := self._zipmaps.get(field.name):
                outputs[at] = zipmap.apply(outputs[at])
        return outputs

    def _dimension_conflict(self, feed: Mapping[str, Any]) -> str | None:
        """Describe two dimensions of one name that differ in size, if the inputs have any.

        Call this only after a failure, as exporters also give one name to unrelated dimensions.
        """
        seen: dict[str, tuple[str, int]] = {}
        for field in self.signature.inputs:
            if field.name not in feed or not isinstance(field.type, TensorType):
                continue
            for label, size in zip(field.type.shape or (), feed[field.name].shape, strict=False):
                if isinstance(label, str):
                    first, first_size = seen.setdefault(label, (field.name, size))
                    if size != first_size:
                        return (
                            f"input {quote(field.name)}: the dimension {quote(label)} is "
                            f"{size} here and {first_size} in {quote(first)}; they must agree"
                        )
        return None


class OnnxClient(ModelClient):
    """The `onnx_client` of a predictor. `predict` returns a list of the outputs, in order."""

    outputs_by_position = True

    @property
    def session(self) -> Any:
        """Return the `onnxruntime.InferenceSession` of the request's model."""
        return self._source.acquire(None, LATEST).session

    @property
    def sessions(self) -> dict[str, Any]:
        return {name: self._source.acquire(name, LATEST).session for name in self._source.names()}

    def get_model(
        self, model_name: str | None = None, model_version: str = LATEST
    ) -> dict[str, Any]:
        """Return a version's session and the descriptions of its inputs."""
        model: OnnxModel = self._source.acquire(model_name, model_version)
        return {
            "session": model.session,
            "signatures": model.session.get_inputs(),
            "input_signatures": model.describe_inputs(),
        }

    def handler_signatures(self) -> tuple[object, object]:
        session = cast(OnnxModel, self._source.inspect(None)).session
        return session.get_inputs(), session.get_outputs()

    def _result(self, model: Model, outputs: list[Any]) -> list[Any]:
        return outputs


def choose_providers(configured: Sequence[Provider], available: Sequence[str]) -> list[Provider]:
    """Return the configured execution providers, or else the first GPU followed by the CPU."""
    if not configured:
        gpus = [name for name in _GPUS if name in available]
        return [(name, {}) for name in (*gpus[:1], CPU)]
    by_short_name = {_short_name(name): name for name in available}
    for name, _ in configured:
        if _short_name(name) not in by_short_name:
            raise ModelError(
                f"predictor.providers: the installed ONNX Runtime has no {quote(name)}, only "
                f"{listing(available)}; for CUDA, replace onnxruntime with onnxruntime-gpu"
            )
    return [(by_short_name[_short_name(name)], options) for name, options in configured]


def _short_name(provider: str) -> str:
    return provider.strip().lower().removesuffix(_PROVIDER.lower())


def read_graph(path: Path) -> Any:
    """Return the graph in a file, without its external weights."""
    return message("onnx.ModelProto").FromString(path.read_bytes()).graph


def inspect_graph(path: Path) -> tuple[str | None, set[str]]:
    """Return what keeps a graph from being batched, and the inputs in which it handles NaN."""
    try:
        graph = read_graph(path)
    except (OSError, DecodeError, ValueError):
        return "its graph cannot be read", set()
    return find_obstacle(graph), inputs_that_take_nan(graph)


def _without_zipmaps(path: Path) -> tuple[bytes | None, dict[str, ZipMap]]:
    """Return a graph with its ZipMap nodes cut off, and those nodes. None is the file as it is."""
    with suppress(OSError):
        if not external_files(path):  # a graph in memory could not find them
            graph, zipmaps = cut_zipmaps(path.read_bytes())
            return graph if zipmaps else None, zipmaps
    return None, {}


def open_session(
    path: Path,
    graph: bytes | None,
    source: str,
    settings: RuntimeSettings,
    weights: Mapping[str, Array] | None = None,
) -> Any:
    """Open `graph` with its external `weights`, or else the file. Raises ModelError."""
    providers = choose_providers(settings.providers, ort.get_available_providers())
    names = [name for name, _ in providers]
    if CUDA in names:
        ort.preload_dlls()  # finds CUDA and cuDNN when pip installed them
    try:
        session = _THREAD_POOLS.open_session(path, graph, weights or {}, providers, settings)
    except Exception as error:
        raise ModelError(f"{source}: {_load_problem(path, error)}") from None
    session.disable_fallback()  # it would swap the session under running requests
    if failed := [name for name in names if name not in session.get_providers()]:
        problem = f"{listing(failed)} did not start; check the driver and its libraries"
        if settings.providers:
            raise ModelError(f"predictor.providers: {problem}")
        logger.warning("%s runs on the CPU: %s", source, problem)
    return session


class _ThreadPools:
    """Opens the sessions of this process so that its threads do not grow with their number.

    ONNX Runtime has one pool for the whole process, but that has two costs. Its threads spin for
    tens of milliseconds after each run. And once it exists, a session with the default options
    fails to open, which would break users' code. So the first few sessions have pools of their own.
    Later ones use the shared pool if no user code runs here. Otherwise, a small model runs on the
    thread that calls it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards the three below
        self._with_own_pool = WeakSet[Any]()
        self._opening = 0  # sessions that would fail if the shared pool started meanwhile
        self._is_shared = False

    def open_session(
        self,
        path: Path,
        graph: bytes | None,
        weights: Mapping[str, Array],
        providers: list[Provider],
        settings: RuntimeSettings,
    ) -> Any:
        """Open `graph`, or else the file, with its own pool, the shared one, or none."""
        options = ort.SessionOptions()
        options.log_severity_level = _LOG_FATAL_ONLY  # its error lines would quote callers' data
        options.inter_op_num_threads = 1
        # Threads may spin between the steps of a run, but not after it, when others need cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if values := [ort.OrtValue.ortvalue_from_numpy(array) for array in weights.values()]:
            options.add_external_initializers(list(weights), values)  # the session copies them
        # A file is opened by its path, so that external weights are found.
        create_session = partial(
            ort.InferenceSession,
            graph or str(path),
            options,
            [(name, dict(x)) for name, x in providers],
        )
        with self._lock:
            has_free_pool = len(self._with_own_pool) + self._opening < _MAX_OWN_POOLS
            may_start_shared = settings.may_share_threads and not (self._opening or self._is_shared)
            if may_start_shared and not has_free_pool:
                ort.set_global_thread_pool_sizes(settings.threads, 1)
                self._is_shared = True
            is_shared = self._is_shared
            if not is_shared:
                self._opening += 1
        if is_shared:
            options.use_per_session_threads = False
            return create_session()
        try:
            has_pool = has_free_pool or _size_with_weights(path) >= _LARGE_BYTES
            options.intra_op_num_threads = settings.threads if has_pool else 1
            session = create_session()
            if has_pool:
                with self._lock:
                    self._with_own_pool.add(session)
            return session
        finally:
            with self._lock:
                self._opening -= 1


_THREAD_POOLS = _ThreadPools()


def _size_with_weights(graph: Path) -> int:
    files = (graph, *(graph.parent / name for name in external_files(graph)))
    return sum(file.stat().st_size for file in files)


def _load_problem(path: Path, error: Exception) -> str:
    """Return the likeliest reason why a graph has failed to load."""
    try:
        absent = sorted(name for name in external_files(path) if not (path.parent / name).exists())
    except OSError as unreadable:
        return f"cannot read {path.name}: {unreadable.strerror}"
    if absent:
        return f"{path.name} keeps weights in {listing(absent)}, which must lie beside it"
    if "Protobuf parsing failed" in str(error):
        return f"ONNX Runtime cannot load {path.name}: it is cut short, or is not an ONNX graph"
    return f"ONNX Runtime cannot load {path.name}: {_reason(error)}"


def _reason(error: Exception) -> str:
    """Return an error's message on one line, without ONNX Runtime's source locations."""
    return one_line(_INTERNALS.sub("", str(error)))


def _read_signature(
    session: Any, zipmaps: Mapping[str, ZipMap], nullable: set[str], *, has_rows_first: bool
) -> Signature:
    """Return a session's signature. An initializer that may be overridden is an optional input."""

    def fields(nodes: list[Any], narrow: tuple[str, ...], required: bool = True) -> list[Field]:
        return [
            Field(
                node.name,
                # ONNX Runtime gives [] for a scalar and for an unknown rank, and checks neither.
                _parse_type(node.type, tuple(node.shape) or None, narrow),
                required and not node.type.startswith("optional("),
                node.name in nullable and node.type in ("tensor(float)", "tensor(double)"),
            )
            for node in nodes
        ]

    inputs = fields(session.get_inputs(), _NARROW_INPUTS)
    defaults = fields(session.get_overridable_initializers(), _NARROW_INPUTS, required=False)
    outputs = [
        Field(x.name, _parse_type(zipmaps[x.name].type_name)) if x.name in zipmaps else x
        for x in fields(session.get_outputs(), _NARROW_OUTPUTS)
    ]
    return Signature((*inputs, *defaults), tuple(outputs), has_rows_first)


def _parse_type(text: str, shape: Shape | None = None, narrow: tuple[str, ...] = ()) -> ValueType:
    """Read one of ONNX Runtime's type strings, such as "seq(map(int64,tensor(float)))".

    A tensor whose type is among `narrow` is held as float32.
    """
    outer, _, inner = text.removesuffix(")").partition("(")
    if outer == "optional":
        return _parse_type(inner, shape, narrow)
    if outer == "tensor":
        name = _RENAMED_TYPES.get(inner, inner)
        if dtype := "float32" if name in narrow else _DTYPES.get(name):
            return TensorType(name, np.dtype(dtype), shape)
    elif outer == "seq":
        if not isinstance(item := _parse_type(inner), OpaqueType):
            return SequenceType(text, item)
    elif outer == "map":
        key_text, _, value_text = inner.partition(",")
        key, value = _parse_type(f"tensor({key_text})"), _parse_type(value_text)
        if isinstance(key, TensorType) and isinstance(value, TensorType):
            return MapType(text, key, value)
    return OpaqueType(text)


def _run_with_narrow_floats(
    session: Any, signature: Signature, feed: Mapping[str, Any]
) -> list[Any]:
    """Run a session that has float types that NumPy lacks, converting from and to float32."""
    values = dict(feed)
    for name in (x.name for x in signature.inputs if x.type.name == "bfloat16" and x.name in feed):
        bits = to_bfloat16_bits(name, feed[name])
        values[name] = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _BFLOAT16)
    if not any(field.type.name in _NARROW_OUTPUTS for field in signature.outputs):
        return list(session.run(None, values))
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            values[name] = ort.OrtValue.ortvalue_from_numpy(np.asarray(value, order="C"))
    return list(map(_from_ort_value, signature.outputs, session.run_with_ort_values(None, values)))


def _from_ort_value(field: Field, value: Any) -> Any:
    if field.type.name not in _NARROW_OUTPUTS:
        return value.numpy()
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    if field.type.name == "bfloat16":
        return from_bfloat16_bits(np.frombuffer(data, np.uint16)).reshape(value.shape())
    return _from_float8_bits(np.frombuffer(data, np.uint8)).reshape(value.shape())


def _from_float8_bits(bits: Array) -> Array:
    """Decode float8e4m3fn: a sign, 4 bits of exponent and 3 of fraction, with no infinity."""
    exponent, fraction = (bits >> 3 & 15).astype(np.int32), (bits & 7) / 8
    size = np.ldexp(fraction + (exponent > 0), np.maximum(exponent, 1) - 7)
    size = np.where(bits & 0x7F == 0x7F, np.nan, size)
    return np.where(bits >> 7, -size, size).astype(np.float32)

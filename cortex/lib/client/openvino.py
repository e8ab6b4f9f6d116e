"""Runs models in OpenVINO, and holds the `openvino_client` that predictors are given.

The settings of a model (batch_size, shape, layout ...) mean what they do in OpenVINO Model Server.
An IR is OpenVINO's own format: an .xml graph with a .bin file of weights.
"""

import json
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct

from cortex.lib.client.clients import ModelClient
from cortex.lib.client.files import ModelFiles, external_files, is_openvino_ir
from cortex.lib.client.model import Model
from cortex.lib.client.runtimes import MAPPING_FILE, RUNTIMES
from cortex.lib.client.settings import AUTO, LATEST, Extents, OpenVinoSpec, RuntimeSettings
from cortex.lib.errors import InputError, ModelError
from cortex.lib.log import logger
from cortex.lib.tensor.signature import (
    Array,
    Dimension,
    Field,
    Signature,
    TensorType,
    format_shape,
    shape_mismatch,
)
from cortex.lib.wording import listing, one_line, quote, redact, suggest

ov = RUNTIMES["openvino"].import_library()

T = TypeVar("T")
InputExtents = tuple[Extents | None, ...]  # what a network is compiled for; None is any rank
InputShapes = tuple[tuple[int, ...], ...]  # what one request has

_MAX_RECOMPILED = 4  # the networks that a version keeps under `auto`, beside its initial one
_MAX_CHECKED_SHAPES = 16384  # how many valid shapes a compiled network remembers

_OPEN = (-1, -1)  # the extent of an axis that may have any size
# OpenVINO would otherwise choose bfloat16 or float16, and quantise on the fly, where it can.
_FULL_PRECISION = {"INFERENCE_PRECISION_HINT": "f32", "EXECUTION_MODE_HINT": "ACCURACY"}
_INT32 = np.iinfo(np.int32)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_DTYPES = {"boolean": "bool", "f16": "float16", "f32": "float32", "f64": "float64"}
_DTYPES |= {f"{x[0]}{bits}": f"{x}{bits}" for x in ("int", "uint") for bits in (8, 16, 32, 64)}
_UNNAMED_PORTS = {"inputs": "in", "outputs": "out"}
_INTERNALS = re.compile(
    r"(?m)^(Exception from|Check '.*' failed at) \S+:\d+:$"
    r"|(?<=^While validating node )'.*' with friendly_name "
)


class OpenVinoModel(Model):
    """An IR or an ONNX graph, compiled by OpenVINO. Under `auto`, new shapes compile it again."""

    platform = "OpenVINO"
    batching_obstacle = "OpenVINO's operators are not known to keep rows apart"

    def __init__(self, path: Path, files: ModelFiles, settings: RuntimeSettings) -> None:
        spec = files.openvino
        self._core, self._device = _core(settings.threads), spec.target_device
        properties = json.loads(spec.plugin_config)
        self._properties = (
            properties if properties.keys() & _FULL_PRECISION else _FULL_PRECISION | properties
        )
        self._has_open_batch = True  # so that a change of batch size needs no compiling
        try:
            network, renamed = _read_network(self._core, path), _read_mapping(files)
            self._names = _public_names(network, "inputs", renamed)
            output_names = _public_names(network, "outputs", renamed)
            self._network = _with_layouts(network, self._names, output_names, spec)
            self._inputs = _plan_inputs(self._network, self._names, spec)
            self._initial_extents, reshaped, self.initial = self._compile_initial(path)
            super().__init__(self._read_signature(reshaped, output_names), settings)
        except ModelError as error:
            raise ModelError(f"{files.source}: {error}") from None
        devices = self.initial.compiled.get_property("EXECUTION_DEVICES")  # which AUTO has chosen
        self.provider = f"OpenVINO {devices if isinstance(devices, str) else ','.join(devices)}"
        self._is_auto = any(each.auto_axes for each in self._inputs)
        self._run_limit = threading.Semaphore(spec.nireq) if spec.nireq else None
        self._compiling = threading.Lock()  # one at a time; guards changes to _recompiled
        self._recompiled: dict[InputExtents, _CompiledNetwork] = {}  # the oldest first

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        arrays = [feed[name] for name in self._names]
        for at, array in enumerate(arrays):
            self._check_ranges(at, array)
        compiled = self._compiled_for(tuple(array.shape for array in arrays))
        if self._run_limit is None:
            return compiled.run(arrays)
        with self._run_limit:
            return compiled.run(arrays)

    def _compile_initial(self, path: Path) -> tuple[InputExtents, Any, "_CompiledNetwork"]:
        """Compile the network with an `auto` batch axis open, or fixed if the device refuses."""
        configured = tuple(each.extents for each in self._inputs)
        if (opened := self._extents_for(None)) != configured:
            with suppress(RuntimeError):
                network = _reshaped(self._network, opened)
                return opened, network, self._compile(network)
            self._has_open_batch = False
        try:
            network = _reshaped(self._network, configured)
        except RuntimeError as error:
            problem = f"cannot take that batch_size or shape: {_reason(error)}"
            raise ModelError(f"{path.name} {problem}") from None
        try:
            return configured, network, self._compile(network)
        except RuntimeError as error:
            problem = f"cannot compile {path.name} for {self._device}: {_reason(error)}"
            raise ModelError(f"OpenVINO {problem}") from None

    def _compile(self, network: Any) -> "_CompiledNetwork":
        return _CompiledNetwork(self._core, network, self._device, self._properties)

    def _extents_for(self, shapes: InputShapes | None) -> InputExtents:
        """Return the extents to compile for a request's shapes, or with None, at loading."""
        planned: list[Extents | None] = []
        for at, each in enumerate(self._inputs):
            extents = list(each.extents or ())
            for axis in each.auto_axes:
                if axis == each.batch_axis and self._has_open_batch:
                    extents[axis] = _OPEN
                elif shapes and extents[axis] != _OPEN:
                    extents[axis] = shapes[at][axis], shapes[at][axis]
            planned.append(each.extents and tuple(extents))
        return tuple(planned)

    def _read_signature(self, network: Any, output_names: list[str]) -> Signature:
        """Return the signature that callers see, in which every `auto` axis is open."""
        inputs = [
            x.extents and tuple(_OPEN if at in x.auto_axes else e for at, e in enumerate(x.extents))
            for x in self._inputs
        ]
        outputs = [_extents_of(port) for port in network.outputs]
        if tuple(inputs) != self._initial_extents:  # Compiling again may change any output's shape.
            outputs = [extents and (_OPEN,) * len(extents) for extents in outputs]
        return Signature(
            tuple(map(_field, self._names, network.inputs, inputs)),
            tuple(map(_field, output_names, network.outputs, outputs)),
            has_rows_first=False,
        )

    def _check_ranges(self, at: int, array: Array) -> None:
        """Raise InputError if a size or a number is out of range, which the binder cannot tell."""
        each, problem = self._inputs[at], None
        for axis, (least, most) in enumerate(each.extents or ()):
            if most >= 0 and axis not in each.auto_axes and not least <= array.shape[axis] <= most:
                declared = getattr(self.signature.inputs[at].type, "shape", ())
                problem = shape_mismatch(array.shape, declared)
        is_wide = array.dtype.kind in "iu" and not np.can_cast(array.dtype, np.int32)
        if is_wide and array.size and (array.min() < _INT32.min or array.max() > _INT32.max):
            problem = "OpenVINO computes integers in 32 bits, and a value does not fit in those"
        if array.dtype == np.float64 and (np.abs(array[np.isfinite(array)]) > _FLOAT32_MAX).any():
            problem = "OpenVINO computes floats in 32 bits, and a value does not fit in those"
        if problem:
            raise InputError(f"input {quote(self._names[at])}: {problem}")

    def _compiled_for(self, shapes: InputShapes) -> "_CompiledNetwork":
        """Return a network that takes these shapes, compiling one if needed. Raises InputError."""
        wanted = self._extents_for(shapes) if self._is_auto else self._initial_extents
        try:
            compiled = (
                self.initial if wanted == self._initial_extents else self._recompiled.get(wanted)
            )
            if compiled is None:
                with self._compiling:
                    compiled = self._recompiled.get(wanted) or self._recompile(wanted)
            compiled.check(shapes)
        except RuntimeError as error:
            pairs = zip(self._names, shapes, strict=True)
            got = ", ".join(f"{quote(name)} {format_shape(shape)}" for name, shape in pairs)
            raise InputError(f"the model cannot take {got}: {redact(_reason(error))}") from None
        return compiled

    def _recompile(self, extents: InputExtents) -> "_CompiledNetwork":
        self._recompiled[extents] = compiled = self._compile(_reshaped(self._network, extents))
        if len(self._recompiled) > _MAX_RECOMPILED:
            del self._recompiled[next(iter(self._recompiled))]
        return compiled


class OpenVinoClient(ModelClient):
    """The `openvino_client` of a predictor."""

    def get_model(self, model_name: str | None = None, model_version: str = LATEST) -> Any:
        """Return a version's `openvino.CompiledModel`, in the shapes that it was loaded with."""
        return self._source.acquire(model_name, model_version).initial.compiled


class _CompiledNetwork:
    """A network that is compiled for a device. Any thread may use it. Raises RuntimeError."""

    def __init__(
        self, core: Any, network: Any, device: str, properties: Mapping[str, object]
    ) -> None:
        self.compiled = core.compile_model(network, device, dict(properties))
        self._is_static = all(port.partial_shape.is_static for port in network.inputs)
        self._outputs = range(len(network.outputs))
        self._idle = [self.compiled.create_infer_request()]  # pop and append need no lock
        # `check` would require the input to fit both branches of an If, though only one runs.
        has_branches = any(each.get_type_name() == "If" for each in network.get_ops())
        self._checking = threading.Lock()  # guards _network_to_check, and changes to _checked
        self._network_to_check = None if self._is_static or has_branches else network.clone()
        self._checked: set[InputShapes] = set()

    def check(self, shapes: InputShapes) -> None:
        """Raise RuntimeError unless the graph is valid for these shapes.

        Where a size is open, the CPU plugin would multiply matrices that do not fit.
        """
        if self._network_to_check is None or shapes in self._checked:
            return
        with self._checking:
            for parameter, shape in zip(
                self._network_to_check.get_parameters(), shapes, strict=True
            ):
                parameter.set_partial_shape(ov.PartialShape(list(shape)))
            self._network_to_check.validate_nodes_and_infer_types()
            if len(self._checked) >= _MAX_CHECKED_SHAPES:
                self._checked.clear()
            self._checked.add(shapes)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """Return the outputs. Arrays are copied both ways, as OpenVINO reuses its memory."""
        try:
            request = self._idle.pop()
        except IndexError:
            request = self.compiled.create_infer_request()
        for at, array in enumerate(arrays):
            tensor = request.get_input_tensor(at)
            if not self._is_static:
                tensor.shape = array.shape
            tensor.data[...] = array
        request.infer(share_outputs=True)
        outputs = [request.get_output_tensor(at).data.copy() for at in self._outputs]
        self._idle.append(request)  # not reached after a failure, so that request is dropped
        return outputs


class _InputPlan(Struct, frozen=True):
    """Holds the shapes that one input accepts, once the settings are applied."""

    extents: Extents | None  # None: any rank
    batch_axis: int
    auto_axes: frozenset[int]  # the axes whose size follows the request


@cache
def _core(threads: int) -> Any:
    """Return an `openvino.Core`, with defaults that a model's plugin_config may override."""
    core = ov.Core()
    core.set_property({"ENABLE_MMAP": False})  # a local file may be overwritten while it serves
    # With pinning, each worker would pin its threads to the same cores.
    core.set_property("CPU", {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False})
    return core


def _reason(error: Exception) -> str:
    """Return an error's message on one line, without OpenVINO's source locations."""
    return one_line(_INTERNALS.sub("", str(error)))


def _read_network(core: Any, path: Path) -> Any:
    is_onnx = RUNTIMES["onnx"].has_suffix(path.name)
    if not is_onnx and not is_openvino_ir(path):
        raise ModelError(f"{path.name} is neither an OpenVINO IR nor an .onnx file")
    weights = sorted(external_files(path))
    absent = [name for name in weights if not (path.parent / name).exists()]
    try:
        if is_onnx or absent:  # an IR with no constants needs no weights
            network = core.read_model(str(path))
        else:
            network = core.read_model(str(path), str(path.parent / weights[0]))
    except RuntimeError as error:
        if absent:
            problem = f"keeps weights in {quote(absent[0])}, which must lie beside it"
            raise ModelError(f"{path.name} {problem}") from None
        raise ModelError(f"OpenVINO cannot read {path.name}: {_reason(error)}") from None
    if network.get_variables():
        raise ModelError(
            f"{path.name} keeps state between runs, which would pass from one caller to the next; "
            "export it with its state as inputs and outputs"
        )
    return network


def _read_mapping(files: ModelFiles) -> dict[str, dict[str, str]]:
    """Return the new names that mapping_config.json gives to "inputs" and to "outputs"."""
    name = next((each for each in files.names if each.lower() == MAPPING_FILE), None)
    try:
        content = json.loads(files.read_settings_file(name)) if name else {}
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{MAPPING_FILE}: malformed JSON: {error}") from None
    form = 'expected {"inputs": {"tensor": "new name"}, "outputs": {...}}'
    if not isinstance(content, dict):
        raise ModelError(f"{MAPPING_FILE}: {form}, got {quote(content)}")
    sides = {side.strip().lower(): names for side, names in content.items() if names is not None}
    for side, names in sides.items():
        is_mapping = side in _UNNAMED_PORTS and isinstance(names, dict)
        if not (is_mapping and all(isinstance(x, str) and x for x in names.values())):
            raise ModelError(f"{MAPPING_FILE}: {form}, got {quote({side: names})}")
    return sides


def _public_names(network: Any, side: str, mapping: dict[str, dict[str, str]]) -> list[str]:
    """Return the names that callers use for the "inputs" or the "outputs", after renaming."""
    renamed = mapping.get(side, {})
    public, unused = [], set(renamed)
    for at, port in enumerate(getattr(network, side)):
        unnamed = f"{_UNNAMED_PORTS[side]}_{at}"
        own = [port.any_name, *sorted(port.names)] if port.names else [unnamed]
        unused -= set(own)
        if (name := next((renamed[x] for x in own if x in renamed), own[0])) in public:
            raise ModelError(f"two {side} are named {quote(name)}; rename one")
        public.append(name)
    if unused:
        text = "%s: not acted on: %s; the model's %s are %s"
        logger.warning(text, MAPPING_FILE, listing(sorted(unused)), side, listing(public))
    return public


def _with_layouts(network: Any, inputs: list[str], outputs: list[str], spec: OpenVinoSpec) -> Any:
    """Return the network with the configured layouts, and with float32 in place of bfloat16."""
    layouts = _by_tensor("layout", spec.layout, inputs, outputs)
    steps = ov.preprocess.PrePostProcessor(network)
    sides = (steps.input, network.inputs, inputs), (steps.output, network.outputs, outputs)
    try:
        for step, ports, names in sides:
            for at, (port, name) in enumerate(zip(ports, names, strict=True)):
                if port.element_type == ov.Type.bf16:
                    step(at).tensor().set_element_type(ov.Type.f32)
                if name in layouts:
                    step(at).tensor().set_layout(ov.Layout(layouts[name][0]))
                    step(at).model().set_layout(ov.Layout(layouts[name][1]))
        return steps.build()
    except RuntimeError as error:
        raise ModelError(f"layout: it does not fit the model: {_reason(error)}") from None


def _plan_inputs(network: Any, names: list[str], spec: OpenVinoSpec) -> list[_InputPlan]:
    """Apply `shape` and `batch_size` to each input. Any `shape` overrides `batch_size`."""
    shapes: dict[str, Extents | str] = dict.fromkeys(names, AUTO)
    if spec.shape != (("", AUTO),):
        shapes = _by_tensor("shape", spec.shape, names)
    batch_size, plans = None if shapes else spec.batch_size, []
    for name, port in zip(names, network.inputs, strict=True):
        shape = shapes.get(name)
        extents = shape if isinstance(shape, tuple) else _extents_of(port)
        axis, auto_axes = _batch_axis(port, len(extents or ())), frozenset[int]()
        if extents and shape == AUTO:
            auto_axes = frozenset(range(len(extents)))
        elif extents and batch_size == AUTO:
            auto_axes = frozenset([axis])
        elif extents and isinstance(batch_size, tuple):
            extents = (*extents[:axis], batch_size, *extents[axis + 1 :])
        plans.append(_InputPlan(extents, axis, auto_axes))
    return plans


def _by_tensor(
    key: str, setting: Sequence[tuple[str, T]], inputs: list[str], outputs: Sequence[str] = ()
) -> dict[str, T]:
    """Return a setting's values by tensor name, having checked that the tensors exist."""
    known = [*inputs, *outputs]
    for name, _ in setting:
        if not name and len(inputs) != 1:
            raise ModelError(f"{key}: the model has {len(inputs)} inputs; give it for each by name")
        if name and name not in known:
            raise ModelError(f"{key}: the model has no {quote(name)}; {suggest(name, known)}")
    return {name or inputs[0]: value for name, value in setting}


def _batch_axis(port: Any, rank: int) -> int:
    layout = port.node.layout
    return int(layout.get_index_by_name("N")) % rank if rank and layout.has_name("N") else 0


def _reshaped(network: Any, inputs: InputExtents) -> Any:
    """Return a copy, which shares its weights, with new input shapes. Raises RuntimeError."""
    copy = network.clone()
    changes = {
        at: ov.PartialShape([ov.Dimension(*extent) for extent in extents])
        for at, extents in enumerate(inputs)
        if extents is not None and extents != _extents_of(network.input(at))
    }
    if changes:
        copy.reshape(changes)
    return copy


def _extents_of(port: Any) -> Extents | None:
    if (shape := port.partial_shape).rank.is_dynamic:
        return None
    return tuple(_OPEN if x.max_length < 0 else (x.min_length, x.max_length) for x in shape)


def _field(name: str, port: Any, extents: Extents | None) -> Field:
    if (dtype := _DTYPES.get(kind := port.element_type.get_type_name())) is None:
        raise ModelError(
            f"{quote(name)} is of type {kind}, which is not supported; convert it in the graph"
        )
    shape = None if extents is None else tuple(_dimension(*each) for each in extents)
    return Field(name, TensorType(dtype, np.dtype(dtype), shape))


def _dimension(least: int, most: int) -> Dimension:
    if most < 0:
        return None
    return least if least == most else f"{least}:{most}"

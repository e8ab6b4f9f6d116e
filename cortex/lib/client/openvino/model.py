"""One OpenVINO model, loaded."""

import json
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cortex.config.spec import ApiSpec, Extents, OpenVinoSpec
from cortex.lib.client.openvino.compiled import Compiled, Sizes
from cortex.lib.client.openvino.names import public_names
from cortex.lib.client.openvino.network import (
    OPEN,
    extents_of,
    field_of,
    planned_inputs,
    read_network,
    reshaped,
    with_layouts,
)
from cortex.lib.client.openvino.runtime import core, reason
from cortex.lib.errors import InputError, ModelError
from cortex.lib.tensor import signature as shapes
from cortex.lib.tensor.binding import Binder
from cortex.lib.tensor.signature import Array, Signature
from cortex.lib.wording import quote, redact

MAX_COMPILED = 4  # shapes that a version keeps under `auto`, beside the one it was loaded with

# OpenVINO would otherwise choose bfloat16 or float16, and quantise on the fly, where it can.
_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "EXECUTION_MODE_HINT": "ACCURACY"}
_INT32 = np.iinfo(np.int32)
_FLOAT32_MAX = float(np.finfo(np.float32).max)

Shapes = tuple[Extents | None, ...]


class OpenVinoModel:
    batching_obstacle: str | None = "OpenVINO's operators are not known to keep rows apart"

    def __init__(
        self, path: Path, mapping: Path | None, settings: OpenVinoSpec, spec: ApiSpec, threads: int
    ) -> None:
        """Raises ModelError."""
        self._core, self._device = core(threads), settings.target_device
        given = json.loads(settings.plugin_config)
        self._properties = given if given.keys() & _EXACT else _EXACT | given
        network = read_network(self._core, path)
        self._names, outputs = public_names(network, mapping)
        self._network = network = with_layouts(network, self._names, outputs, settings)
        self._inputs = planned_inputs(network, self._names, settings)
        self._opens_batch = True  # so that a change of batch size needs no compiling
        self._first_shapes, first, self.first = self._compile_first(path)
        devices = self.first.compiled.get_property("EXECUTION_DEVICES")  # which AUTO has chosen
        self.provider = f"OpenVINO {devices if isinstance(devices, str) else ','.join(devices)}"
        self._is_auto = any(each.auto_axes for each in self._inputs)
        self.signature = self._signature(first, outputs)
        self.binder = Binder(self.signature.inputs, spec.predictor.missing_values, spec.tensors)
        self._turns = threading.Semaphore(settings.nireq) if settings.nireq else None
        self._compiling = threading.Lock()  # one at a time; guards changes to the one below
        self._others: dict[Shapes, Compiled] = {}  # the oldest first

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        arrays = [feed[name] for name in self._names]
        for at, array in enumerate(arrays):
            self._require_fit(at, array)
        compiled = self._compiled_for(tuple(array.shape for array in arrays))
        if self._turns is None:
            return compiled.run(arrays)
        with self._turns:
            return compiled.run(arrays)

    def _compile_first(self, path: Path) -> tuple[Shapes, Any, Compiled]:
        own = tuple(each.extents for each in self._inputs)
        if (opened := self._shapes(None)) != own:
            with suppress(RuntimeError):
                return opened, (network := reshaped(self._network, opened)), self._compile(network)
            self._opens_batch = False
        try:
            network = reshaped(self._network, own)
        except RuntimeError as error:
            problem = f"cannot take that batch_size or shape: {reason(error)}"
            raise ModelError(f"{path.name} {problem}") from None
        try:
            return own, network, self._compile(network)
        except RuntimeError as error:
            problem = f"cannot compile {path.name} for {self._device}: {reason(error)}"
            raise ModelError(f"OpenVINO {problem}") from None

    def _compile(self, network: Any) -> Compiled:
        return Compiled(self._core, network, self._device, self._properties)

    def _shapes(self, sizes: Sizes | None) -> Shapes:
        """To compile for a request of those sizes, or for none. What is open already stays so."""
        planned: list[Extents | None] = []
        for at, each in enumerate(self._inputs):
            extents = list(each.extents or ())
            for axis in each.auto_axes:
                if axis == each.batch_axis and self._opens_batch:
                    extents[axis] = OPEN
                elif sizes and extents[axis] != OPEN:
                    extents[axis] = sizes[at][axis], sizes[at][axis]
            planned.append(each.extents and tuple(extents))
        return tuple(planned)

    def _signature(self, network: Any, outputs: list[str]) -> Signature:
        taken = [
            x.extents and tuple(OPEN if at in x.auto_axes else e for at, e in enumerate(x.extents))
            for x in self._inputs
        ]
        given = [extents_of(port) for port in network.outputs]
        if tuple(taken) != self._first_shapes:
            given = [extents and (OPEN,) * len(extents) for extents in given]
        return Signature(
            tuple(map(field_of, self._names, network.inputs, taken)),
            tuple(map(field_of, outputs, network.outputs, given)),
            has_rows_first=False,
        )

    def _require_fit(self, at: int, array: Array) -> None:
        """In what the binder does not check: ranges of sizes, and of numbers."""
        each, problem = self._inputs[at], None
        for axis, (least, most) in enumerate(each.extents or ()):
            if most >= 0 and axis not in each.auto_axes and not least <= array.shape[axis] <= most:
                declared = getattr(self.signature.inputs[at].type, "shape", ())
                problem = shapes.shape_mismatch(array.shape, declared)
        is_wide = array.dtype.kind in "iu" and not np.can_cast(array.dtype, np.int32)
        if is_wide and array.size and (array.min() < _INT32.min or array.max() > _INT32.max):
            problem = "OpenVINO computes integers in 32 bits, and a value does not fit in those"
        if array.dtype == np.float64 and (np.abs(array[np.isfinite(array)]) > _FLOAT32_MAX).any():
            problem = "OpenVINO computes floats in 32 bits, and a value does not fit in those"
        if problem:
            raise InputError(f"input {quote(self._names[at])}: {problem}")

    def _compiled_for(self, sizes: Sizes) -> Compiled:
        wanted = self._shapes(sizes) if self._is_auto else self._first_shapes
        try:
            compiled = self.first if wanted == self._first_shapes else self._others.get(wanted)
            if compiled is None:
                with self._compiling:
                    compiled = self._others.get(wanted) or self._add(wanted)
            compiled.check(sizes)
        except RuntimeError as error:
            pairs = zip(self._names, sizes, strict=True)
            got = ", ".join(f"{quote(name)} {shapes.format_shape(shape)}" for name, shape in pairs)
            raise InputError(f"the model cannot take {got}: {redact(reason(error))}") from None
        return compiled

    def _add(self, wanted: Shapes) -> Compiled:
        """Compile the model for these shapes. The executor's other threads go on meanwhile."""
        self._others[wanted] = compiled = self._compile(reshaped(self._network, wanted))
        if len(self._others) > MAX_COMPILED:
            del self._others[next(iter(self._others))]
        return compiled

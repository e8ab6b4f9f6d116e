"""Reads a network, and gives it the layouts and shapes that its settings ask for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct

from cortex.config.spec import AUTO, Extents, OpenVinoSpec
from cortex.lib.client.files import external_files, is_network
from cortex.lib.client.openvino.runtime import ov, reason
from cortex.lib.errors import ModelError
from cortex.lib.model.layout import is_onnx
from cortex.lib.tensor.signature import Dimension, Field, TensorType
from cortex.lib.wording import quote, suggest

T = TypeVar("T")

OPEN = (-1, -1)
_DTYPES = {"boolean": "bool", "f16": "float16", "f32": "float32", "f64": "float64"}
_DTYPES |= {f"{x[0]}{bits}": f"{x}{bits}" for x in ("int", "uint") for bits in (8, 16, 32, 64)}


class Input(Struct, frozen=True):
    extents: Extents | None  # None: any rank
    batch_axis: int
    auto_axes: frozenset[int] = frozenset()  # those that follow the request


def read_network(core: Any, path: Path) -> Any:
    """Raises ModelError."""
    if not is_onnx(path.name) and not is_network(path):
        raise ModelError(f"{path.name} is neither an OpenVINO IR nor an .onnx file")
    weights = sorted(external_files(path))
    absent = [name for name in weights if not (path.parent / name).exists()]
    try:
        if is_onnx(path.name) or absent:  # an IR with no constants needs no weights
            network = core.read_model(str(path))
        else:
            network = core.read_model(str(path), str(path.parent / weights[0]))
    except RuntimeError as error:
        if absent:
            problem = f"keeps weights in {quote(absent[0])}, which must lie beside it"
            raise ModelError(f"{path.name} {problem}") from None
        raise ModelError(f"OpenVINO cannot read {path.name}: {reason(error)}") from None
    if network.get_variables():
        raise ModelError(
            f"{path.name} keeps state between runs, which would pass from one caller to the next; "
            "export it with its state as inputs and outputs"
        )
    return network


def with_layouts(
    network: Any, inputs: list[str], outputs: list[str], settings: OpenVinoSpec
) -> Any:
    """bfloat16, which NumPy lacks, becomes float32 as well."""
    layouts = _by_name("layout", settings.layout, inputs, outputs)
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
        raise ModelError(f"layout: it does not fit the model: {reason(error)}") from None


def planned_inputs(network: Any, names: list[str], settings: OpenVinoSpec) -> list[Input]:
    """As in OVMS, any `shape` overrides `batch_size`."""
    shapes: dict[str, Extents | str] = dict.fromkeys(names, AUTO)
    if settings.shape != (("", AUTO),):
        shapes = _by_name("shape", settings.shape, names)
    batch_size, inputs = None if shapes else settings.batch_size, []
    for name, port in zip(names, network.inputs, strict=True):
        shape, extents = shapes.get(name), extents_of(port)
        extents = shape if isinstance(shape, tuple) else extents
        axis, auto = _batch_axis(port, len(extents or ())), frozenset[int]()
        if extents and shape == AUTO:
            auto = frozenset(range(len(extents)))
        elif extents and batch_size == AUTO:
            auto = frozenset([axis])
        elif extents and isinstance(batch_size, tuple):
            extents = (*extents[:axis], batch_size, *extents[axis + 1 :])
        inputs.append(Input(extents, axis, auto))
    return inputs


def reshaped(network: Any, shapes: Sequence[Extents | None]) -> Any:
    """A copy that shares its weights. Raises RuntimeError."""
    copy = network.clone()
    changes = {
        at: ov.PartialShape([ov.Dimension(*extent) for extent in extents])
        for at, extents in enumerate(shapes)
        if extents is not None and extents != extents_of(network.input(at))
    }
    if changes:
        copy.reshape(changes)
    return copy


def extents_of(port: Any) -> Extents | None:
    if (shape := port.partial_shape).rank.is_dynamic:
        return None
    return tuple(OPEN if x.max_length < 0 else (x.min_length, x.max_length) for x in shape)


def field_of(name: str, port: Any, extents: Extents | None) -> Field:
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


def _batch_axis(port: Any, rank: int) -> int:
    layout = port.node.layout
    return int(layout.get_index_by_name("N")) % rank if rank and layout.has_name("N") else 0


def _by_name(
    key: str, given: Sequence[tuple[str, T]], inputs: list[str], outputs: Sequence[str] = ()
) -> dict[str, T]:
    known = [*inputs, *outputs]
    for name, _ in given:
        if not name and len(inputs) != 1:
            raise ModelError(f"{key}: the model has {len(inputs)} inputs; give it for each by name")
        if name and name not in known:
            raise ModelError(f"{key}: the model has no {quote(name)}; {suggest(name, known)}")
    return {name or inputs[0]: value for name, value in given}

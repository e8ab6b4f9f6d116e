"""Builds ONNX graphs. The `onnx` package could too, but importing it takes half a second."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cortex.lib.protos.messages import message
from cortex.lib.tensor.signature import Array

# These numbers are ONNX's own.
_ELEMENT_TYPES = {"float32": 1, "uint8": 2, "int64": 7}
_FLOAT_ATTRIBUTE, _INT_ATTRIBUTE, _GRAPH_ATTRIBUTE = 1, 2, 5
_EXTERNAL, _IR_VERSION = 1, 8

Part = dict[str, Any]  # a message's fields


def node(
    operator: str, inputs: Sequence[str], output: str, domain: str = "", **attributes: Any
) -> Part:
    """Return a node. Its attributes are graphs, or numbers other than 0."""
    listed = [{"name": name, **_attribute(given)} for name, given in attributes.items()]
    return {
        "op_type": operator,
        "domain": domain,
        "input": inputs,
        "output": [output],
        "attribute": listed,
    }


def value(name: str, dtype: type, shape: Sequence[int | None] | None = None) -> Part:
    """Return an input or output of a graph. None stands for any size, or any shape."""
    sizes = None if shape is None else {"dim": [{"dim_value": size} for size in shape]}
    tensor = {"elem_type": _ELEMENT_TYPES[np.dtype(dtype).name], "shape": sizes}
    return {"name": name, "type": {"tensor_type": tensor}}


def graph(
    nodes: list[Part], inputs: list[Part], outputs: list[Part], weights: Mapping[str, Array]
) -> Part:
    """Return a graph. It only describes its weights, which `open_session` must be given."""
    described = [
        {"name": name, "dims": array.shape, "data_type": _ELEMENT_TYPES[array.dtype.name]}
        | {"data_location": _EXTERNAL, "external_data": [{"key": "location", "value": name}]}
        for name, array in weights.items()
    ]
    return {
        "name": "graph",
        "node": nodes,
        "input": inputs,
        "output": outputs,
        "initializer": described,
    }


def serialise(graph: Part, versions: Mapping[str, int]) -> bytes:
    """Return a model's bytes, given its graph and the version of each domain of operators."""
    imports = [{"domain": domain, "version": version} for domain, version in versions.items()]
    model = message("onnx.ModelProto")(ir_version=_IR_VERSION, graph=graph, opset_import=imports)
    return bytes(model.SerializeToString())


def _attribute(given: int | float | Part) -> Part:
    if isinstance(given, dict):
        body = message("onnx.GraphProto")(**given)
        return {"type": _GRAPH_ATTRIBUTE, "g": body.SerializeToString()}
    if isinstance(given, float):
        return {"type": _FLOAT_ATTRIBUTE, "f": given}
    return {"type": _INT_ATTRIBUTE, "i": given}

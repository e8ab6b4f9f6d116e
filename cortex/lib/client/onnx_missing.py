"""Finds the inputs of an ONNX graph in which the graph itself handles a missing value, as NaN."""

import math
from typing import Any

# These operators pass on a NaN in their first input.
_PASSING = {"Identity", "Reshape", "Flatten", "Gather", "Slice", "ArrayFeatureExtractor", "Scaler"}
_FLOAT_TYPES = (1, 11)  # TensorProto.FLOAT and DOUBLE


def inputs_that_take_nan(graph: Any) -> set[str]:
    """Return the inputs of a GraphProto that reach only imputers, or trees that route NaN."""
    readers: dict[str, list[Any]] = {}
    for node in graph.node:
        for name in node.input:
            readers.setdefault(name, []).append(node)
    outputs = {each.name for each in graph.output}

    def is_handled(name: str) -> bool:
        pending, seen = [name], {name}
        while pending:
            if (tensor := pending.pop()) in outputs or tensor not in readers:
                return False
            for node in readers[tensor]:
                if _passes_on(node, tensor):
                    pending += set(node.output) - seen
                    seen.update(node.output)
                elif not _handles_nan(node):
                    return False
        return True

    return {each.name for each in graph.input if is_handled(each.name)}


def _passes_on(node: Any, tensor: str) -> bool:
    if node.op_type == "Cast":
        return any(each.name == "to" and each.i in _FLOAT_TYPES for each in node.attribute)
    return node.op_type == "Concat" or (node.op_type in _PASSING and tensor not in node.input[1:])


def _handles_nan(node: Any) -> bool:
    attributes = {each.name: each for each in node.attribute}
    if node.op_type == "Imputer":
        replaced = attributes.get("replaced_value_float")
        return replaced is not None and math.isnan(replaced.f)
    # An exporter that knows nothing of missing values marks no branch for them.
    ways = attributes.get("nodes_missing_value_tracks_true")
    return ways is not None and any(ways.ints)

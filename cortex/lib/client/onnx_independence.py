"""Works out whether each row of an ONNX model's output depends on one row of its input alone.

It follows the rows from the graph's inputs, through each operator, to its outputs.
"""

from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from cortex.lib.client.onnx_operators import RULES_BY_DOMAIN
from cortex.lib.client.onnx_values import (
    ROWS,
    Node,
    Unproven,
    Value,
    constant,
    require,
)
from cortex.lib.protos.messages import message
from cortex.lib.wording import quote


def find_obstacle(path: Path) -> str | None:
    """Return what may let the rows of an ONNX model affect each other, or None if nothing can."""
    try:
        graph = message("onnx.ModelProto").FromString(path.read_bytes()).graph
        values = follow_rows(graph)
    except Unproven as obstacle:
        return str(obstacle)
    except (OSError, DecodeError, CycleError, ValueError):
        return "its graph cannot be read"
    for output in graph.output:
        if output.name not in values or values[output.name].shape[:1] != (ROWS,):
            return f"the output {quote(output.name)} is not known to have a row for each input row"
    return None


def follow_rows(graph: Any) -> dict[str, Value]:
    """Describe the tensors of a GraphProto by name, or raise Unproven with the reason."""
    values = {tensor.name: constant(tensor) for tensor in graph.initializer}
    for each in graph.input:
        if each.name not in values:
            values[each.name] = _input(each)
    for node in _in_order(graph.node):
        try:
            values.update(zip(node.output, _outputs(node, values), strict=False))
        # The built-in errors come from a malformed node, which ONNX Runtime then refuses.
        except (Unproven, LookupError, ArithmeticError, ValueError):
            name = f" (node {quote(node.name)})" if node.name else ""
            problem = f"the operator {quote(node.op_type)}{name} is not known to keep rows apart"
            raise Unproven(problem) from None
    return values


def _input(declared: Any) -> Value:
    sizes = [x.dim_value if x.dim_value > 0 else None for x in declared.type.tensor_type.shape.dim]
    if sizes[:1] != [None]:
        raise Unproven(f"the input {quote(declared.name)} has no open first axis")
    return Value((ROWS, *sizes[1:]))


def _in_order(nodes: Any) -> list[Any]:
    """Sort the nodes so that each follows its inputs, as some exporters do not."""
    producers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    needs = {
        at: [producers[x] for x in node.input if x in producers] for at, node in enumerate(nodes)
    }
    return [nodes[at] for at in TopologicalSorter(needs).static_order()]


def _outputs(proto: Any, values: dict[str, Value]) -> list[Value]:
    """Describe a node's outputs by its operator's rule. Raises Unproven."""
    rule = RULES_BY_DOMAIN.get(proto.domain, {}).get(proto.op_type)
    if rule is None:
        raise Unproven
    node = Node(proto, [values[name] if name else None for name in proto.input])
    for at, value in enumerate(node.inputs):
        if value is not None:
            require(at in rule.rows or not value.has_rows)
            require(at in rule.row_count or not value.has_row_count)
    outputs = rule.outputs(node)
    outputs = outputs if isinstance(outputs, list) else [outputs]
    must_keep_rows = node.operator != "Shape" and any(value.has_rows for value in node.given)
    for output in outputs:
        require(output.has_rows or not must_keep_rows)  # or the operator has merged the rows
        require(output.shape.count(ROWS) <= 1)  # or it has paired the rows with each other
    return outputs

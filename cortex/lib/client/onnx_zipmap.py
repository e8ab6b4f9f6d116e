"""Cuts the ZipMap nodes off an ONNX graph. They make a dict for each row of probabilities.

The graph is edited in protobuf's wire format, as our messages hold only some of its fields.
"""

from collections import Counter
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from msgspec import Struct

from cortex.lib.protos.messages import message
from cortex.lib.protos.wire import UnsupportedEncoding, encode_field, split_field
from cortex.lib.tensor.results import MapRows
from cortex.lib.tensor.signature import Array

_GRAPH, _NODE, _OUTPUT, _VALUE_INFO = 7, 1, 12, 13  # the numbers of fields


class ZipMap(Struct, frozen=True):
    """Does the work of a node that has been cut off, for all rows at once."""

    labels: list[Any]  # text or whole numbers, one for each column

    @property
    def type_name(self) -> str:
        """Return the type of its output, as ONNX Runtime writes it."""
        key = "string" if isinstance(self.labels[0], str) else "int64"
        return f"seq(map({key},tensor(float)))"

    def apply(self, values: Array) -> MapRows:
        """Return the node's output. As in ONNX Runtime, the keys are sorted."""
        values = np.atleast_2d(values)
        if values.shape[1:] != (len(self.labels),):
            raise ValueError(f"ZipMap has {len(self.labels)} labels for the shape {values.shape}")
        order = sorted(range(len(self.labels)), key=self.labels.__getitem__)
        return MapRows(sorted(self.labels), values[:, order])


def cut_zipmaps(model: bytes) -> tuple[bytes, dict[str, ZipMap]]:
    """Return a model whose ZipMap outputs are tensors instead, and those nodes by output name."""
    try:
        return _cut(model) if b"ZipMap" in model else (model, {})
    except (UnsupportedEncoding, DecodeError, ValueError):  # ONNX Runtime will take it, or say why
        return model, {}


def _cut(model: bytes) -> tuple[bytes, dict[str, ZipMap]]:
    outside, (graph,) = split_field(memoryview(model), _GRAPH)
    parsed = message("onnx.GraphProto").FromString(bytes(graph))
    uses = Counter(name for node in parsed.node for name in node.input)
    rest, nodes = split_field(graph, _NODE)
    cut: dict[str, ZipMap] = {}
    for at, node in enumerate(parsed.node):
        if (node.domain, node.op_type) != ("ai.onnx.ml", "ZipMap"):
            continue
        (name,) = node.output
        labels = [
            x for each in node.attribute for x in (*map(bytes.decode, each.strings), *each.ints)
        ]
        if not uses[name] and 0 < len(labels) == len(set(labels)):
            cut[name] = ZipMap(labels)
            identity = message("onnx.NodeProto")(
                op_type="Identity", input=node.input, output=[name]
            )
            nodes[at] = identity.SerializeToString()
    fields = [encode_field(_NODE, node) for node in nodes]
    for number in (_OUTPUT, _VALUE_INFO):
        rest, values = split_field(memoryview(rest), number)
        for value in values:
            if (name := message("onnx.ValueInfoProto").FromString(bytes(value)).name) in cut:
                value = message("onnx.ValueInfoProto")(
                    name=name
                ).SerializeToString()  # with no type
            fields.append(encode_field(number, value))
    return outside + encode_field(_GRAPH, b"".join([rest, *fields])), cut

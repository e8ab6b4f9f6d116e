"""A model's signatures, as a message and as JSON."""

from typing import Any

from google.protobuf.json_format import MessageToDict

from cortex.lib.protos.messages import POOL, message
from cortex.lib.tensor.binary import BY_NAME
from cortex.lib.tensor.inputs import DEFAULT_SIGNATURE
from cortex.lib.tensor.results import as_tensor_fields
from cortex.models.registry import ModelDescription
from cortex.serve.protocols.tf_serving import number_of

_SIGNATURE_MAP = "tensorflow.serving.SignatureDefMap"
_TYPE_NAMES = POOL.FindEnumTypeByName("tensorflow.DataType").values_by_number
_CAMEL = {
    "model_spec": "modelSpec",
    "signature_name": "signatureName",
    "signature_def": "signatureDef",
    "method_name": "methodName",
    "tensor_shape": "tensorShape",
    "unknown_rank": "unknownRank",
}


def signature_map(found: ModelDescription) -> Any:
    """A TensorFlow model's own. Anything else has the one signature."""
    if (definitions := getattr(found.model, "definitions", None)) is not None:
        return definitions
    definitions = message(_SIGNATURE_MAP)()
    definition = definitions.signature_def[DEFAULT_SIGNATURE]
    definition.method_name = "tensorflow/serving/predict"
    for side in ("inputs", "outputs"):
        fields = getattr(found.signature, side)
        for name, kind in as_tensor_fields(fields, outputs=side == "outputs"):
            info = getattr(definition, side)[name]
            info.name, info.dtype = name, (BY_NAME.get(kind.name) or BY_NAME["float32"]).number
            info.tensor_shape.unknown_rank = kind.shape is None
            for size in kind.shape or ():
                info.tensor_shape.dim.add(size=size if isinstance(size, int) else -1)
    return definitions


def as_json(found: ModelDescription, *, camel_case: bool) -> dict[str, Any]:
    """OVMS writes the keys in camelCase."""

    def keyed(**values: object) -> dict[str, Any]:
        return {_CAMEL.get(key, key) if camel_case else key: x for key, x in values.items()}

    def tensor(info: Any) -> dict[str, Any]:
        written = keyed(dtype=_TYPE_NAMES[info.dtype if info.dtype in _TYPE_NAMES else 0].name)
        if info.HasField("tensor_shape"):
            dims = [{"size": str(dim.size), "name": dim.name} for dim in info.tensor_shape.dim]
            shape = keyed(dim=dims, unknown_rank=info.tensor_shape.unknown_rank)
            written |= keyed(tensor_shape=shape)
        return written | {"name": info.name}

    signatures = {
        key: keyed(
            inputs={name: tensor(info) for name, info in each.inputs.items()},
            outputs={name: tensor(info) for name, info in each.outputs.items()},
            method_name=each.method_name,
            defaults={
                name: MessageToDict(value, preserving_proto_field_name=not camel_case)
                for name, value in each.defaults.items()
            },
        )
        for key, each in signature_map(found).signature_def.items()
    }
    packed = {"@type": f"type.googleapis.com/{_SIGNATURE_MAP}"} if camel_case else {}
    return keyed(
        model_spec=keyed(name=found.name, signature_name="", version=str(number_of(found.version))),
        metadata={"signature_def": packed | keyed(signature_def=signatures)},
    )

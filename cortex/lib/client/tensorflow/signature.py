"""Chooses one of a model's signatures, and works out all that follows from it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from google.protobuf.json_format import MessageToDict

from cortex.lib.client.tensorflow.tensors import BY_NAME, DATA_TYPES, DataType, pack
from cortex.lib.errors import ModelError
from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.tensor.binding import Binder
from cortex.lib.tensor.signature import Array, Field, Signature, TensorType
from cortex.lib.wording import listing, quote, suggest

_INIT_OP = "__saved_model_init_op"


class TensorFlowModel:
    """What a model in TF Serving and one in this process share. Raises ModelError."""

    def __init__(self, definitions: Any, wanted: str | None, source: str, spec: ApiSpec) -> None:
        self.definitions = definitions  # a SignatureDefMap
        try:
            self.key = _choose(definitions.signature_def, wanted)
            chosen = definitions.signature_def[self.key]
            inputs = _fields(chosen.inputs, chosen.defaults, self.key)
            self.signature = Signature(inputs, _fields(chosen.outputs, {}, self.key))
        except ModelError as error:
            raise ModelError(f"{source}: {error}") from None
        plain = spec.dialect.plain_tf_inputs
        self.binder = Binder(inputs, spec.predictor.missing_values, spec.dialect, plain=plain)
        self._types = {field.name: BY_NAME[field.type.name] for field in inputs}

    def packed(self, feed: Mapping[str, Array]) -> list[tuple[str, Array, DataType]]:
        kinds = self._types
        return [(name, pack(name, array, kinds[name]), kinds[name]) for name, array in feed.items()]

    @cached_property
    def definitions_as_json(self) -> dict[str, Any]:
        return dict(MessageToDict(self.definitions).get("signatureDef", {}))


def _choose(definitions: Mapping[str, Any], wanted: str | None) -> str:
    keys = sorted(
        key
        for key, definition in definitions.items()
        if key != _INIT_OP
        and all(info.dtype or not info.name for info in definition.inputs.values())
    )
    if not keys:
        raise ModelError("it has no signature that can be called; export it with one")
    if wanted is not None and wanted not in keys:
        hint = suggest(wanted, keys)
        hint = f"it has {listing(keys)}; {hint}" if hint.endswith("?") else hint
        raise ModelError(f"it has no signature {quote(wanted)} (signature_key); {hint}")
    for key in (wanted, keys[0] if len(keys) == 1 else None, "predict", "serving_default"):
        if key in keys:
            return key
    raise ModelError(f"it has the signatures {listing(keys)}; choose one with signature_key")


def _fields(infos: Mapping[str, Any], defaults: Mapping[str, Any], key: str) -> tuple[Field, ...]:
    fields = []
    for name in sorted(infos):
        info = infos[name]
        kind = DATA_TYPES.get(info.dtype)
        if kind is None or info.WhichOneof("encoding") not in (None, "name"):
            raise ModelError(
                f"{quote(name)} in the signature {quote(key)} is not a dense tensor of numbers or "
                "strings; choose another signature_key, or export one that converts it"
            )
        known = info.HasField("tensor_shape") and not info.tensor_shape.unknown_rank
        shape = tuple(dim.size if dim.size >= 0 else None for dim in info.tensor_shape.dim)
        tensor = TensorType(kind.name, kind.dtype, shape if known else None)
        fields.append(Field(name, tensor, name not in defaults))
    return tuple(fields)

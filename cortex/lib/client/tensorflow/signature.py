"""Chooses one of a model's signatures, and works out all that follows from it."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from google.protobuf.json_format import MessageToDict

from cortex.config.spec import ApiSpec
from cortex.lib.errors import ModelError, UnknownSignature
from cortex.lib.tensor.binary import BY_NAME, DATA_TYPES, STRING, DataType, pack
from cortex.lib.tensor.binding import Binder
from cortex.lib.tensor.inputs import DEFAULT_SIGNATURE
from cortex.lib.tensor.signature import Array, Field, Signature, TensorType
from cortex.lib.wording import listing, quote, suggest

_INIT_OP = "__saved_model_init_op"
_EXAMPLE_METHODS = ("tensorflow/serving/classify", "tensorflow/serving/regress")
_SERIALISED = Field("inputs", TensorType(STRING.name, STRING.dtype, None))
_REFERENCE_OFFSET = 100  # DT_FLOAT_REF is DT_FLOAT + 100, and has the same values


class TensorFlowModel:
    """What a model in TF Serving and one in this process share. Raises ModelError."""

    batching_obstacle: str | None = "TensorFlow's operators are not known to keep rows apart"

    def __init__(self, definitions: Any, wanted: str | None, source: str, spec: ApiSpec) -> None:
        self.definitions = definitions  # a SignatureDefMap
        self._spec = spec
        self._others: dict[str | None, TensorFlowModel] = {}  # by key; None: `for_examples`
        try:
            self._adopt(_choose(definitions.signature_def, wanted, spec.protocols.any_signature))
        except ModelError as error:
            raise ModelError(f"{source}: {error}") from None

    def under(self, key: str) -> "TensorFlowModel":
        """The same model under the signature that a caller names. Raises UnknownSignature."""
        keys = self.definitions.signature_def
        if key == self.key or (key == DEFAULT_SIGNATURE and key not in keys):
            return self
        if key not in self._others:
            try:
                self._others[key] = self._copy(_choose(keys, key))
            except ModelError as error:
                raise UnknownSignature(f"the model cannot be called so: {error}") from None
        return self._others[key]

    def for_examples(self) -> "TensorFlowModel":
        """Return the model with a string input, if its signature is for Classify or Regress.

        TF Serving feeds that input serialised examples, whatever type the signature declares.
        """
        chosen = self.definitions.signature_def[self.key]
        if chosen.method_name not in _EXAMPLE_METHODS or list(chosen.inputs) != [_SERIALISED.name]:
            return self
        if None not in self._others:
            self._others[None] = self._copy(self.key, (_SERIALISED,))
        return self._others[None]

    def _copy(self, key: str, inputs: tuple[Field, ...] = ()) -> "TensorFlowModel":
        other = copy.copy(self)
        other._others = {}
        other._adopt(key, inputs)
        other._prepare()
        return other

    def _adopt(self, key: str, inputs: tuple[Field, ...] = ()) -> None:
        """Use that signature. Any `inputs` stand in place of those that it declares."""
        chosen, spec = self.definitions.signature_def[key], self._spec
        inputs = inputs or _fields(chosen.inputs, chosen.defaults, key)
        self.key, self.signature = key, Signature(inputs, _fields(chosen.outputs, {}, key))
        missing, plain = spec.predictor.missing_values, spec.tensors.plain_tf_inputs
        self.binder = Binder(inputs, missing, spec.tensors, plain=plain, checks_shapes=True)
        self._types = {field.name: BY_NAME[field.type.name] for field in inputs}

    def _prepare(self) -> None:
        """What a subclass works out from the signature."""

    def packed(self, feed: Mapping[str, Array]) -> list[tuple[str, Array, DataType]]:
        kinds = self._types
        return [(name, pack(name, array, kinds[name]), kinds[name]) for name, array in feed.items()]

    @cached_property
    def definitions_as_json(self) -> dict[str, Any]:
        return dict(MessageToDict(self.definitions).get("signatureDef", {}))


def _choose(definitions: Mapping[str, Any], wanted: str | None, will_any_do: bool = False) -> str:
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
    for key in (wanted, keys[0] if len(keys) == 1 else None, "predict", DEFAULT_SIGNATURE):
        if key in keys:
            return key
    if will_any_do:
        return keys[0]
    raise ModelError(f"it has the signatures {listing(keys)}; choose one with signature_key")


def _fields(infos: Mapping[str, Any], defaults: Mapping[str, Any], key: str) -> tuple[Field, ...]:
    fields = []
    for name in sorted(infos):
        info = infos[name]
        kind = DATA_TYPES.get(info.dtype % _REFERENCE_OFFSET)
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

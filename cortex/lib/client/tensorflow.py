"""Runs TensorFlow SavedModels in this process, and holds the `tensorflow_client`.

`TensorFlowModel` chooses a signature, and is also the base of the models that TF Serving runs.
Those models need no TensorFlow, so the library is imported only when a SavedModel is loaded here.
"""

import base64
import copy
from collections.abc import Mapping
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import numpy as np
from google.protobuf.json_format import MessageToDict

from cortex.lib.client.clients import Described, ModelClient
from cortex.lib.client.files import ModelFiles
from cortex.lib.client.model import Model, refused_input
from cortex.lib.client.runtimes import saved_model_flavour
from cortex.lib.client.settings import RuntimeSettings
from cortex.lib.errors import ModelError, ModelFailure, UnknownSignature
from cortex.lib.protos.messages import message
from cortex.lib.tensor.binary import DATA_TYPES, DATA_TYPES_BY_NAME, STRING, DataType, pack, unpack
from cortex.lib.tensor.inputs import DEFAULT_SIGNATURE
from cortex.lib.tensor.json_codec import read_json, write_json
from cortex.lib.tensor.signature import Array, Field, Signature, TensorType
from cortex.lib.wording import listing, one_line, quote, suggest

_INIT_OP = "__saved_model_init_op"
_EXAMPLE_METHODS = ("tensorflow/serving/classify", "tensorflow/serving/regress")
_SERIALISED_EXAMPLES = Field("inputs", TensorType(STRING.name, STRING.dtype, None))
_REFERENCE_OFFSET = 100  # DT_FLOAT_REF is DT_FLOAT + 100, and has the same values


class TensorFlowModel(Model):
    """A TensorFlow model with one of its signatures, in this process or in TF Serving."""

    platform = "tensorflow_savedmodel"
    batching_obstacle = "TensorFlow's operators are not known to keep rows apart"

    def __init__(
        self, definitions: Any, key: str | None, source: str, settings: RuntimeSettings
    ) -> None:
        """Choose among the `definitions`, which are a SignatureDefMap. Raises ModelError."""
        self.definitions = definitions
        self._settings = settings
        # Copies with other signatures, by key. The key None is for `for_tf_examples`.
        self._variants: dict[str | None, TensorFlowModel] = {}
        try:
            self._use_signature(_choose_key(definitions.signature_def, key, settings.any_signature))
        except ModelError as error:
            raise ModelError(f"{source}: {error}") from None

    def with_signature(self, key: str) -> Model:
        keys = self.definitions.signature_def
        if key == self.key or (key == DEFAULT_SIGNATURE and key not in keys):
            return self
        if key not in self._variants:
            try:
                self._variants[key] = self._variant(_choose_key(keys, key))
            except ModelError as error:
                raise UnknownSignature(f"the model cannot be called so: {error}") from None
        return self._variants[key]

    def for_tf_examples(self) -> Model:
        """Return the model with a string input, if its signature is for Classify or Regress.

        TF Serving feeds that input serialised examples, whatever type the signature declares.
        """
        chosen = self.definitions.signature_def[self.key]
        has_one_input = list(chosen.inputs) == [_SERIALISED_EXAMPLES.name]
        if chosen.method_name not in _EXAMPLE_METHODS or not has_one_input:
            return self
        if None not in self._variants:
            self._variants[None] = self._variant(self.key, (_SERIALISED_EXAMPLES,))
        return self._variants[None]

    def describe_inputs(self) -> Described:
        described: Described = {}
        for field in self.signature.inputs:
            shape = cast(TensorType, field.type).shape
            sizes = [-1 if size is None else size for size in shape or ()]
            shown = sizes or ["unknown" if shape is None else "scalar"]
            described[field.name] = {"shape": shown, "type": field.type.name}
        return described

    @cached_property
    def definitions_as_json(self) -> dict[str, Any]:
        return dict(MessageToDict(self.definitions).get("signatureDef", {}))

    def _variant(self, key: str, inputs: tuple[Field, ...] = ()) -> "TensorFlowModel":
        """Return a copy that shares the weights and has another signature."""
        variant = copy.copy(self)
        variant._variants = {}
        variant._use_signature(key, inputs)
        variant._prepare()
        return variant

    def _use_signature(self, key: str, inputs: tuple[Field, ...] = ()) -> None:
        """Adopt a signature. Any `inputs` replace those that it declares."""
        chosen, settings = self.definitions.signature_def[key], self._settings
        inputs = inputs or _fields(chosen.inputs, chosen.defaults, key)
        signature = Signature(inputs, _fields(chosen.outputs, {}, key))
        super().__init__(signature, settings, plain=settings.plain_tf_inputs, checks_shapes=True)
        self.key = key
        self._types = {field.name: DATA_TYPES_BY_NAME[field.type.name] for field in inputs}

    def _prepare(self) -> None:
        """Set up whatever a subclass needs in order to run the signature."""

    def _packed(self, feed: Mapping[str, Array]) -> list[tuple[str, Array, DataType]]:
        """Return each input's name, its values as TensorFlow holds them, and its type."""
        types = self._types
        return [(name, pack(name, array, types[name]), types[name]) for name, array in feed.items()]


class SavedModel(TensorFlowModel):
    """A SavedModel that runs in this process as it would in TF Serving: in a session."""

    has_cycles = True

    def __init__(self, path: Path, files: ModelFiles, settings: RuntimeSettings) -> None:
        self._tf = tf = import_module("tensorflow")
        graph = _read_serving_graph(path, files.source)
        definitions = message("tensorflow.serving.SignatureDefMap")()
        for name, definition in graph.signature_def.items():
            definitions.signature_def[name].ParseFromString(definition.SerializeToString())
        super().__init__(definitions, signature_key(files), files.source, settings)
        self._definition_class = type(graph.signature_def[self.key])  # TensorFlow's SignatureDef
        try:
            tf.get_logger().setLevel("ERROR")
            config = tf.compat.v1.ConfigProto(
                intra_op_parallelism_threads=settings.threads,
                inter_op_parallelism_threads=settings.threads,
            )
            config.gpu_options.allow_growth = True
            self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
            with self._session.graph.as_default():
                tags = list(graph.meta_info_def.tags)
                tf.compat.v1.saved_model.load(self._session, tags, str(path.parent))
            self._prepare()
        except Exception as error:
            problem = f"TensorFlow cannot load it: {_reason(error)}"
            raise ModelError(f"{files.source}: {problem}") from None

    def _prepare(self) -> None:
        ours = self.definitions.signature_def[self.key]
        self._definition = self._definition_class.FromString(ours.SerializeToString())
        options = import_module("tensorflow.core.protobuf.config_pb2").CallableOptions(
            feed=[self._definition.inputs[field.name].name for field in self.signature.inputs],
            fetch=[self._definition.outputs[field.name].name for field in self.signature.outputs],
        )
        # As in TF Serving, only the operations check shapes. Every public method checks them first.
        self._call = self._session._make_callable_from_options(options)

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        tf, defaults = self._tf, self._definition.defaults
        given = {
            name: np.asarray(packed, order="C").view(tf.as_dtype(kind.number).as_numpy_dtype)
            for name, packed, kind in self._packed(feed)
        }
        inputs = [
            given[field.name] if field.name in given else tf.make_ndarray(defaults[field.name])
            for field in self.signature.inputs
        ]
        try:
            outputs = self._call(*inputs)
        except tf.errors.InvalidArgumentError as error:
            raise refused_input(_reason(error)) from None
        except tf.errors.OpError as error:
            raise ModelFailure(f"TensorFlow failed: {error.message}") from None
        return list(map(_copy_output, outputs, self.signature.outputs))


class TensorFlowClient(ModelClient):
    """The `tensorflow_client` of a predictor."""

    @property
    def stub(self) -> Any:
        """Return TF Serving's PredictionService. It reaches the same versions as `predict` does."""
        connection = getattr(self._source.inspect(self._source.names()[0]), "connection", None)
        if connection is None:
            raise AttributeError("there is no stub: the model runs here, and not in TF Serving")
        return connection.prediction_stub(self._registered_number)

    @property
    def metadata(self) -> dict[str, dict[str, Any]]:
        if self.caching:
            return super().metadata
        return {
            f"{name}-{number}": {
                "disk_path": folder and str(folder),
                "signature_def": model.definitions_as_json,
                "signature_key": model.key,
                "input_signatures": model.describe_inputs(),
            }
            for name, number, folder, model in self._source.all_versions()
            if isinstance(model, TensorFlowModel)
        }

    def handler_signatures(self) -> tuple[object, object]:
        definitions = cast(TensorFlowModel, self._source.inspect(None)).definitions_as_json
        return definitions, definitions

    def _registered_number(self, served_as: str, version: str) -> int | None:
        """Return TF Serving's number for a version, or None unless we loaded its model there."""
        name = self._source.registered_name(served_as)
        return getattr(self._source.acquire(name, version), "asked", None) if name else None

    def _result(self, model: Model, outputs: list[Any]) -> Any:
        if self._settings.flat_tf_outputs:
            outputs = list(map(flat_list, outputs))
        return super()._result(model, outputs)


def signature_key(files: ModelFiles) -> str | None:
    """Return the signature that the configuration names, or else the one that MLflow would call."""
    key = files.signature_key or (saved_model_flavour(files) or {}).get("signature_def_key")
    return key if isinstance(key, str) else None


def flat_list(array: Array) -> list[Any]:
    """Return an array's values as one flat list, each in the JSON form that protobuf gives it."""
    values = array.ravel()
    if values.dtype.kind == "O":
        return [base64.b64encode(value).decode() for value in values]
    if values.dtype.kind == "c":
        values = values.view(values.real.dtype)
    if values.dtype.kind != "f":
        return list(map(str, values.tolist()) if values.itemsize == 8 else values.tolist())
    numbers: list[Any] = read_json(write_json(values))  # through text, so that 0.1 stays 0.1
    for at in np.flatnonzero(~np.isfinite(values)):
        numbers[at] = "NaN" if np.isnan(values[at]) else "-" * bool(values[at] < 0) + "Infinity"
    return numbers


def _choose_key(
    definitions: Mapping[str, Any], wanted: str | None, allows_any: bool = False
) -> str:
    """Return the wanted signature's key, else the only one, else "predict", else the default."""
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
    if allows_any:
        return keys[0]
    raise ModelError(f"it has the signatures {listing(keys)}; choose one with signature_key")


def _fields(infos: Mapping[str, Any], defaults: Mapping[str, Any], key: str) -> tuple[Field, ...]:
    """Return the fields that a signature's TensorInfo messages describe, sorted by name."""
    fields = []
    for name, info in sorted(infos.items()):
        kind = DATA_TYPES.get(info.dtype % _REFERENCE_OFFSET)
        if kind is None or info.WhichOneof("encoding") not in (None, "name"):
            raise ModelError(
                f"{quote(name)} in the signature {quote(key)} is not a dense tensor of numbers or "
                "strings; choose another signature_key, or export one that converts it"
            )
        has_rank = info.HasField("tensor_shape") and not info.tensor_shape.unknown_rank
        shape = tuple(dim.size if dim.size >= 0 else None for dim in info.tensor_shape.dim)
        tensor = TensorType(kind.name, kind.dtype, shape if has_rank else None)
        fields.append(Field(name, tensor, required=name not in defaults))
    return tuple(fields)


def _read_serving_graph(path: Path, source: str) -> Any:
    """Return the MetaGraphDef that is tagged for serving, or else the first."""
    export = import_module("tensorflow.core.protobuf.saved_model_pb2").SavedModel
    try:
        graphs = export.FromString(path.read_bytes()).meta_graphs
    except Exception as error:
        raise ModelError(f"{source}: {path.name} cannot be read: {_reason(error)}") from None
    if not graphs:
        raise ModelError(f"{source}: {path.name} holds no graph; export the model again")
    return next((each for each in graphs if list(each.meta_info_def.tags) == ["serve"]), graphs[0])


def _copy_output(value: Any, field: Field) -> Array:
    """Return a copy of a session's output, which may be a variable's own memory."""
    if (kind := DATA_TYPES_BY_NAME[field.type.name]) is STRING:
        return np.array(value, object)
    return unpack(np.array(value).view(kind.packed), kind)


def _reason(error: Exception) -> str:
    return one_line(str(getattr(error, "message", error)))

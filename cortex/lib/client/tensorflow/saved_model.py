"""A SavedModel run in this process, as TF Serving would: in a session, by tensor names."""

import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cortex.config.spec import ApiSpec, TfServingSpec
from cortex.lib.client.tensorflow.signature import TensorFlowModel
from cortex.lib.errors import InputError, ModelError, ModelFailure
from cortex.lib.model.layout import SAVED_MODEL
from cortex.lib.processes import limit_malloc_arenas
from cortex.lib.protos.messages import message
from cortex.lib.tensor.binary import BY_NAME, STRING, DataType, unpack
from cortex.lib.tensor.signature import Array
from cortex.lib.wording import one_line, redact


def require_tensorflow(unowned: TfServingSpec | None) -> None:
    """Raise ModelError unless TensorFlow is installed. `unowned` is a TF Serving to leave alone."""
    if importlib.util.find_spec("tensorflow") is None:
        install = f"{sys.executable} -m pip install 'cortex-serve[tensorflow]'"
        if unowned:
            raise ModelError(
                f"this command leaves TF Serving at {unowned.address} alone, as loading a model "
                f"there would unload its others. To run the model here: {install}. If nothing else "
                "uses that TF Serving, `cortex check`, `replay` and `job` take --own-tf-serving"
            )
        raise ModelError(
            f"a SavedModel needs TensorFlow or TF Serving. To run it here: {install}. To use a TF "
            "Serving, give --tf-serve-port or predictor.tf_serving.address; this model then "
            "replaces its own"
        )
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    limit_malloc_arenas()  # or each swap would leave a copy of the weights in another


class SavedModel(TensorFlowModel):
    has_cycles = True  # so its graph is freed only by a collection

    def __init__(
        self, folder: Path, source: str, key: str | None, spec: ApiSpec, threads: int
    ) -> None:
        self._folder, self._threads = folder, threads
        graph = _serving_graph(folder, source)
        self._tags = list(graph.meta_info_def.tags)
        definitions = message("tensorflow.serving.SignatureDefMap")()
        for name, definition in graph.signature_def.items():
            definitions.signature_def[name].ParseFromString(definition.SerializeToString())
        super().__init__(definitions, key, source, spec)
        self._as_exported = type(graph.signature_def[self.key])
        try:
            self._load()
            self._prepare()
        except Exception as error:
            raise ModelError(f"{source}: TensorFlow cannot load it: {_reason(error)}") from None

    def _load(self) -> None:
        import tensorflow as tf

        tf.get_logger().setLevel("ERROR")
        threads = self._threads
        config = tf.compat.v1.ConfigProto(
            intra_op_parallelism_threads=threads, inter_op_parallelism_threads=threads
        )
        config.gpu_options.allow_growth = True
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        with self._session.graph.as_default():
            tf.compat.v1.saved_model.load(self._session, self._tags, str(self._folder))

    def _prepare(self) -> None:
        from tensorflow.core.protobuf.config_pb2 import CallableOptions

        ours = self.definitions.signature_def[self.key]
        self._definition = self._as_exported.FromString(ours.SerializeToString())
        options = CallableOptions(
            feed=[self._definition.inputs[field.name].name for field in self.signature.inputs],
            fetch=[self._definition.outputs[field.name].name for field in self.signature.outputs],
        )
        # Unlike Session.run, and like TF Serving, this leaves it to the ops to check shapes.
        self._call = self._session._make_callable_from_options(options)

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        import tensorflow as tf

        given = {
            name: np.asarray(packed, order="C").view(tf.as_dtype(kind.number).as_numpy_dtype)
            for name, packed, kind in self.packed(feed)
        }
        defaults = self._definition.defaults
        inputs = [
            given[field.name] if field.name in given else tf.make_ndarray(defaults[field.name])
            for field in self.signature.inputs
        ]
        try:
            outputs = self._call(*inputs)
        except tf.errors.InvalidArgumentError as error:
            raise InputError(f"the model refused the input: {redact(_reason(error))}") from None
        except tf.errors.OpError as error:
            raise ModelFailure(f"TensorFlow failed: {error.message}") from None
        kinds = (BY_NAME[field.type.name] for field in self.signature.outputs)
        return list(map(_output, outputs, kinds))


def _serving_graph(folder: Path, source: str) -> Any:
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel as Export

    try:
        graphs = Export.FromString((folder / SAVED_MODEL).read_bytes()).meta_graphs
    except Exception as error:
        raise ModelError(f"{source}: {SAVED_MODEL} cannot be read: {_reason(error)}") from None
    if not graphs:
        raise ModelError(f"{source}: {SAVED_MODEL} holds no graph; export the model again")
    return next((each for each in graphs if list(each.meta_info_def.tags) == ["serve"]), graphs[0])


def _output(value: Any, kind: DataType) -> Array:
    if kind is STRING:
        return np.array(value, object)
    return unpack(np.array(value).view(kind.packed), kind)  # a copy: it may be a variable's memory


def _reason(error: Exception) -> str:
    return one_line(str(getattr(error, "message", error)))

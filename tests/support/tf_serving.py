"""Provides a fake TF Serving, whose models are Python functions.

The conformance runs test the same client against TensorFlow itself.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from google.protobuf.json_format import ParseDict

from cortex.lib.protos.messages import message
from cortex.lib.tensor.binary import DATA_TYPES_BY_NAME, read_tensor
from tests.support.process import free_port
from tests.support.tf_servables import Servables, StatusError, status_of


def serving(name):
    return message(f"tensorflow.serving.{name}")


def info(dtype="float32", shape=(-1,)):
    dims = {"unknown_rank": True} if shape is None else {"dim": [{"size": n} for n in shape]}
    return {"name": "t:0", "dtype": DATA_TYPES_BY_NAME[dtype].number, "tensor_shape": dims}


class Model:
    """A fake model. `run` takes the inputs by name, and returns the outputs by name."""

    def __init__(self, run, inputs=None, outputs=None, keys=("serving_default",)):
        self.run = run
        definition = {"inputs": inputs or {"x": info()}, "outputs": outputs or {"y": info()}}
        self.signatures = dict.fromkeys(keys, definition)
        # Of the graph. TF Serving does not look at those that the signature declares.
        self.input_types = {name: x.get("dtype") for name, x in definition["inputs"].items()}


def times(factor, **options):
    return Model(lambda x: {"y": x * np.float32(factor)}, **options)


def export(factor, folder=""):
    """Return the files that the fake server loads as `times(factor)`."""
    return {f"{folder}saved_model.pb": json.dumps(factor), f"{folder}variables/index": "i"}


def _load(folder):
    if not (text := (folder / "saved_model.pb").read_text()).isdecimal():
        raise StatusError("DATA_LOSS", "not a graph")
    return times(int(text))


class TfServing:
    """A gRPC server on loopback with TF Serving's prediction and model services."""

    def __init__(self, port=None):
        self.port = port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.reloads = []
        self.asked = []  # the model_spec of each prediction
        self.refusal = None  # of every call
        self._servables = Servables(_load, {})
        self._server = None

    @property
    def models(self):
        """Return the versions that are available now, as {name: {version: Model}}."""
        return self._servables.models

    @models.setter
    def models(self, models):
        self._servables.models = models

    def finish_loading(self):
        """Finish every load and unload, and return the version numbers of each name."""
        while self._servables.step():
            pass
        return {name: sorted(versions) for name, versions in self.models.copy().items()}

    def start(self, models=None, credentials=None):
        self._servables = Servables(_load, models or {})
        options = [("grpc.max_receive_message_length", -1)]
        self._server = grpc.server(ThreadPoolExecutor(8), options=options)
        for service, method, stem, answer in (
            ("PredictionService", "Predict", "Predict", self._predict),
            ("PredictionService", "GetModelMetadata", "GetModelMetadata", self._metadata),
            ("ModelService", "GetModelStatus", "GetModelStatus", self._status),
            ("ModelService", "HandleReloadConfigRequest", "ReloadConfig", self._reload),
        ):
            handlers = {method: self._handler(stem, answer)}
            generic = grpc.method_handlers_generic_handler(
                f"tensorflow.serving.{service}", handlers
            )
            self._server.add_generic_rpc_handlers([generic])
        if credentials:
            self._server.add_secure_port(self.address, credentials)
        else:
            self._server.add_insecure_port(self.address)
        self._server.start()
        return self

    def stop(self):
        if self._server:
            self._server.stop(None).wait()

    def _handler(self, stem, answer):
        def handle(request, context):
            reply = serving(f"{stem}Response")()
            try:
                if self.refusal:
                    raise self.refusal
                answer(request, reply)
            except StatusError as refusal:
                context.abort(grpc.StatusCode[refusal.args[0]], refusal.args[1])
            finally:
                if stem != "ReloadConfig":
                    self._servables.step()
            return reply.SerializeToString()

        return grpc.unary_unary_rpc_method_handler(handle, serving(f"{stem}Request").FromString)

    def _find(self, request, reply):
        spec = request.model_spec
        versions = self.models.get(spec.name, {}).copy()
        version = spec.version.value if spec.HasField("version") else max(versions, default=None)
        if version not in versions:
            raise StatusError("NOT_FOUND", f"Servable not found for request: Latest({spec.name})")
        reply.model_spec.version.value = version
        return versions[version]

    def _metadata(self, request, reply):
        signatures = {"signature_def": self._find(request, reply).signatures}
        definitions = ParseDict(signatures, serving("SignatureDefMap")())
        reply.metadata["signature_def"].Pack(definitions)

    def _predict(self, request, reply):
        self.asked.append(request.model_spec)
        model = self._find(request, reply)
        assert request.model_spec.signature_name in model.signatures
        given = {name: tensor.dtype for name, tensor in request.inputs.items()}
        if given != model.input_types:
            raise StatusError("INVALID_ARGUMENT", "the inputs do not match the graph")
        outputs = model.run(**{name: read_tensor(x) for name, x in request.inputs.items()})
        for name, array in outputs.items():
            kind = DATA_TYPES_BY_NAME["string" if array.dtype == object else array.dtype.name]
            tensor = reply.outputs[name]
            tensor.dtype = kind.number
            for size in array.shape:
                tensor.tensor_shape.dim.add(size=size)
            values = array.view(np.uint16) if array.dtype == np.float16 else array
            getattr(tensor, kind.field).extend(values.ravel().tolist())

    def _status(self, request, reply):
        for version, state, error in self._servables.status(request.model_spec.name):
            reply.model_version_status.add(version=version, state=state, status=status_of(error))

    def _reload(self, request, reply):
        configs = request.config.model_config_list.config
        self.reloads.append([config.name for config in configs])
        if not request.config.HasField("model_config_list"):
            raise StatusError("INVALID_ARGUMENT", "ServerModelConfig type not supported")
        self._servables.reload(configs)

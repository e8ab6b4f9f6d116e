"""A fake TF Serving, made of the official gRPC servicer classes and of TensorFlow.

It shares no code with the client that it is there to test.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_management_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from tests.support.process import free_port
from tests.support.tf_servables import Servables, StatusError, status_of


class Servable:
    def __init__(self, folder):
        self.session = tf.compat.v1.Session(graph=tf.Graph())
        try:
            with self.session.graph.as_default():
                loaded = tf.compat.v1.saved_model.load(self.session, ["serve"], str(folder))
        except OSError as error:
            raise StatusError("DATA_LOSS", str(error)) from None
        self.signatures = loaded.signature_def

    def run(self, key, tensors):
        signature = self.signatures[key]
        options = CallableOptions(
            feed=[signature.inputs[name].name for name in tensors],
            fetch=[info.name for info in signature.outputs.values()],
        )
        call = self.session._make_callable_from_options(options)
        values = call(*map(tf.make_ndarray, tensors.values()))
        return dict(zip(signature.outputs, values, strict=True))


def in_typed_fields(value, dtype):
    """Return a TensorProto with its values in typed fields, as TF Serving replies.

    TensorFlow writes those fields only for a tensor of one element, so cells are merged one by one.
    """
    array = np.asarray(value, tf.as_dtype(dtype).as_numpy_dtype)
    proto = tf.make_tensor_proto([], dtype, [0])
    for cell in array.reshape(-1, 1):
        proto.MergeFrom(tf.make_tensor_proto(cell, dtype))
    proto.tensor_shape.CopyFrom(tf.TensorShape(array.shape).as_proto())
    return proto


class FakeTfServing(
    prediction_service_pb2_grpc.PredictionServiceServicer,
    model_service_pb2_grpc.ModelServiceServicer,
):
    def __init__(self):
        self.servables = Servables(Servable, {})
        self.port = free_port()

    def start(self):
        self._server = grpc.server(ThreadPoolExecutor(4))
        prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(self, self._server)
        model_service_pb2_grpc.add_ModelServiceServicer_to_server(self, self._server)
        self._server.add_insecure_port(f"127.0.0.1:{self.port}")
        self._server.start()

    def stop(self):
        self._server.stop(None).wait()

    def load(self, name, base_path, versions):
        folders = {int(path.name): path for path in Path(base_path).glob("[0-9]*")}
        self.servables.models[name] = {x: Servable(folders[x]) for x in versions}

    def _find(self, asked, answered, context):
        self.servables.step()
        versions = self.servables.models.get(asked.name, {}).copy()
        version = asked.version.value if asked.HasField("version") else max(versions, default=0)
        if version not in versions:
            context.abort(grpc.StatusCode.NOT_FOUND, "Servable not found for request")
        answered.name, answered.version.value = asked.name, version
        return versions[version]

    def GetModelMetadata(self, request, context):
        if list(request.metadata_field) != ["signature_def"]:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "only signature_def is supported")
        reply = get_model_metadata_pb2.GetModelMetadataResponse()
        signatures = self._find(request.model_spec, reply.model_spec, context).signatures
        reply.metadata["signature_def"].Pack(
            get_model_metadata_pb2.SignatureDefMap(signature_def=dict(signatures))
        )
        return reply

    def Predict(self, request, context):
        reply = predict_pb2.PredictResponse()
        servable = self._find(request.model_spec, reply.model_spec, context)
        key = request.model_spec.signature_name
        try:
            outputs = servable.run(key, request.inputs)
        except tf.errors.InvalidArgumentError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, error.message)
        for name, value in outputs.items():
            dtype = servable.signatures[key].outputs[name].dtype
            reply.outputs[name].CopyFrom(in_typed_fields(value, tf.as_dtype(dtype).base_dtype))
        return reply

    def GetModelStatus(self, request, context):
        self.servables.step()
        try:
            known = self.servables.status(request.model_spec.name)
        except StatusError as refusal:
            context.abort(grpc.StatusCode[refusal.args[0]], refusal.args[1])
        statuses = [{"version": at, "state": x, "status": status_of(why)} for at, x, why in known]
        return get_model_status_pb2.GetModelStatusResponse(model_version_status=statuses)

    def HandleReloadConfigRequest(self, request, context):
        configs = request.config.model_config_list.config
        assert all(config.model_platform == "tensorflow" for config in configs)
        try:
            self.servables.reload(configs)
        except StatusError as refusal:
            context.abort(grpc.StatusCode[refusal.args[0]], refusal.args[1])
        return model_management_pb2.ReloadConfigResponse()

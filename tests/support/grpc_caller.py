"""Calls a server's gRPC methods by name, with our own messages."""

import grpc
import pytest

import cortex.compat.seldon.grpc  # noqa: F401  (it adds its messages to the pool)
from cortex.lib.protos.messages import POOL, message
from tests.support.process import TIMEOUT

V2 = "inference.GRPCInferenceService"
PREDICTIONS, MODELS = "tensorflow.serving.PredictionService", "tensorflow.serving.ModelService"
_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
)


class GrpcCaller:
    """A gRPC client for a server on loopback."""

    def __init__(self, port):
        self.channel = grpc.insecure_channel(f"127.0.0.1:{port}", _OPTIONS)

    def method(self, service, name, reply=None):
        """Return a stub that takes messages or dicts. `reply` overrides the reply's type."""
        declared = POOL.FindServiceByName(service).methods_by_name[name]
        kind = message(declared.input_type.full_name)
        forms = (
            "stream" if x else "unary"
            for x in (declared.client_streaming, declared.server_streaming)
        )
        return getattr(self.channel, "_".join(forms))(
            f"/{service}/{name}",
            lambda given: (kind(**given) if isinstance(given, dict) else given).SerializeToString(),
            message(reply or declared.output_type.full_name).FromString,
        )

    def call(self, service, name, request=None, **options):
        """Call a method, and return its reply."""
        request = {} if request is None else request
        return self.method(service, name)(request, **{"timeout": TIMEOUT} | options)

    def refusal(self, service, name, request=None, **options):
        """Make a call that must fail, and return its code's name and its details."""
        with pytest.raises(grpc.RpcError) as raised:
            self.call(service, name, request, **options)
        return raised.value.code().name, raised.value.details()

"""The gRPC calls to one TF Serving."""

import ssl
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import grpc
from msgspec import Struct

from cortex.config.spec import TfServingSpec, TlsSpec
from cortex.lib.errors import SpecError
from cortex.lib.protos.messages import POOL, message
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.wording import one_line

METADATA_SECONDS = 10.0

_CODES = {code.value[0]: code.name for code in grpc.StatusCode}
_STATES = {
    each.number: each.name
    for each in POOL.FindEnumTypeByName("tensorflow.serving.ModelVersionStatus.State").values
}
_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # the default is 4 MiB
    ("grpc.max_send_message_length", -1),
    # gRPC would wait up to two minutes between tries at a server that has been away.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),  # http_proxy is there for S3, and would swallow localhost
    ("grpc.use_local_subchannel_pool", 1),
)


class CallFailed(Exception):
    def __init__(self, code: str, details: str) -> None:
        self.code = code
        self.details = one_line(details)
        super().__init__(f"{code}: {self.details}")


class VersionStatus(Struct, frozen=True):
    """What GetModelStatus says of one version."""

    state: str  # START, LOADING, AVAILABLE, UNLOADING or END
    error: CallFailed | None  # of a load that has failed


def serving_message(name: str) -> Any:
    return message(f"tensorflow.serving.{name}")


class Connection:
    def __init__(self, spec: TfServingSpec) -> None:
        self.spec = spec
        if tls := spec.tls:
            self._channel = grpc.secure_channel(spec.address, _credentials(tls), _OPTIONS)
        else:
            self._channel = grpc.insecure_channel(spec.address, _OPTIONS)
        self._predictions = _stub(self._channel, "PredictionService")
        self._models = _stub(self._channel, "ModelService")

    def metadata(self, name: str, version: int | None, timeout: float) -> tuple[str, Any]:
        """The version that answered, and its SignatureDefMap."""
        request = serving_message("GetModelMetadataRequest")(metadata_field=["signature_def"])
        address(request.model_spec, name, version)
        reply = _call(self._predictions.GetModelMetadata, request, min(timeout, METADATA_SECONDS))
        definitions = serving_message("SignatureDefMap")()
        reply.metadata["signature_def"].Unpack(definitions)
        return str(reply.model_spec.version.value), definitions

    def predict(self, request: Any, timeout: float) -> Any:
        return _call(self._predictions.Predict, request, timeout)

    def statuses(self, name: str, timeout: float) -> dict[int, VersionStatus]:
        """Return the state of every version that the server has ever had under that name."""
        request = serving_message("GetModelStatusRequest")(model_spec={"name": name})
        try:
            reply = _call(self._models.GetModelStatus, request, min(timeout, METADATA_SECONDS))
        except CallFailed as failure:
            if failure.code != "NOT_FOUND":
                raise
            return {}
        return {
            each.version: VersionStatus(_STATES.get(each.state, "UNKNOWN"), _failure(each.status))
            for each in reply.model_version_status
        }

    def reload(self, configs: list[dict[str, Any]], timeout: float) -> None:
        """Replace the server's whole list of models. It then loads and unloads in the background.

        It answers once some version of each new name has loaded or ended. Its error for an end is
        ignored, as that may be the end of an earlier unload. Only `statuses` tells how a load went.
        """
        config = {"model_config_list": {"config": configs}}
        request = serving_message("ReloadConfigRequest")(config=config)
        try:
            reply = _call(self._models.HandleReloadConfigRequest, request, timeout)
            if refusal := _failure(reply.status):
                raise refusal
        except CallFailed as failure:
            if "did not become available" not in failure.details:
                raise

    def prediction_stub(self, *interceptors: grpc.UnaryUnaryClientInterceptor) -> Any:
        """For user code: the official one, if the code builds its requests with that package."""
        channel = grpc.intercept_channel(self._channel, *interceptors)
        if "tensorflow_serving" not in sys.modules:
            return _stub(channel, "PredictionService")
        from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

        return PredictionServiceStub(channel)


def _stub(channel: grpc.Channel, name: str) -> SimpleNamespace:
    service = POOL.FindServiceByName(f"tensorflow.serving.{name}")
    calls: dict[str, Any] = {
        method.name: channel.unary_unary(
            f"/{service.full_name}/{method.name}",
            lambda request: request.SerializeToString(),
            message(method.output_type.full_name).FromString,
        )
        for method in service.methods
    }
    return SimpleNamespace(**calls)


def _failure(status: Any) -> CallFailed | None:
    if not status.error_code:
        return None
    return CallFailed(_CODES.get(status.error_code, "UNKNOWN"), status.error_message)


def address(model_spec: Any, name: str, version: int | None) -> None:
    model_spec.name = name
    if version is not None:
        model_spec.version.value = version


def _call(method: Any, request: Any, timeout: float) -> Any:
    try:
        return method(request, timeout=timeout)
    except grpc.RpcError as error:
        raise CallFailed(error.code().name, error.details() or "") from None


def _credentials(tls: TlsSpec) -> grpc.ChannelCredentials:
    """gRPC would report a wrong file as a server that is away, so OpenSSL reads them first."""
    files = list(map(_read, (tls.ca_file, tls.key_file, tls.cert_file)))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if tls.ca_file:
            context.load_verify_locations(tls.ca_file)
        if tls.cert_file:
            context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except ssl.SSLError as error:
        raise SpecError(
            f"expected PEM certificates and an unencrypted key that fits ({error.reason}); "
            "check predictor.tf_serving.tls"
        ) from None
    return grpc.ssl_channel_credentials(*files)


def _read(path: str | None) -> bytes | None:
    if path is None:
        return None
    with translate_os_errors(path):
        return Path(path).read_bytes()

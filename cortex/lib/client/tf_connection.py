"""Makes the gRPC calls to one TF Serving, and retries them while it starts or loads a model.

The supervisor imports this module to register models, so it must not import NumPy.
"""

import copy
import re
import ssl
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import grpc
from msgspec import Struct

from cortex.lib.errors import Inconclusive, ModelError, SpecError
from cortex.lib.log import logger
from cortex.lib.protos.messages import POOL, message
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.wording import one_line, quote

T = TypeVar("T")

METADATA_SECONDS = 10.0  # the longest timeout of a call for metadata or status
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 2.0  # seconds between tries
REMINDER_SECONDS = 30.0  # between log lines about the same wait

_CODES = {code.value[0]: code.name for code in grpc.StatusCode}
_STATES = {
    each.number: each.name
    for each in POOL.FindEnumTypeByName("tensorflow.serving.ModelVersionStatus.State").values
}
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # the default is 4 MiB
    ("grpc.max_send_message_length", -1),
    # gRPC would wait up to two minutes between tries at a server that has been down.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),  # a proxy that is set for S3 would take localhost's calls too
    ("grpc.use_local_subchannel_pool", 1),
)
# gRPC reports these as UNAVAILABLE, though no wait will cure them. Each has its advice.
_PERMANENT_FAULTS = {
    r"http1\.x server": "that is its REST port; give its gRPC port, usually 8500",
    r"WRONG_VERSION_NUMBER": "it does not speak TLS; remove predictor.tf_serving.tls",
    r"CERTIFICATE": "check predictor.tf_serving.tls",
    r"Peer name|[Hh]ostname [Vv]erification": "use the name in its certificate as the address",
}
_ADVICE_IF_ABSENT = "check its log and predictor.tf_serving.model_name"


class TfServer(Struct, frozen=True):
    """Says how to reach a TF Serving."""

    address: str
    timeout: float  # for a prediction
    startup_timeout: float  # for a model to load
    tls: tuple[str | None, str | None, str | None] | None = None  # CA, key and certificate files


class CallFailed(Exception):
    """A call to TF Serving has failed. `code` is the name of a gRPC status."""

    def __init__(self, code: str, details: str) -> None:
        self.code = code
        self.details = one_line(details)
        super().__init__(f"{code}: {self.details}")


class ServableStatus(Struct, frozen=True):
    """Holds what GetModelStatus says of one version."""

    state: str  # START, LOADING, AVAILABLE, UNLOADING or END
    error: CallFailed | None  # why the load has failed


class TfConnection:
    """A channel to one TF Serving. Any thread may use it. Its calls raise CallFailed."""

    def __init__(self, server: TfServer) -> None:
        self.server = server
        if server.tls:
            credentials = _credentials(*server.tls)
            self._channel = grpc.secure_channel(server.address, credentials, _CHANNEL_OPTIONS)
        else:
            self._channel = grpc.insecure_channel(server.address, _CHANNEL_OPTIONS)
        self._predictions = _stub(self._channel, "PredictionService")
        self._models = _stub(self._channel, "ModelService")

    def metadata(self, name: str, version: int | None, timeout: float) -> tuple[str, Any]:
        """Return the number of the version that answered, and its SignatureDefMap."""
        request = new_request("GetModelMetadataRequest", name, version)
        request.metadata_field.append("signature_def")
        reply = _call(self._predictions.GetModelMetadata, request, min(timeout, METADATA_SECONDS))
        definitions = message("tensorflow.serving.SignatureDefMap")()
        reply.metadata["signature_def"].Unpack(definitions)
        return str(reply.model_spec.version.value), definitions

    def predict(self, request: Any, timeout: float) -> Any:
        """Send a PredictRequest, and return the reply."""
        return _call(self._predictions.Predict, request, timeout)

    def statuses(self, name: str, timeout: float) -> dict[int, ServableStatus]:
        """Return the state of every version that the server has ever had under that name."""
        request = new_request("GetModelStatusRequest", name, None)
        try:
            reply = _call(self._models.GetModelStatus, request, min(timeout, METADATA_SECONDS))
        except CallFailed as failure:
            if failure.code != "NOT_FOUND":
                raise
            return {}
        return {
            each.version: ServableStatus(_STATES.get(each.state, "UNKNOWN"), _failure(each.status))
            for each in reply.model_version_status
        }

    def reload(self, configs: list[dict[str, Any]], timeout: float) -> None:
        """Replace TF Serving's whole list of models, which it loads and unloads in the background.

        TF Serving answers once some version of each new name is AVAILABLE or at its END. It reports
        an END as an error, which is ignored, because an earlier unload also ends so. Only
        `statuses` tells how a load went.
        """
        config = {"model_config_list": {"config": configs}}
        request = message("tensorflow.serving.ReloadConfigRequest")(config=config)
        try:
            reply = _call(self._models.HandleReloadConfigRequest, request, timeout)
            if refusal := _failure(reply.status):
                raise refusal
        except CallFailed as failure:
            if "did not become available" not in failure.details:
                raise

    def prediction_stub(self, number_of: Callable[[str, str], int | None]) -> Any:
        """Return a PredictionService stub for user code: the official one, if the code imports it.

        `number_of(name, version)` gives the version to ask for, or None to leave a call as it is.
        """
        channel = grpc.intercept_channel(self._channel, _VersionInterceptor(number_of))
        if "tensorflow_serving" not in sys.modules:
            return _stub(channel, "PredictionService")
        # Lazy: the package is optional, and imports all of TensorFlow.
        from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

        return PredictionServiceStub(channel)


class _VersionInterceptor(grpc.UnaryUnaryClientInterceptor):
    """Makes a predictor's own gRPC calls name the version that we serve.

    Asked for no version, TF Serving would use its highest, which may have failed its checks. It
    may also know a version by another number than our callers do.
    """

    def __init__(self, number_of: Callable[[str, str], int | None]) -> None:
        self._number_of = number_of

    def intercept_unary_unary(self, continuation: Any, details: Any, request: Any) -> Any:
        """Send a copy of the request that names our version."""
        request = copy.deepcopy(request)  # the predictor may send the same one again
        for task in getattr(request, "tasks", [request]):  # MultiInference has several
            spec = task.model_spec
            asked = str(spec.version.value) if spec.HasField("version") else spec.version_label
            if (number := self._number_of(spec.name, asked or "latest")) is not None:
                spec.version.value = number
        return continuation(details, request)


class StartupRetry:
    """Repeats calls to a TF Serving that is starting or loading, within one `startup_timeout`."""

    def __init__(
        self,
        server: TfServer,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], object] = time.sleep,
    ) -> None:
        self._label = f"TF Serving at {server.address}"
        self._seconds = server.startup_timeout
        self._clock = clock
        self._sleep = sleep
        self._deadline = clock() + server.startup_timeout

    def run(
        self, attempt: Callable[[float], T], model: str, if_absent: str = _ADVICE_IF_ABSENT
    ) -> T:
        """Call `attempt(timeout)` until it succeeds, and return its result. Raises ModelError.

        `if_absent` is the advice to give if `model` never appears.
        """
        pause, last_logged, remind_at = FIRST_PAUSE, "", 0.0
        while True:
            try:
                # The last try gets a second, so that it does not fail for lack of time.
                return attempt(max(self._deadline - self._clock(), 1.0))
            except CallFailed as failure:
                awaited, advice = self._diagnose(failure, model, if_absent)
                now = self._clock()
                if now >= self._deadline:
                    raise Inconclusive(
                        f"waited {self._seconds:g} s for {awaited} ({failure}); {advice}, "
                        "or raise predictor.tf_serving.startup_timeout"
                    ) from None
            if awaited != last_logged or now >= remind_at:
                logger.info("waiting for %s, for up to %.0f s", awaited, self._deadline - now)
                last_logged, remind_at = awaited, now + REMINDER_SECONDS
            self._sleep(min(pause, self._deadline - now))
            pause = min(pause * 2, LONGEST_PAUSE)

    def _diagnose(self, failure: CallFailed, model: str, if_absent: str) -> tuple[str, str]:
        """Return what is awaited, and advice for a timeout. Raises ModelError if no wait helps."""
        if failure.code == "NOT_FOUND":
            return f"{self._label} to load the model {quote(model)}", if_absent
        faults = _PERMANENT_FAULTS.items()
        advice = next((x for pattern, x in faults if re.search(pattern, failure.details)), None)
        if advice or failure.code not in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED"):
            advice = advice or "check that the address is a TF Serving's gRPC port"
            raise ModelError(f"{self._label} cannot be used ({failure}); {advice}") from None
        return f"{self._label} to answer", "start it, check the address"


def new_request(kind: str, name: str, version: int | None) -> Any:
    """Return a request message for a model. With no version, TF Serving uses its latest."""
    request = message(f"tensorflow.serving.{kind}")()
    request.model_spec.name = name
    if version is not None:
        request.model_spec.version.value = version
    return request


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


def _call(method: Any, request: Any, timeout: float) -> Any:
    try:
        return method(request, timeout=timeout)
    except grpc.RpcError as error:
        raise CallFailed(error.code().name, error.details() or "") from None


def _failure(status: Any) -> CallFailed | None:
    if not status.error_code:
        return None
    return CallFailed(_CODES.get(status.error_code, "UNKNOWN"), status.error_message)


def _credentials(ca: str | None, key: str | None, cert: str | None) -> grpc.ChannelCredentials:
    """Read the PEM files. OpenSSL checks them, as gRPC would report a bad one as a server down."""
    contents = list(map(_read_file, (ca, key, cert)))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if ca:
            context.load_verify_locations(ca)
        if cert:
            context.load_cert_chain(cert, key, password="")
    except ssl.SSLError as error:
        raise SpecError(
            f"expected PEM certificates and an unencrypted key that fits ({error.reason}); "
            "check predictor.tf_serving.tls"
        ) from None
    return grpc.ssl_channel_credentials(*contents)


def _read_file(path: str | None) -> bytes | None:
    if path is None:
        return None
    with translate_os_errors(path):
        return Path(path).read_bytes()

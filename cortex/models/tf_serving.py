"""A model that TF Serving runs. The server, and not we, may change its version."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from cortex.config.spec import ApiSpec, ModelSpec
from cortex.lib.client.tensorflow.connection import (
    METADATA_SECONDS,
    CallFailed,
    Connection,
    address,
    serving_message,
)
from cortex.lib.client.tensorflow.signature import TensorFlowModel
from cortex.lib.client.tensorflow.waiting import Patience
from cortex.lib.errors import (
    HTTPError,
    InputError,
    ModelError,
    ModelFailure,
    Superseded,
    TimedOut,
    TooLarge,
    Unavailable,
    UnknownModel,
)
from cortex.lib.log import logger
from cortex.lib.tensor.binary import MAX_BYTES, read_tensor, write_tensor
from cortex.lib.wording import listing, quote, redact
from cortex.models.context import current_context
from cortex.models.inference import decide_batching
from cortex.models.version import LATEST, Holder, ModelVersion, Revision, version_number

AWAY = "TF Serving is not serving the model at the moment; try again"
# A caller whose input is wrong waits no longer than this to hear whether a new version takes it.
_SECOND_OPINION_SECONDS = 1.0
MAX_KNOWN_VERSIONS = 256  # the signatures of older ones are asked for again


class ServedVersion(TensorFlowModel):
    def __init__(
        self,
        connection: Connection,
        model: ModelSpec,
        spec: ApiSpec,
        moved: Callable[["ServedVersion", str], None],
        asked: int | None,
        wait: float,
    ) -> None:
        """`asked` is None for whichever version is the server's latest. Raises CallFailed."""
        self.version, definitions = connection.metadata(model.served_as, asked, wait)
        source = f"the model {quote(model.served_as)} in TF Serving"
        super().__init__(definitions, model.signature_key, source, spec)
        self.connection = connection
        self.asked = asked
        self._name = model.served_as
        self._moved = moved
        self._prepare()

    def _prepare(self) -> None:
        self._outputs = [field.name for field in self.signature.outputs]

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        if sum(array.nbytes for array in feed.values()) > MAX_BYTES:
            raise TooLarge("the model's inputs are over gRPC's limit of 2 GiB")
        request = serving_message("PredictRequest")()
        address(request.model_spec, self._name, self.asked)
        request.model_spec.signature_name = self.key
        for name, packed, kind in self.packed(feed):
            write_tensor(request.inputs[name], packed, kind)
        try:
            reply = self.connection.predict(request, time_left(self.connection))
        except CallFailed as failure:
            if failure.code == "INVALID_ARGUMENT":
                reason = redact(failure.details)
                raise InputError(f"the model refused the input: {reason}") from None
            raise _explained(failure) from None
        answered = reply.model_spec
        if answered.HasField("version") and str(answered.version.value) != self.version:
            self._moved(self, str(answered.version.value))
        if set(reply.outputs) != set(self._outputs):
            raise Superseded(AWAY, f"it gave the outputs {listing(reply.outputs)}")
        return [_output(name, reply.outputs[name]) for name in self._outputs]


class ServedModel:
    """The `Versions` of a model that TF Serving has already, and changes as it likes."""

    def __init__(self, connection: Connection, model: ModelSpec, spec: ApiSpec) -> None:
        self._connection = connection
        self._model = model
        self._batching = spec.batching
        self._labels = dict(model.choice.labels)
        self._read = partial(ServedVersion, connection, model, spec, self._moved)
        # By the version asked for. Threads that race to fill an entry put equal ones there.
        self._known: dict[int | None, ModelVersion] = {}

    def wait(self, patience: Patience) -> None:
        self._keep(patience.until(partial(self._read, None), self._model.served_as))

    def lease(self, asked: str, holder: Holder, chosen: Revision | None = None) -> ModelVersion:
        """No lease can keep a version in another server."""
        return self._find(asked)

    def resolve(self, asked: str) -> str:
        return self._find(asked).version

    def is_loaded(self, asked: str) -> bool:
        return True

    def latest(self) -> ModelVersion:
        return self._known[None]

    def listed(self) -> list[tuple[str, int]]:
        return [(self.latest().version, 0)]

    def is_available(self) -> bool:
        try:
            self._connection.metadata(self._model.served_as, None, METADATA_SECONDS)
        except CallFailed:
            return False
        return True

    def successor(self, used: ModelVersion, error: HTTPError) -> ModelVersion | None:
        old = _served(used)
        if isinstance(error, Superseded):
            new = self._ask(old.asked)
        else:
            try:
                new = self._read(old.asked, _SECOND_OPINION_SECONDS)
            except (CallFailed, ModelError):
                return None
        if (new.version, new.definitions) != (old.version, old.definitions):
            return self._keep(new)
        return used if isinstance(error, Superseded) else None

    def _find(self, version: str) -> ModelVersion:
        asked, wanted = None, version.lower()
        if wanted != LATEST and (asked := version_number(self._labels.get(wanted, wanted))) is None:
            raise self._no_version(version)
        return self._known.get(asked) or self._keep(self._ask(asked))

    def _moved(self, old: ServedVersion, number: str) -> None:
        """Another version has answered. The answer stands if its signature is the same."""
        with suppress(HTTPError):
            answered = self._find(number)
            is_same = old.key == _served(answered).key
            if old.asked is None and is_same and _served(answered).definitions == old.definitions:
                latest = copy.copy(_served(answered))
                latest.asked, latest._others = None, {}
                successor = ModelVersion(answered.name, number, None, latest)
                successor.row_inputs, self._known[None] = answered.row_inputs, successor
                current_context().overruled[old] = answered
                return
        raise Superseded(AWAY, f"version {number} answered in place of {old.version}")

    def _ask(self, asked: int | None) -> ServedVersion:
        try:
            try:
                return self._read(asked, time_left(self._connection))
            except CallFailed as failure:
                if failure.code != "NOT_FOUND" or asked is None:
                    raise
            self._known.pop(asked, None)
            self._ask(None)  # the whole model may be away, and not just this version
            raise self._no_version(str(asked))
        except CallFailed as failure:
            raise Unavailable(AWAY, str(failure)) from None
        except ModelError as error:
            raise ModelFailure(str(error)) from None

    def _keep(self, served: ServedVersion) -> ModelVersion:
        logger.info(
            "TF Serving at %s serves %s, version %s; signature: %s",
            *(self._connection.spec.address, self._model.served_as, served.version, served.key),
        )
        version = ModelVersion(self._model.name, served.version, None, served)
        decide_batching(version, self._batching)
        self._known[served.asked] = version
        for asked in list(self._known)[:-MAX_KNOWN_VERSIONS]:
            if asked is not None:
                self._known.pop(asked, None)
        return version

    def _no_version(self, version: str) -> UnknownModel:
        return UnknownModel(f"{quote(self._model.name)} has no version {quote(version)}")


def _served(version: ModelVersion) -> ServedVersion:
    assert isinstance(version.model, ServedVersion)
    return version.model


def time_left(connection: Connection) -> float:
    deadline, timeout = current_context().deadline, connection.spec.timeout
    return timeout if deadline is None else min(timeout, deadline - monotonic())


def _explained(failure: CallFailed) -> HTTPError:
    if failure.code == "DEADLINE_EXCEEDED":
        return TimedOut("TF Serving gave no answer within the time limit")
    if failure.code in ("UNAVAILABLE", "CANCELLED") or "Stream removed" in failure.details:
        return Unavailable(AWAY, str(failure))
    if failure.code == "NOT_FOUND":
        return Superseded(AWAY, str(failure))
    if failure.code == "FAILED_PRECONDITION" and "signature" in failure.details.lower():
        return Superseded(AWAY, str(failure))
    return ModelFailure(f"TF Serving failed: {failure}")


def _output(name: str, proto: Any) -> Any:
    try:
        return read_tensor(proto)
    except ValueError as error:
        raise ModelFailure(f"TF Serving's output {quote(name)} cannot be read: {error}") from None

"""Serves the models that a TF Serving runs: those it has already, and those we load into it."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, cast

from cortex.config.predictor_spec import ModelSpec
from cortex.config.spec import ApiSpec
from cortex.lib.client.files import ModelFiles
from cortex.lib.client.model import refused_input
from cortex.lib.client.settings import LATEST, RuntimeSettings
from cortex.lib.client.tensorflow import TensorFlowModel, signature_key
from cortex.lib.client.tf_connection import (
    METADATA_SECONDS,
    CallFailed,
    StartupRetry,
    TfConnection,
    TfServer,
    new_request,
)
from cortex.lib.client.tf_registration import Export
from cortex.lib.errors import (
    HTTPError,
    ModelError,
    ModelFailure,
    StartError,
    Superseded,
    TimedOut,
    TooLarge,
    Unavailable,
    UnknownModel,
)
from cortex.lib.log import logger
from cortex.lib.tensor.binary import MAX_MESSAGE_BYTES, read_tensor, write_tensor
from cortex.lib.wording import listing, quote
from cortex.models.context import ModelContext, current_context
from cortex.models.controller_pool import ControllerClient
from cortex.models.inference import decide_batching
from cortex.models.version import ModelVersion, Revision, version_number

NOT_SERVING = "TF Serving is not serving the model at the moment; try again"
MAX_KNOWN_VERSIONS = 256  # the signatures of older ones are asked for again
# A caller whose input is refused waits no longer than this to learn if a new version takes it.
_RECHECK_SECONDS = 1.0


class TfServingLoader:
    """Loads an API's models into a TF Serving, or finds those that it has already."""

    def __init__(
        self, spec: ApiSpec, settings: RuntimeSettings, controller: ControllerClient, folder: Path
    ) -> None:
        """`folder` is where our models are put for TF Serving to read."""
        given = spec.predictor.tf_serving
        assert given is not None
        tls = (given.tls.ca_file, given.tls.key_file, given.tls.cert_file) if given.tls else None
        server = TfServer(given.address, given.timeout, given.startup_timeout, tls)
        self.connection = TfConnection(server)
        self.spec, self.settings = spec, settings
        registrar = "cortex.lib.client.tf_registration:Registrar"  # one for all workers
        self.call_registrar = partial(controller.call_shared, registrar, server.address)
        self._folder = folder
        self._open: list[RegisteredModel] = []  # append and remove need no lock

    def wait_for(self, models: list[ModelSpec]) -> dict[str, "ExternalVersions"]:
        """Wait until TF Serving serves these models of its own, and return them by name."""
        retry = StartupRetry(self.connection.server)
        return {model.name: ExternalVersions(self, model, retry) for model in models}

    def load(
        self, revision: Revision, served_as: str, files: ModelFiles, graph: str
    ) -> "RemoteModel":
        """Load a version into TF Serving, given the name of its saved_model.pb among `files`."""
        server, prefix = self.connection.server, graph.removesuffix(Path(graph).name)
        key = signature_key(files)
        names = tuple(x.removeprefix(prefix) for x in files.names if x.startswith(prefix))
        folder = files.folder / prefix
        export = Export(
            server, served_as, revision.number, revision.key, folder, names, self._folder
        )
        number = self.call_registrar("register", export)
        try:
            connect = partial(RegisteredModel, self, export, key, number)
            model = StartupRetry(server).run(connect, served_as)
        except BaseException:
            self._unregister(export)
            raise
        self._open.append(model)
        model.log_as(revision.version)
        return model

    def unload(self, model: "RegisteredModel") -> None:
        """Undo `load`."""
        self._open.remove(model)
        self._unregister(model.export)

    def time_left(self) -> float:
        """Return how long the running request may wait for TF Serving."""
        deadline, timeout = current_context().deadline, self.connection.server.timeout
        return timeout if deadline is None else min(timeout, deadline - monotonic())

    def _unregister(self, export: Export) -> None:
        # The cache may have loaded the same files again while the last requests were ending.
        if all(each.export.key != export.key for each in self._open.copy()):
            self.call_registrar("unregister", export)


class RemoteModel(TensorFlowModel):
    """Runs one version of a model in TF Serving, with the signature that it had when last read."""

    # Called when another version answers. It returns whether that answer may be used.
    accepts_version: Callable[["RemoteModel", str], bool] | None = None

    def __init__(
        self, loader: TfServingLoader, name: str, key: str | None, asked: int | None, timeout: float
    ) -> None:
        """Read the signatures of version `asked`, or of the latest. Raises CallFailed."""
        self.connection, self.asked = loader.connection, asked
        self._loader, self._name = loader, name
        self.version, definitions = self.connection.metadata(name, asked, timeout)
        super().__init__(
            definitions, key, f"the model {quote(name)} in TF Serving", loader.settings
        )

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        if sum(array.nbytes for array in feed.values()) > MAX_MESSAGE_BYTES:
            raise TooLarge("the model's inputs are over gRPC's limit of 2 GiB")
        request = new_request("PredictRequest", self._name, self.asked)
        request.model_spec.signature_name = self.key
        for name, packed, kind in self._packed(feed):
            write_tensor(request.inputs[name], packed, kind)
        try:
            reply = self.connection.predict(request, self._loader.time_left())
        except CallFailed as failure:
            raise _to_http_error(failure) from None
        number = str(reply.model_spec.version.value)
        has_moved = reply.model_spec.HasField("version") and number != self.version
        if has_moved and not (self.accepts_version and self.accepts_version(self, number)):
            raise Superseded(NOT_SERVING, f"version {number} answered in place of {self.version}")
        names = [field.name for field in self.signature.outputs]
        if set(reply.outputs) != set(names):
            raise Superseded(NOT_SERVING, f"it gave the outputs {listing(reply.outputs)}")
        return [_read_output(name, reply.outputs[name]) for name in names]

    def as_latest(self) -> "RemoteModel":
        """Return a copy whose calls name no version."""
        latest = copy.copy(self)
        latest.asked, latest._variants = None, {}
        return latest

    def log_as(self, version: str) -> None:
        """Log that it is served, under the number by which callers know it."""
        logger.info(
            "TF Serving at %s serves %s, version %s; signature: %s",
            *(self.connection.server.address, self._name, version, self.key),
        )


class RegisteredModel(RemoteModel):
    """Runs a version that we have loaded into TF Serving, and reloads it if a restart loses it."""

    def __init__(
        self, loader: TfServingLoader, export: Export, key: str | None, number: int, timeout: float
    ) -> None:
        super().__init__(loader, export.name, key, number, timeout)
        self.export, self._number, self._is_closed = export, number, False

    def is_available(self) -> bool:
        # No request comes to a server that is not ready, so this check has to restore models too.
        try:
            self._restore(METADATA_SECONDS)
        except Unavailable:
            return False
        return True

    def recover(self, error: HTTPError) -> bool:
        if is_lost := isinstance(error, Superseded):
            self._restore(self._loader.time_left())
        return is_lost

    def close(self) -> None:
        self._is_closed = True
        self._loader.unload(self)

    def _restore(self, timeout: float) -> None:
        """Load the version again if TF Serving has lost it. Raises Unavailable."""
        if self._is_closed:
            return
        try:
            try:
                self.connection.metadata(self._name, self._number, timeout)
            except CallFailed as failure:
                if failure.code != "NOT_FOUND":
                    raise
                self._loader.call_registrar(
                    "renew", self.export, self._number, self._loader.time_left()
                )
                self.connection.metadata(self._name, self._number, timeout)
        except (CallFailed, StartError) as failure:
            raise Unavailable(NOT_SERVING, str(failure)) from None


class ExternalVersions:
    """Implements `Versions` for a model that TF Serving has already, and may change at any time."""

    def __init__(self, loader: TfServingLoader, model: ModelSpec, retry: StartupRetry) -> None:
        self._loader, self._model = loader, model
        self._labels = dict(model.choice.labels)
        self._read = partial(RemoteModel, loader, model.served_as, model.signature_key)
        # By the version asked for. Threads that race to fill an entry put equal ones there.
        self._known: dict[int | None, ModelVersion] = {}
        self._remember(retry.run(partial(self._read, None), model.served_as))

    def acquire(
        self, asked: str, context: ModelContext, chosen: Revision | None = None
    ) -> ModelVersion:
        return self._find(asked)  # No lease can keep a version loaded in another server.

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
            self._loader.connection.metadata(self._model.served_as, None, METADATA_SECONDS)
        except CallFailed:
            return False
        return True

    def successor(self, used: ModelVersion, error: HTTPError) -> ModelVersion | None:
        old = cast(RemoteModel, used.model)
        if isinstance(error, Superseded):
            new = self._fetch(old.asked)
        else:
            try:
                new = self._read(old.asked, _RECHECK_SECONDS)
            except (CallFailed, ModelError):
                return None
        if (new.version, new.definitions) != (old.version, old.definitions):
            return self._remember(new)
        return used if isinstance(error, Superseded) else None

    def _find(self, version: str) -> ModelVersion:
        asked, wanted = None, version.lower()
        if wanted != LATEST and (asked := version_number(self._labels.get(wanted, wanted))) is None:
            raise self._no_version_error(version)
        return self._known.get(asked) or self._remember(self._fetch(asked))

    def _fetch(self, asked: int | None) -> RemoteModel:
        """Read a version's signatures during a request. Raises HTTPError."""
        try:
            try:
                return self._read(asked, self._loader.time_left())
            except CallFailed as failure:
                if failure.code != "NOT_FOUND" or asked is None:
                    raise
            self._known.pop(asked, None)
            self._fetch(None)  # the whole model may be missing, and not just this version
            raise self._no_version_error(str(asked))
        except CallFailed as failure:
            raise Unavailable(NOT_SERVING, str(failure)) from None
        except ModelError as error:
            raise ModelFailure(str(error)) from None

    def _remember(self, model: RemoteModel) -> ModelVersion:
        model.log_as(model.version)
        model.accepts_version = self._follow_latest
        version = ModelVersion(self._model.name, model.version, None, model)
        decide_batching(version, self._loader.spec.batching)
        self._known[model.asked] = version
        for asked in list(self._known)[:-MAX_KNOWN_VERSIONS]:
            if asked is not None:
                self._known.pop(asked, None)
        return version

    def _follow_latest(self, old: RemoteModel, number: str) -> bool:
        """If the version that answered has the same signature, make it latest and return True."""
        with suppress(HTTPError):
            answered = self._find(number)
            new = cast(RemoteModel, answered.model)
            if old.asked is None and (old.key, old.definitions) == (new.key, new.definitions):
                latest = ModelVersion(answered.name, number, None, new.as_latest())
                latest.row_inputs, self._known[None] = answered.row_inputs, latest
                current_context().answered_by[old] = answered
                return True
        return False

    def _no_version_error(self, version: str) -> UnknownModel:
        return UnknownModel(f"{quote(self._model.name)} has no version {quote(version)}")


def _to_http_error(failure: CallFailed) -> HTTPError:
    """Return the error that a caller gets for a failed prediction."""
    if failure.code == "INVALID_ARGUMENT":
        return refused_input(failure.details)
    if failure.code == "DEADLINE_EXCEEDED":
        return TimedOut("TF Serving gave no answer within the time limit")
    if failure.code in ("UNAVAILABLE", "CANCELLED") or "Stream removed" in failure.details:
        return Unavailable(NOT_SERVING, str(failure))
    lacks_signature = (
        failure.code == "FAILED_PRECONDITION" and "signature" in failure.details.lower()
    )
    if failure.code == "NOT_FOUND" or lacks_signature:
        return Superseded(NOT_SERVING, str(failure))
    return ModelFailure(f"TF Serving failed: {failure}")


def _read_output(name: str, proto: Any) -> Any:
    try:
        return read_tensor(proto)
    except ValueError as error:
        raise ModelFailure(f"TF Serving's output {quote(name)} cannot be read: {error}") from None

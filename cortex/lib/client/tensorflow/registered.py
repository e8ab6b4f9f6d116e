"""The runtime for versions that we fetch and TF Serving runs."""

from pathlib import Path

from msgspec.structs import replace

from cortex.config.spec import ApiSpec, ModelSpec
from cortex.lib.client.tensorflow.connection import METADATA_SECONDS, CallFailed, Connection
from cortex.lib.client.tensorflow.waiting import Patience
from cortex.lib.errors import HTTPError, StartError, Superseded, Unavailable
from cortex.lib.log import logger
from cortex.lib.model.contents import find_saved_model
from cortex.models.loader import Runtime
from cortex.models.protocol import ControllerClient, Export
from cortex.models.tf_serving import AWAY, ServedVersion, time_left
from cortex.models.version import ModelVersion, Revision, Runnable


class TfServingRuntime(Runtime):
    def __init__(
        self,
        spec: ApiSpec,
        connection: Connection,
        steward: ControllerClient,
        cache_dir: Path,
        model_dir: Path | None,
    ) -> None:
        self._spec = spec
        self._connection = connection
        self._steward = steward
        self._folders = cache_dir, model_dir
        self._exports: dict[Runnable, tuple[Export, int]] = {}

    def check(self, edition: Revision, folder: Path, model: ModelSpec) -> None:
        find_saved_model(edition, folder)

    def load(self, edition: Revision, folder: Path, model: ModelSpec) -> Runnable:
        prefix, key = find_saved_model(edition, folder)
        model, server = replace(model, signature_key=model.signature_key or key), self._connection
        files = tuple(x.removeprefix(prefix) for x in edition.names if x.startswith(prefix))
        place = folder / prefix, files
        export = Export(
            server.spec, model.served_as, edition.number, edition.key, *place, *self._folders
        )
        number = self._steward.register(export)
        try:
            served = Patience(server.spec).until(
                lambda wait: ServedVersion(server, model, self._spec, _moved, number, wait),
                model.served_as,
            )
        except BaseException:
            self._release(export)
            raise
        self._exports[served] = export, number
        logger.info(
            "TF Serving at %s serves %s, version %s; signature: %s",
            *(server.spec.address, model.served_as, edition.version, served.key),
        )
        return served

    def unload(self, loaded: Runnable) -> None:
        self._release(self._exports.pop(loaded)[0])

    def is_available(self, version: ModelVersion) -> bool:
        """No request comes to a server that is not ready, so this registers lost models too."""
        try:
            self._require(version, METADATA_SECONDS)
        except Unavailable:
            return False
        return True

    def recover(self, version: ModelVersion, error: HTTPError) -> bool:
        if is_lost := isinstance(error, Superseded):
            self._require(version, time_left(self._connection))
        return is_lost

    def _require(self, version: ModelVersion, timeout: float) -> None:
        if (registered := self._exports.get(version.model)) is None:  # it has just been retired
            return
        export, number = registered
        try:
            try:
                self._connection.metadata(export.name, number, timeout)
            except CallFailed as failure:
                if failure.code != "NOT_FOUND":
                    raise
                self._steward.renew(export, number, time_left(self._connection))
                self._connection.metadata(export.name, number, timeout)
        except (CallFailed, StartError) as failure:
            raise Unavailable(AWAY, str(failure)) from None

    def _release(self, export: Export) -> None:
        """The cache may have loaded it again while its last calls ended."""
        if all(each.key != export.key for each, _ in list(self._exports.values())):
            self._steward.unregister(export)


def _moved(old: ServedVersion, number: str) -> None:
    raise Superseded(AWAY, f"version {number} answered in place of {old.version}")

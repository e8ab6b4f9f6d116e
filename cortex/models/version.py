"""Represents a model's version in storage (`Revision`) and in memory (`ModelVersion`)."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field
from msgspec.structs import replace

from cortex.lib.examples import EXAMPLES
from cortex.lib.storage import urls
from cortex.lib.storage.cache import Artifact, digest, has_same_tags
from cortex.lib.storage.local import ctimes_of

if TYPE_CHECKING:  # The supervisor imports this module, and must not import NumPy.
    from cortex.lib.client.model import Model

NOT_LOADED: Any = object()
_NUMBER = re.compile(r"0*[0-9]{1,18}")


class Revision(Struct, frozen=True, eq=False):
    """Identifies a version by the exact files that one listing of storage found.

    New files under the same number are a new revision, which has to be validated again. Revisions
    are stored in records and in the download cache, so the fields keep their JSON names.
    """

    model: str
    version: str
    key: str  # identifies it, in every process and after a restart
    artifact: Artifact = field(name="bundle")
    prefix: str = ""  # its folder, if the artifact is an archive of several versions
    names: tuple[str, ...] = ()  # its files' names
    timestamp: int = 0  # when its newest file was changed

    @staticmethod
    def of(
        model: str, version: str, artifact: Artifact, prefix: str = "", names: tuple[str, ...] = ()
    ) -> "Revision":
        """Return the revision that these files make. With no `names`, it has all of them."""
        key = digest(model, version, artifact.fingerprint())
        names = names or tuple(entry.name for entry in artifact.entries)
        timestamp = int(max(entry.modified for entry in artifact.entries))
        return Revision(model, version, key, artifact, prefix, names, timestamp)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Revision) and self.key == other.key

    def __ne__(self, other: object) -> bool:
        return not self == other  # A Struct's own method would compare identities.

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def number(self) -> int:
        return int(self.version)

    @property
    def is_local(self) -> bool:
        return not urls.is_remote(self.artifact.url)

    @property
    def source(self) -> str:
        """Return the path in the spec that it comes from, without a signed URL's query."""
        return urls.shown(self.artifact.source)

    @property
    def key_without_ctimes(self) -> str:
        """Return the key that this revision has in a record that was made without ctimes."""
        return digest(self.model, self.version, replace(self.artifact, ctimes=()).fingerprint())

    @property
    def examples(self) -> str | None:
        """Return the name of its examples file, if it has one."""
        return next((name for name in self.names if name.lower() == EXAMPLES), None)

    def with_new_ctimes(self) -> "Revision":
        """Return what a listing would find now if only ctimes have changed, or else this one.

        A chmod, a chown or a new hard link changes only the ctime.
        """
        if self.artifact.folder is None or not has_same_tags(self.artifact):
            return self
        artifact = replace(self.artifact, ctimes=ctimes_of(self.artifact.entries))
        return Revision.of(self.model, self.version, artifact, self.prefix, self.names)


class Lease:
    """Keeps a version loaded for as long as anything refers to this object.

    Taking a lease therefore needs no lock, and a request cannot leak one, however it ends.
    """

    __slots__ = ("__weakref__",)


class ModelVersion:
    """Holds a version that is loaded, by a runtime or by the predictor's own code."""

    def __init__(
        self,
        name: str,
        version: str,
        folder: Path | None,
        loaded: "Model | None" = None,
        revision: Revision | None = None,
    ) -> None:
        self.name = name  # the model's
        self.version = version
        self.folder = folder  # None, as `revision` is, if another server has the files
        self.revision = revision
        self.loaded = loaded  # None if the predictor's code loads it
        self.user_model = NOT_LOADED  # what the predictor's `load_model` returned
        self.predictor: Any = None  # if the predictor is built for each version
        self.drift_buffer: Any = None  # a `DriftBuffer`, if it has a reference
        self.lease: Lease | None = Lease()  # None once no new request may have it
        self.recent_latency = math.inf  # the seconds that one run takes
        self.row_inputs: frozenset[str] = frozenset()  # the inputs that a batch joins, if any
        self.used_at = 0  # a count that the cache gives it on each use, to order evictions

    @property
    def model(self) -> "Model":
        """Return the runtime's model, for a version that is known to have one."""
        assert self.loaded is not None
        return self.loaded


def version_number(version: str) -> int | None:
    """Return the number that a caller's text names, or None if it is not a number."""
    return int(version) if len(version) < 100 and _NUMBER.fullmatch(version) else None

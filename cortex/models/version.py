"""One version of a model, with its files as they were at one time."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.errors import HTTPError, UnknownModel
from cortex.lib.examples import EXAMPLES
from cortex.lib.storage import urls
from cortex.lib.storage.artifact import Artifact, ctimes_of, digest, has_same_tags
from cortex.lib.wording import quote, suggest


class Revision(Struct, frozen=True, eq=False):
    """New files under the same number are a new edition, which has to be proven anew."""

    model: str
    version: str
    key: str  # the same in every process, and after a restart
    bundle: Artifact
    prefix: str  # of its folder inside the bundle
    names: tuple[str, ...]  # of the files in that folder
    timestamp: int  # of the newest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Revision) and self.key == other.key

    def __ne__(self, other: object) -> bool:
        return not self == other  # a Struct's own would go by identity

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def number(self) -> int:
        return int(self.version)

    @property
    def is_local(self) -> bool:
        return not urls.is_remote(self.bundle.url)

    @property
    def key_by_tags(self) -> str:
        """Gives its key without the files' ctimes. Stored verdicts with no digest may have that."""
        return digest(self.model, self.version, replace(self.bundle, ctimes=()).stamp())

    @property
    def examples(self) -> str | None:
        """The name of that file, if it has one."""
        return next((name for name in self.names if name.lower() == EXAMPLES), None)

    def with_new_ctimes(self) -> "Revision":
        """Gives the edition that a listing would find now, if only its files' ctimes have changed.

        A chmod, a chown or a new hard link does that. In any other case it gives this edition.
        """
        if self.bundle.folder is None or not has_same_tags(self.bundle):
            return self
        bundle = replace(self.bundle, ctimes=ctimes_of(self.bundle.entries))
        return revision_of(self.model, self.version, bundle, self.prefix, self.names)

    def is_from_the_source_of(self, other: "Revision") -> bool:
        """A signed URL's query changes, and its file does not."""
        return urls.shown(self.bundle.source) == urls.shown(other.bundle.source)


def revision_of(
    model: str, version: str, bundle: Artifact, prefix: str = "", names: tuple[str, ...] = ()
) -> Revision:
    return Revision(
        model,
        version,
        digest(model, version, bundle.stamp()),
        bundle,
        prefix,
        names or tuple(entry.name for entry in bundle.entries),
        int(max(entry.modified for entry in bundle.entries)),
    )


# The models that an API serves, by name and version.

if TYPE_CHECKING:  # the supervisor imports this module, and must not import NumPy
    from cortex.lib.client.model import Model

LATEST = "latest"
NOT_LOADED: Any = object()
_NUMBER = re.compile(r"0*[0-9]{1,18}")


class Lease:
    """Its version stays loaded while anything refers to it. So taking one needs no lock, and no
    way in which a call can end, or be dropped, leaves one behind.
    """

    __slots__ = ("__weakref__",)


class ModelVersion:
    """A version that is loaded. With no `loaded`, user code has done that."""

    def __init__(
        self,
        name: str,
        version: str,
        folder: Path | None,
        loaded: "Model | None" = None,
        edition: Revision | None = None,
    ) -> None:
        self.name = name
        self.version = version
        self.folder = folder  # None, like `edition`: the files are TF Serving's business
        self.loaded = loaded
        self.edition = edition
        self.own = NOT_LOADED  # what the predictor's `load_model` returned
        self.predictor: Any = None  # its own, if the class takes `model_path`
        self.lease: Lease | None = Lease()  # None once no new call may have it
        self.pace = math.inf  # the seconds that a run has lately taken
        self.row_inputs: frozenset[str] = frozenset()  # to join along; none if it is not batched
        self.used_at = 0  # in the order of all uses

    @property
    def model(self) -> "Model":
        assert self.loaded is not None
        return self.loaded


class Watch(Struct):
    """A rollout's interest in one call."""

    key: str  # of the edition that the call was given
    mirror: Callable[[Mapping[str, Any]], None] | None  # gets the inputs of its first run
    count: Callable[[float | None], None] | None  # gets its seconds, or None if it failed


class Holder(Protocol):
    """The call that asks for a version."""

    held: list[Lease]
    watches: list[Watch] | None
    deadline: float | None
    may_block: bool  # or a lease that would have to wait raises WouldBlock
    is_live: bool  # and not an example, a replay or a shadow
    candidate: Revision | None  # what "latest" is to mean, though it may not serve yet

    def let_go(self) -> None:
        """Gives up its leases, to make room for another version."""


class Versions(Protocol):
    """One model's. `asked` is "latest", a number or a label."""

    def lease(self, asked: str, holder: Holder, chosen: Revision | None) -> ModelVersion:
        """Loads it if need be. `chosen` is what the call had before. Raises HTTPError."""

    def resolve(self, asked: str) -> str:
        """Its number. Raises HTTPError if there is no such version."""

    def is_loaded(self, asked: str) -> bool:
        """It never waits. Raises HTTPError if there is no such version."""

    def latest(self) -> ModelVersion | None:
        """If it is loaded. It is not leased, so only for a look."""

    def listed(self) -> list[tuple[str, int]]:
        """Each version and its timestamp, the lowest first."""

    def is_available(self) -> bool:
        """May ask another server, and wait for it."""

    def successor(self, used: ModelVersion, error: HTTPError) -> ModelVersion | None:
        """What to try instead, if `error` may be due to a change of version under us."""


class Catalogue:
    """Models come and go while calls read it."""

    def __init__(self, models: Mapping[str, Versions]) -> None:
        self.models = dict(models)  # each change is one step under the GIL

    @property
    def names(self) -> tuple[str, ...]:
        """Of those that have a version."""
        return tuple(name for name, versions in self.models.copy().items() if versions.listed())

    def of(self, name: str) -> Versions:
        """Raises UnknownModel."""
        if (versions := self.models.get(name)) is None:
            raise UnknownModel(f"no model named {quote(name)}; {suggest(name, self.names)}")
        return versions

    def loaded(self) -> dict[str, "Model"]:
        """Each model's latest, of those that are loaded."""
        latest = {name: versions.latest() for name, versions in self.models.copy().items()}
        return {name: each.loaded for name, each in latest.items() if each and each.loaded}

    def any_available(self) -> bool:
        return any(versions.is_available() for versions in self.models.copy().values())


def version_number(version: str) -> int | None:
    return int(version) if len(version) < 100 and _NUMBER.fullmatch(version) else None

"""One version of a model, with its files as they were at one time."""

from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.model.layout import EXAMPLES
from cortex.lib.storage import urls
from cortex.lib.storage.bundles import Bundle, ctimes_of, digest, has_same_tags


class Edition(Struct, frozen=True, eq=False):
    """New files under the same number are a new edition, which has to be proven anew."""

    model: str
    version: str
    key: str  # the same in every process, and after a restart
    bundle: Bundle
    prefix: str  # of its folder inside the bundle
    names: tuple[str, ...]  # of the files in that folder
    timestamp: int  # of the newest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Edition) and self.key == other.key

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

    def with_new_ctimes(self) -> "Edition":
        """Gives the edition that a listing would find now, if only its files' ctimes have changed.

        A chmod, a chown or a new hard link does that. In any other case it gives this edition.
        """
        if self.bundle.folder is None or not has_same_tags(self.bundle):
            return self
        bundle = replace(self.bundle, ctimes=ctimes_of(self.bundle.entries))
        return edition_of(self.model, self.version, bundle, self.prefix, self.names)

    def is_from_the_source_of(self, other: "Edition") -> bool:
        """A signed URL's query changes, and its file does not."""
        return urls.shown(self.bundle.source) == urls.shown(other.bundle.source)


def edition_of(
    model: str, version: str, bundle: Bundle, prefix: str = "", names: tuple[str, ...] = ()
) -> Edition:
    return Edition(
        model,
        version,
        digest(model, version, bundle.stamp()),
        bundle,
        prefix,
        names or tuple(entry.name for entry in bundle.entries),
        int(max(entry.modified for entry in bundle.entries)),
    )

"""Brings the newest version of a model to disk."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from cortex.lib.log import logger
from cortex.lib.model.external_weights import external_files
from cortex.lib.model.layout import newest_version, numbered_folders
from cortex.lib.storage import urls
from cortex.lib.storage.archive import is_archive
from cortex.lib.storage.base import Entry
from cortex.lib.storage.cache import WRONG_GUESS, DownloadCache, list_folder
from cortex.lib.storage.local import LocalStorage


class VersionFiles(Struct, frozen=True):
    version: str
    folder: Path
    names: tuple[str, ...]


def fetch_version(url: str, cache: DownloadCache) -> VersionFiles:
    """`url` is a folder, an archive or one file. The name says which to try first."""
    named_as_file = "." in url.rpartition("/")[2]
    first, second = (_from_file, _from_folder) if named_as_file else (_from_folder, _from_file)
    try:
        return first(url, cache)
    except WRONG_GUESS as error:
        try:
            return second(url, cache)
        except WRONG_GUESS:
            raise error from None


def _from_file(url: str, cache: DownloadCache) -> VersionFiles:
    if is_archive(url):
        return _newest_in(url, cache.fetch_archive(url), wrapped=True)
    path = cache.fetch_file(url, companions=external_files)
    return VersionFiles("1", path.parent, (urls.basename(url),))


def _from_folder(url: str, cache: DownloadCache) -> VersionFiles:
    def newest(entries: Sequence[Entry]) -> list[Entry]:
        prefix = newest_version([entry.name for entry in entries]).prefix
        return [entry for entry in entries if entry.name.startswith(prefix)]

    return _newest_in(url, cache.fetch_folder(url, newest), wrapped=False)


def _newest_in(url: str, folder: Path, *, wrapped: bool) -> VersionFiles:
    names = [entry.name for entry in list_folder(LocalStorage(), str(folder))]
    layout = newest_version(names, wrapped=wrapped)
    inside = tuple(x.removeprefix(layout.prefix) for x in names if x.startswith(layout.prefix))
    if not layout.prefix and numbered_folders(names):
        logger.warning(
            "%s: its numbered folders are not taken for versions, as other files lie beside them",
            url,
        )
    return VersionFiles(layout.version, folder / layout.prefix, inside)

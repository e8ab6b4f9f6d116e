"""Brings a model's versions to disk."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from cortex.lib.log import logger
from cortex.lib.model.external_weights import external_files
from cortex.lib.model.layout import Layout, find_versions, numbered_folders
from cortex.lib.storage import urls
from cortex.lib.storage.archive import is_archive
from cortex.lib.storage.base import Entry
from cortex.lib.storage.cache import WRONG_GUESS, DownloadCache, list_folder
from cortex.lib.storage.local import LocalStorage

T = TypeVar("T")


class VersionFiles(Struct, frozen=True):
    version: str
    folder: Path
    names: tuple[str, ...]
    timestamp: int


class Fetcher(Struct, frozen=True):
    cache: DownloadCache
    every_version: bool = False  # or only the newest
    tensorflow: bool = False  # whether a SavedModel is what to look for

    def versions(self, url: str) -> list[VersionFiles]:
        """The oldest first. `url` is a folder, an archive or one file."""
        return file_or_folder(url, self._from_file, self._from_folder)

    def models(self, url: str) -> dict[str, list[VersionFiles]]:
        """The versions of each folder in the folder `url`."""

        def wanted(entries: Sequence[Entry]) -> list[Entry]:
            return [x for inner in _by_folder(entries).values() for x in self._wanted(inner)]

        folder = self.cache.fetch_folder(url, wanted)
        names = _by_folder(list_folder(LocalStorage(), str(folder)))
        return {name: self._read(urls.join(url, name), folder / name) for name in names}

    def _from_file(self, url: str) -> list[VersionFiles]:
        if is_archive(url):
            return self._read(url, self.cache.fetch_archive(url), wrapped=True)
        path = self.cache.fetch_file(url, companions=external_files)
        return [VersionFiles("1", path.parent, (urls.basename(url),), int(path.stat().st_mtime))]

    def _from_folder(self, url: str) -> list[VersionFiles]:
        folder = self.cache.fetch_folder(url, lambda all: self._wanted({x.name: x for x in all}))
        return self._read(url, folder)

    def _wanted(self, entries: dict[str, Entry]) -> list[Entry]:
        prefixes = tuple(layout.prefix for layout in self._layouts(list(entries)))
        return [entry for name, entry in entries.items() if name.startswith(prefixes)]

    def _layouts(self, names: list[str], wrapped: bool = False) -> list[Layout]:
        layouts = find_versions(names, wrapped=wrapped, tensorflow=self.tensorflow)
        return layouts if self.every_version else layouts[-1:]

    def _read(self, url: str, folder: Path, *, wrapped: bool = False) -> list[VersionFiles]:
        entries = list_folder(LocalStorage(), str(folder))
        names = [entry.name for entry in entries]
        versions = []
        for layout in self._layouts(names, wrapped):
            if not layout.prefix and numbered_folders(names):
                logger.warning(
                    "%s: its numbered folders are not taken for versions, "
                    "as other files lie beside them",
                    url,
                )
            inside = [entry for entry in entries if entry.name.startswith(layout.prefix)]
            versions.append(
                VersionFiles(
                    layout.version,
                    folder / layout.prefix,
                    tuple(entry.name.removeprefix(layout.prefix) for entry in inside),
                    int(max(entry.modified for entry in inside)),
                )
            )
        return versions


def file_or_folder(url: str, as_file: Callable[[str], T], as_folder: Callable[[str], T]) -> T:
    """The name says which to try first."""
    named_as_file = "." in url.rpartition("/")[2]
    first, second = (as_file, as_folder) if named_as_file else (as_folder, as_file)
    try:
        return first(url)
    except WRONG_GUESS as error:
        try:
            return second(url)
        except WRONG_GUESS:
            raise error from None


def _by_folder(entries: Sequence[Entry]) -> dict[str, dict[str, Entry]]:
    """Those in each visible top folder, by their names inside it."""
    folders: dict[str, dict[str, Entry]] = {}
    for entry in entries:
        folder, _, rest = entry.name.partition("/")
        if rest and not folder.startswith("."):
            folders.setdefault(folder, {})[rest] = entry
    return folders

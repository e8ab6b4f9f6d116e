"""Makes specs and projects available on disk, fetching only what has changed."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath

from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.errors import (
    AccessDenied,
    NotInStorage,
    ObjectChanged,
    StorageError,
    StorageUnavailable,
)
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.archive import unpack
from cortex.lib.storage.base import MAX_FILES, Entry, Storage, is_junk_file
from cortex.lib.storage.copies import Copies, Copy
from cortex.lib.storage.download import download, format_size
from cortex.lib.storage.local import link_or_copy, translate_os_errors
from cortex.lib.storage.stores import Stores

# How often a fetch starts again because an object was replaced under it.
MAX_RESTARTS = 2
# What storage may say when a folder is asked for as a file, or a file as a folder.
WRONG_GUESS = (AccessDenied, NotInStorage, StorageUnavailable)


def list_folder(storage: Storage, url: str) -> list[Entry]:
    """The real files below a folder, under names that are safe to write."""
    listed = list(islice(storage.walk(url), MAX_FILES + 1))
    if len(listed) > MAX_FILES:
        raise StorageError(f"{url} holds more than {MAX_FILES:,} files; name a folder inside it")
    entries = [
        replace(e, name=urls.confined(e.name, url)) for e in listed if not is_junk_file(e.name)
    ]
    if not all(entry.size for entry in entries):
        # Some tools mark a folder with an empty object of the folder's own name.
        folders = {str(parent) for x in entries for parent in PurePosixPath(x.name).parents}
        entries = [entry for entry in entries if entry.size or entry.name not in folders]
    if not entries:
        raise NotInStorage(f"there are no files under {url}; check the path, or upload them")
    return sorted(entries, key=lambda entry: (entry.name, entry.url))


class _Plan(Struct, frozen=True):
    """What to fetch for a URL."""

    kind: str
    url: str
    entries: Callable[[Storage], list[Entry]]


class DownloadCache:
    """Local files and folders are used where they lie; all else is copied below `root`.

    Given another's `used` as `pins`, it gives the same copies, whatever storage holds by now.
    """

    def __init__(self, root: Path, stores: Stores, pins: Mapping[str, str] | None = None) -> None:
        self.root = root
        self.used: dict[str, str] = {}
        self._pins = pins or {}
        self.stores = stores

    def fetch_file(self, url: str, max_size: int | None = None) -> Path:
        def entries(storage: Storage) -> list[Entry]:
            entry = storage.stat(url)
            if max_size is not None and entry.size > max_size:
                raise StorageError(
                    f"{url} is {format_size(entry.size)}, too large for a spec; "
                    "a model is a .onnx file, a folder or an archive"
                )
            return [replace(entry, name=urls.confined(entry.name, url))]

        if not urls.is_remote(url):
            return Path(entries(self.stores.of(url))[0].url)
        return self._fetch(_Plan("file", url, entries)) / urls.basename(url)

    def fetch_folder(self, url: str) -> Path:
        if not urls.is_remote(url):
            if not os.path.isdir(url):
                raise NotInStorage(f"there is no folder {url}; check the path")
            return Path(url)
        url = url.rstrip("/")
        return self._fetch(_Plan("folder", url, lambda at: list_folder(at, url)))

    def fetch_archive(self, url: str) -> Path:
        """A folder with the archive's content."""
        return self._fetch(_Plan("archive", url, lambda storage: [storage.stat(url)]))

    def _fetch(self, plan: _Plan) -> Path:
        storage = self.stores.of(plan.url)
        key = hashlib.sha256(os.fsencode(f"{plan.kind} {storage.origin()} {plan.url}"))
        name = key.hexdigest()[:32]
        copies = Copies(self.root / "downloads" / name)
        with translate_os_errors(self.root), copies.locked(urls.shown(plan.url)):
            if (pinned := self._pins.get(name)) and copies.has(pinned):
                self.used[name] = pinned
                return copies.use(pinned)
            old = copies.current()
            copies.sweep(keep=old)
            try:
                copy = _Refresh(storage, plan, copies, old).run()
            except StorageUnavailable as error:
                if old is None:
                    raise
                logger.warning("using a cached copy, which may be out of date: %s", error)
                copy = old
            copies.sweep(keep=copy)
            self.used[name] = copy.folder
            return copies.use(copy.folder)


class _Refresh(Struct, frozen=True):
    """Brings one URL's copy up to date. Runs under its lock."""

    storage: Storage
    plan: _Plan
    copies: Copies
    old: Copy | None

    def run(self) -> Copy:
        for _ in range(MAX_RESTARTS):
            with suppress(ObjectChanged):
                return self._attempt()
        return self._attempt()

    def _attempt(self) -> Copy:
        url, old = urls.shown(self.plan.url), self.old
        entries = self.plan.entries(self.storage)
        if old is not None and old.entries == entries:
            logger.info("%s is unchanged; using the cached copy", url)
            return old
        with self.copies.staging() as folder:
            if self.plan.kind == "archive":
                self._unpack(entries[0], folder)
            else:
                self._bring(entries, folder)
            return self.copies.publish(folder, entries)

    def _unpack(self, entry: Entry, folder: Path) -> None:
        if not urls.is_remote(entry.url):
            unpack(Path(entry.url), folder, entry.url)
            return
        with self.copies.staging() as scratch:
            self._download([replace(entry, name="archive")], scratch)
            unpack(scratch / "archive", folder, entry.url)

    def _bring(self, entries: list[Entry], folder: Path) -> None:
        held = set(self.old.entries) if self.old else set()
        for entry in held.intersection(entries):
            assert self.old is not None
            link_or_copy(self.copies.files(self.old) / entry.name, folder / entry.name)
        self._download([entry for entry in entries if entry not in held], folder)

    def _download(self, entries: list[Entry], folder: Path) -> None:
        if entries:
            source = urls.shown(entries[0].url if len(entries) == 1 else self.plan.url)
            logger.info("downloading %s (%s)", source, format_size(sum(e.size for e in entries)))
            download(self.storage, entries, folder, source)

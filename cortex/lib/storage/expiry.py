"""Finds and removes what has long gone unused in the download cache."""

import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from msgspec import Struct

from cortex.lib.errors import StorageError
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.locks import last_use, locked, remove_if_unused
from cortex.lib.storage.stores import Stores

DAY = 24 * 3600
CHECK_SECONDS = 3600.0
# The cache may be given a folder that has other files, so only these names are ever removed.
_FOLDERS = {
    "model": ("models/*/*", r"models/H/(H-H|partial-H|removed-H)"),
    "download": ("downloads/*/*", r"downloads/H/(copy|partial-copy|removed)-H"),
    "install": ("installs/*", r"installs/(removed-)?H"),
}
_HASH = "[0-9a-f]{16,64}"
_PUSHED_SPEC = re.compile(rf"(s3://.*/apis/[^/]+)/({_HASH})/spec\.(?:json|yaml)")


class Unused(Struct, frozen=True):
    """Names a folder of the cache that no process is using."""

    kind: str
    path: Path
    used_at: float

    def remove(self) -> bool:
        """Remove it unless a process has begun to use it, and return whether it is gone."""
        path, lock = self.path, None  # the lock under which such a folder is built or opened
        if self.kind == "download":
            lock = path.with_name("lock")
        elif self.kind == "install" or path.name.startswith("partial-"):
            lock = path.with_name(f"{path.name.removeprefix('partial-')}.lock")
        with suppress(OSError), locked(lock, None) if lock else nullcontext():
            return last_use(path) == self.used_at and remove_if_unused(path)
        return False


def find_unused(root: Path, before: float) -> Iterator[Unused]:
    """Yield the folders that were last used before that time. Note the time in those in use."""
    for kind, (pattern, names) in _FOLDERS.items():
        for path in sorted(root.glob(pattern)):
            if re.fullmatch(names.replace("H", _HASH), path.relative_to(root).as_posix()):
                with suppress(OSError):
                    if (used_at := last_use(path)) is not None and used_at < before:
                        yield Unused(kind, path, used_at)


def remove_empty_folders(root: Path, before: float) -> None:
    """Remove the folders of sources that have long had no copy, with their last listings."""
    for folder in (*root.glob("models/*"), *root.glob("downloads/*")):
        with suppress(OSError):
            if re.fullmatch(_HASH, folder.name) and folder.stat().st_mtime < before:
                files = list(folder.iterdir())
                for file in files if all(each.suffix == ".json" for each in files) else ():
                    file.unlink()
                folder.rmdir()


def use_marker(spec_url: str) -> str | None:
    """Return the object whose time says when a pushed spec was last used, if the URL is one's."""
    match = _PUSHED_SPEC.fullmatch(spec_url)
    return urls.join(match[1], f"metadata/used/{match[2]}") if match else None


def start_expiry(root: Path, days: int, targets: Sequence[str], stores: Stores) -> None:
    """Now and every hour, note what this process uses, and remove what has expired.

    With 0 `days`, nothing expires. `targets` are what the process was started with.
    """

    def run() -> None:
        while True:
            for marker in filter(None, map(use_marker, targets)):
                with suppress(StorageError):  # The server may have no right to write there.
                    stores.of(marker).write(marker, b"")
            before = time.time() - days * DAY if days else 0
            if count := sum(each.remove() for each in find_unused(root, before)):
                logger.info("removed from %s, as unused for %d days: %d", root, days, count)
            remove_empty_folders(root, before)
            time.sleep(CHECK_SECONDS)

    threading.Thread(target=run, name="cortex-expiry", daemon=True).start()

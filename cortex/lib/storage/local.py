"""Storage on this machine's disks."""

import errno
import hashlib
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cortex.lib.errors import NoRoom, NotInStorage, ObjectChanged, StorageError
from cortex.lib.storage.stores import CHUNK_BYTES, Entry

_ADVICE = {
    errno.ENOSPC: "free some space, or use a folder on another disk",
    errno.EDQUOT: "free some space, or use a folder on another disk",
    errno.EACCES: "give this user access, or use another folder",
    errno.EROFS: "use a folder that can be written",
}
_HARD_LINKS_UNSUPPORTED = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP)


class LocalStorage:
    """Reads and writes local files, as a Writable. Every write is atomic."""

    def origin(self) -> str:
        return "local"

    def stat(self, url: str) -> Entry:
        with translate_os_errors(url):
            status = os.stat(url)
        if not stat.S_ISREG(status.st_mode):
            raise NotInStorage(f"{url} is not a file")
        return _entry(os.path.basename(url), url, status)

    def walk(self, url: str) -> Iterator[Entry]:
        if os.path.isdir(url):
            with translate_os_errors(url):
                yield from _walk(url)

    def read(self, entry: Entry, start: int, stop: int) -> Iterator[bytes]:
        try:
            with translate_os_errors(entry.url), open(entry.url, "rb") as file:
                file.seek(start)
                while chunk := file.read(min(CHUNK_BYTES, stop - file.tell())):
                    yield chunk
                if _tag(os.fstat(file.fileno())) == entry.tag:
                    return
        except NotInStorage:
            pass
        raise ObjectChanged(f"{entry.url} changed while it was being read")

    def starting_with(self, start: str) -> Iterator[Entry]:
        folder, name = os.path.split(start)
        if os.path.isdir(folder):
            with translate_os_errors(folder):
                yield from _walk(folder, start=name)

    def fetch(self, url: str) -> bytes | None:
        with translate_os_errors(url), suppress(FileNotFoundError), open(url, "rb") as file:
            return file.read()
        return None

    def write(self, url: str, data: bytes) -> None:
        with _staged(Path(url), data, 0o777) as partial:
            partial.replace(url)

    def write_private(self, url: str, data: bytes) -> None:
        with _staged(Path(url), data, 0o700) as partial:
            partial.replace(url)

    def create(self, url: str, data: bytes) -> bool:
        with _staged(Path(url), data, 0o777) as partial:
            try:
                os.link(partial, url)
            except OSError as error:
                if os.path.lexists(url):
                    return False
                if error.errno not in _HARD_LINKS_UNSUPPORTED:
                    raise
                partial.replace(url)
            folder = os.open(partial.parent, os.O_RDONLY)
            with suppress(OSError):  # Not every file system can sync a folder.
                os.fsync(folder)
            os.close(folder)
        return True

    def upload(self, url: str, file: Path) -> None:
        with _staged(Path(url), file, 0o777) as partial:
            partial.replace(url)

    def remove(self, url: str) -> None:
        with translate_os_errors(url):
            Path(url).unlink(missing_ok=True)


@contextmanager
def translate_os_errors(path: str | Path) -> Iterator[None]:
    """Turn an OSError into a StorageError that says what to do."""
    try:
        yield
    except FileNotFoundError as error:
        raise NotInStorage(f"{error.filename or path} does not exist; check the path") from None
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "check the path")
        reason = (error.strerror or str(error)).lower()
        kind = NoRoom if error.errno in (errno.ENOSPC, errno.EDQUOT) else StorageError
        raise kind(f"{error.filename2 or error.filename or path}: {reason}; {advice}") from None


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link a file at `target`, or copy it where that is not possible."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copy2(source, target)


def ctimes_of(entries: Iterable[Entry]) -> tuple[int, ...]:
    """Return when each local file last changed in any way, or 0 for one that is gone."""

    def ctime(path: str) -> int:
        try:
            return os.stat(path).st_ctime_ns
        except OSError:
            return 0

    return tuple(ctime(entry.url) for entry in entries)


def sha256_of(entry: Entry) -> str:
    """Return a local file's SHA-256. Raises ObjectChanged unless the file is as it was listed."""
    found = hashlib.sha256()
    for chunk in LocalStorage().read(entry, 0, entry.size):
        found.update(chunk)
    return found.hexdigest()


def content_digest(entries: Iterable[Entry], *, reads_files: bool = True) -> str:
    """Return a hash of local files' names and sizes and, with `reads_files`, of their bytes.

    Raises StorageError if a file that it reads has changed since it was listed.
    """
    found = hashlib.sha256()
    for entry in entries:
        found.update(ascii((entry.name, entry.size)).encode())
        for chunk in LocalStorage().read(entry, 0, entry.size) if reads_files else ():
            found.update(chunk)
    return found.hexdigest()


def remove_partial_files(folder: str) -> None:
    """Remove the temporary files that writers left in a folder when they were killed."""
    for path in Path(folder).glob("._" + "[0-9a-f]" * 32):
        with suppress(OSError):
            path.unlink()


@contextmanager
def _staged(path: Path, content: bytes | Path, mode: int) -> Iterator[Path]:
    """Yield a temporary file beside `path` that has the content, flushed to disk."""
    partial = path.with_name(f"._{uuid.uuid4().hex}")
    with translate_os_errors(path):
        path.parent.mkdir(mode, parents=True, exist_ok=True)
        try:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT, mode & 0o666), "wb") as file:
                if isinstance(content, Path):
                    with content.open("rb") as source:
                        shutil.copyfileobj(source, file)
                else:
                    file.write(content)
                if content:
                    file.flush()
                    os.fsync(file.fileno())
            yield partial
        finally:
            partial.unlink(missing_ok=True)


def _entry(name: str, path: str, status: os.stat_result) -> Entry:
    return Entry(name, path, status.st_size, _tag(status), status.st_mtime)


def _tag(status: os.stat_result) -> str:
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


def _walk(
    folder: str, prefix: str = "", above: frozenset[str] = frozenset(), start: str = ""
) -> Iterator[Entry]:
    """Yield the files below a folder. Follow links, which mounted volumes use, but not loops.

    `prefix` is put before each name, `above` holds the folder's ancestors, and only the children
    whose names begin with `start` are visited.
    """
    real = os.path.realpath(folder)
    if real in above:
        return
    with os.scandir(folder) as scan:
        children = sorted((x for x in scan if x.name.startswith(start)), key=lambda x: x.name)
    for child in children:
        with suppress(FileNotFoundError):  # It was removed just now.
            if child.is_dir():
                yield from _walk(child.path, f"{prefix}{child.name}/", above | {real})
            elif child.is_file():
                yield _entry(prefix + child.name, child.path, child.stat())

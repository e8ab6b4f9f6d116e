"""The part of the download cache that holds models' versions, which come and go while serving.

    <source>/<family>-<stamp>/    files/, record.json, and in-use, on which each holder has a
                                  shared lock. It appears in one step, once it is whole
    <source>/<family>.lock        held while one of that family is fetched
    <source>/partial-<family>/    a download under way, or one that was killed

Local files are copied here too, so that nothing that is written over them reaches a loaded model.
A record that is damaged or of another format only costs a download.
"""

import fcntl
import glob
import hashlib
import itertools
import os
import resource
import shutil
import threading
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.errors import ModelError, NoRoom, ObjectChanged, StorageError
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.archive import unpack
from cortex.lib.storage.base import CHUNK_BYTES, MAX_FILES, Entry
from cortex.lib.storage.download import download, format_size, require_space
from cortex.lib.storage.local import LocalStorage, link_or_copy, translate_os_errors
from cortex.lib.storage.stores import Stores

FORMAT_VERSION = 1
_FEW_COPIES = 32


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


class Artifact(Struct, frozen=True):
    """Files that are fetched together, exactly as they were listed."""

    source: str  # the path in the spec
    url: str  # their folder, or the one file or archive
    entries: tuple[Entry, ...]
    folder: str | None = None  # the local folder that their names count from
    is_archive: bool = False
    sha256: str | None = None  # of the first entry
    is_unopened: bool = False  # one file, which may turn out to name others
    ctimes: tuple[int, ...] = ()  # of local files, as `cp -p` may leave a file's tag as it was
    linked: tuple[str, ...] = ()  # what else in `folder` is to be reachable from the copy

    def stamp(self) -> str:
        files = [(each.name, each.size, each.tag) for each in self.entries]
        return digest(files, self.sha256, *self.ctimes)


def ctimes_of(entries: Iterable[Entry]) -> tuple[int, ...]:
    """Gives when each local file last changed in any way, or 0 if it has gone."""

    def ctime(path: str) -> int:
        with suppress(OSError):
            return os.stat(path).st_ctime_ns
        return 0

    return tuple(ctime(entry.url) for entry in entries)


def has_changed(bundle: Artifact) -> bool:
    """Says whether a bundle's local files are no longer those that were listed."""
    if bundle.folder is None:
        return False
    return not has_same_tags(bundle) or ctimes_of(bundle.entries) != bundle.ctimes


def has_same_tags(bundle: Artifact) -> bool:
    """Says whether each local file has the inode, size and time with which it was listed."""
    try:
        return all(LocalStorage().stat(entry.url).tag == entry.tag for entry in bundle.entries)
    except StorageError:
        return False


def content_digest(entries: Iterable[Entry], *, reads_files: bool = True) -> str:
    """Digests local files' names and sizes and, with `reads_files`, their bytes.

    Raises StorageError if a file that it reads has changed.
    """
    found = hashlib.sha256()
    for entry in entries:
        found.update(ascii((entry.name, entry.size)).encode())
        for chunk in LocalStorage().read(entry, 0, entry.size) if reads_files else ():
            found.update(chunk)
    return found.hexdigest()


class _Record(Struct, frozen=True):
    format: int
    entries: list[tuple[bytes, int, str]]  # each one's name, size and tag
    sizes: list[tuple[bytes, int]]  # of each file on disk
    source: bytes = b""  # the path in the spec, if it is local


class CachedCopy(Struct):
    """A bundle on disk. No process removes it before `release`."""

    bundle: Artifact
    copy: Path
    marker: int | None
    is_new: bool = False  # this process has made the copy

    @property
    def folder(self) -> Path:
        return _files(self.bundle, self.copy)

    def release(self) -> None:
        """Removes the copy, unless another holds it too."""
        if self.marker is not None:
            os.close(self.marker)
            self.marker = None
            _remove_unheld(self.copy)


class Bundles:
    """`named_by` gives the files that a file needs beside it."""

    def __init__(
        self, root: Path, stores: Stores, named_by: Callable[[Path], Collection[str]]
    ) -> None:
        self.named_by = named_by
        self.root = root
        self._stores = stores
        self._is_closed = threading.Event()
        self._fetches = itertools.count()

    def fetch(self, bundle: Artifact) -> CachedCopy:
        """Processes that ask together download once. Raises StorageError or ModelError."""
        if next(self._fetches) == _FEW_COPIES:
            _allow_more_files()
        family, copy = digest(bundle.url), self._place(bundle)
        with translate_os_errors(self.root):
            if (held := _hold(bundle, copy)) is None:
                with _locked(copy.with_name(f"{family}.lock"), urls.shown(bundle.url)):
                    held = _hold(bundle, copy) or self._download(bundle, copy, family)
        for name in bundle.linked:
            with suppress(OSError):  # it is there already
                (held.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (held.folder / name).symlink_to(urls.join(str(bundle.folder), name))
        return held

    def find(self, bundle: Artifact) -> Path | None:
        """Gives the folder of the bundle's copy, if there is one, without holding it."""
        return _files(bundle, copy) if _whole(copy := self._place(bundle)) else None

    def beside(self, entry: Entry, names: Collection[str]) -> list[Entry]:
        """The files that it names, as they are in storage now."""
        confined = {urls.confined(name, urls.shown(entry.url)) for name in names} - {entry.name}
        storage, folder = self._stores.of(entry.url), urls.parent(entry.url)
        return [replace(storage.stat(urls.join(folder, x)), name=x) for x in sorted(confined)]

    def home(self, source: str) -> Path:
        return self.root / "models" / digest(self._stores.of(source).origin(), source)

    def sweep(self, source: str) -> None:
        """Removes the source's copies that nobody holds, and downloads that were killed."""
        for path in self.home(source).glob("*-*"):
            if not path.name.startswith("partial-"):
                _remove_unheld(path)
                continue
            lock = path.with_name(f"{path.name.removeprefix('partial-')}.lock")
            with suppress(OSError), lock.open("a") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)

    def sweep_orphans(self) -> None:
        """Removes the copies that nobody holds, of any local source that no longer exists."""
        for path in glob.glob("models/*/*/record.json", root_dir=self.root):
            with suppress(OSError, msgspec.DecodeError):
                source = msgspec.json.decode((self.root / path).read_bytes(), type=_Record).source
                if source and not os.path.exists(source):
                    _remove_unheld((self.root / path).parent)

    def close(self) -> None:
        """Calls off downloads, which would keep a stopping process alive."""
        self._is_closed.set()

    def _place(self, bundle: Artifact) -> Path:
        return self.home(bundle.source) / f"{digest(bundle.url)}-{bundle.stamp()}"

    def _download(self, bundle: Artifact, copy: Path, family: str) -> CachedCopy:
        partial = copy.with_name(f"partial-{family}")
        files, marker = _files(bundle, partial), None
        for leftover in (partial, copy):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            files.mkdir(parents=True)
            if bundle.is_archive:
                self._unpack(bundle, partial)
            elif bundle.folder is not None:
                _copy_local(bundle, files)
                _verify(files / bundle.entries[0].name, bundle)
            else:
                self._bring(bundle, _link_unchanged(bundle, copy.parent, family, files), files)
                _verify(first := files / bundle.entries[0].name, bundle)
                if bundle.is_unopened:
                    self._bring(bundle, self.beside(bundle.entries[0], self.named_by(first)), files)
            sizes = [
                (os.fsencode(entry.name), entry.size)
                for entry in LocalStorage().walk(str(partial / "files"))
                if not entry.name.endswith(".pyc")  # Python rewrites these
            ]
            source = "" if urls.is_remote(bundle.source) else os.path.abspath(bundle.source)
            entries = list(map(_identity, bundle.entries))
            record = _Record(FORMAT_VERSION, entries, sizes, os.fsencode(source))
            (partial / "record.json").write_bytes(msgspec.json.encode(record))
            marker = os.open(partial / "in-use", os.O_RDONLY | os.O_CREAT, 0o666)
            fcntl.flock(marker, fcntl.LOCK_SH)
            partial.rename(copy)
        except BaseException:
            if marker is not None:
                os.close(marker)
            shutil.rmtree(partial, ignore_errors=True)
            raise
        return CachedCopy(bundle, copy, marker, is_new=True)

    def _unpack(self, bundle: Artifact, partial: Path) -> None:
        (entry,) = bundle.entries
        archive = Path(entry.url)
        if urls.is_remote(entry.url):
            self._bring(bundle, [replace(entry, name="archive")], partial)
            archive = partial / "archive"
        _verify(archive, bundle)
        try:
            unpack(archive, partial / "files", urls.shown(entry.url))
        except NoRoom:
            raise
        except StorageError as error:  # so that it is not fetched again until it changes
            raise ModelError(str(error)) from None
        (partial / "archive").unlink(missing_ok=True)

    def _bring(self, bundle: Artifact, entries: list[Entry], folder: Path) -> None:
        if entries:
            source = urls.shown(entries[0].url if len(entries) == 1 else bundle.url)
            logger.info("downloading %s (%s)", source, format_size(sum(x.size for x in entries)))
            storage = self._stores.of(bundle.url)
            download(storage, entries, folder, source, is_called_off=self._is_closed.is_set)


def _files(bundle: Artifact, copy: Path) -> Path:
    """Gives the folder of a copy's files. It is named as the original, as user code may read it."""
    return copy / "files" / os.path.basename(bundle.folder or "")


def _copy_local(bundle: Artifact, folder: Path) -> None:
    """Copies a bundle's local files. Raises ObjectChanged if they change after they were listed."""
    require_space(folder, sum(entry.size for entry in bundle.entries), bundle.url)
    for entry in () if has_changed(bundle) else bundle.entries:
        (target := folder / entry.name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError), open(shutil.copy(entry.url, target), "rb") as file:
            os.utime(target, (entry.modified, entry.modified))
            os.fsync(file.fileno())
    if has_changed(bundle):
        raise ObjectChanged(f"{bundle.url} has changed since it was listed")


def _allow_more_files() -> None:
    """Each copy that is held takes a descriptor, and a process often starts with 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = soft + MAX_FILES if hard == resource.RLIM_INFINITY else min(soft + MAX_FILES, hard)
    with suppress(ValueError, OSError):
        if soft != resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _identity(entry: Entry) -> tuple[bytes, int, str]:
    return os.fsencode(entry.name), entry.size, entry.tag


def _link_unchanged(bundle: Artifact, home: Path, family: str, files: Path) -> list[Entry]:
    """From earlier copies of the same version. Gives the entries that are still missing."""
    missing = {_identity(entry): entry for entry in bundle.entries}
    for earlier in home.glob(f"{family}-*"):
        for identity in record.entries if (record := _whole(earlier)) else ():
            if entry := missing.get(identity):
                with suppress(FileNotFoundError):  # its last holder has just removed it
                    link_or_copy(earlier / "files" / entry.name, files / entry.name)
                    del missing[identity]
    return list(missing.values())


def _verify(file: Path, bundle: Artifact) -> None:
    if bundle.sha256 is None:
        return
    found = hashlib.sha256()
    with translate_os_errors(file), file.open("rb") as stream:
        while chunk := stream.read(CHUNK_BYTES):
            found.update(chunk)
    if found.hexdigest() != bundle.sha256.lower():
        raise ModelError(
            f"{urls.shown(bundle.url)} has the SHA-256 {found.hexdigest()}, and the spec's sha256 "
            f"is {bundle.sha256}; it is not the file that was meant"
        )


def _whole(copy: Path) -> _Record | None:
    with suppress(OSError, msgspec.DecodeError):
        record = msgspec.json.decode((copy / "record.json").read_bytes(), type=_Record)
        sizes = ((copy / "files" / os.fsdecode(x)).stat().st_size == n for x, n in record.sizes)
        if record.format == FORMAT_VERSION and all(sizes):
            return record
    return None


def _hold(bundle: Artifact, copy: Path) -> CachedCopy | None:
    try:
        marker = os.open(copy / "in-use", os.O_RDONLY)
    except FileNotFoundError:
        return None
    fcntl.flock(marker, fcntl.LOCK_SH)
    with suppress(FileNotFoundError):  # it was removed while we waited
        if os.path.samestat(os.fstat(marker), (copy / "in-use").stat()) and _whole(copy):
            return CachedCopy(bundle, copy, marker)
    os.close(marker)
    return None


def _remove_unheld(copy: Path) -> None:
    with suppress(OSError), (copy / "in-use").open("r+") as marker:
        fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(copy.rename(copy.with_name(f"removed-{uuid.uuid4().hex}")))


@contextmanager
def _locked(path: Path, source: str) -> Iterator[None]:
    """The lock's file goes with it, or one would stay for every version there has been."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                logger.info("waiting for another process that is fetching %s", source)
                fcntl.flock(file, fcntl.LOCK_EX)
            if os.fstat(file.fileno()).st_nlink:
                try:
                    yield
                finally:
                    path.unlink()
                return

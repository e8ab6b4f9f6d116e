"""Unpacks zip and tar archives, with limits on their size and on where they write."""

import errno
import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from cortex.lib.errors import StorageError
from cortex.lib.storage import urls
from cortex.lib.storage.download import require_space
from cortex.lib.storage.stores import CHUNK_BYTES, MAX_FILES, is_junk_file
from cortex.lib.wording import format_size, quote

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# An archive may unpack to MAX_RATIO times its size, or to ALWAYS_ALLOWED_BYTES if that is more.
MAX_RATIO = 100
ALWAYS_ALLOWED_BYTES = 256 * 1024**2

_DAMAGED_ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
)


def is_archive(name: str) -> bool:
    """Return whether a name, path or URL ends like an archive."""
    return (urls.basename(name) if urls.is_web(name) else name).lower().endswith(SUFFIXES)


def unpack(archive: Path, folder: Path, source: str) -> None:
    """Unpack an archive into a folder. Raises StorageError, which quotes `source`.

    Only plain files and folders are written, so no later name can lead through a link.
    """
    source = urls.shown(source)
    unpacker = _Unpacker(
        folder, source, max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * archive.stat().st_size)
    )
    with archive.open("rb") as file:
        is_zip = file.read(2) == b"PK" and zipfile.is_zipfile(file)
        file.seek(0)
        try:
            (unpacker.unzip if is_zip else unpacker.untar)(file)
        except _DAMAGED_ARCHIVE_ERRORS as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise
            reason = str(error).splitlines()[0].rstrip(":") if str(error) else type(error).__name__
            raise StorageError(
                f"{source} is not a whole zip or tar archive ({reason}); pack and upload it again"
            ) from None


class _Unpacker:
    """Writes one archive's members, and counts their number and size against the limits."""

    def __init__(self, folder: Path, source: str, limit: int) -> None:
        self._folder = folder
        self._source = source
        self._limit = limit
        self._bytes = 0
        self._members = 0

    def unzip(self, file: IO[bytes]) -> None:
        """Unpack a zip archive. Links are refused."""
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            self._count(sum(member.file_size for member in members), len(members))
            for member in members:
                name, mode = member.filename.replace("\\", "/"), member.external_attr >> 16
                if name.endswith("/") or stat.S_ISDIR(mode):
                    self._make_folder(name)
                elif stat.S_ISLNK(mode):
                    raise self._error(name, "is a link; pack the file itself")
                elif member.flag_bits & 1:
                    raise self._error(name, "is encrypted; pack it without a password")
                else:
                    self._write(name, archive.open(member), mode)

    def untar(self, file: IO[bytes]) -> None:
        """Unpack a tar archive. A link to another member becomes a copy of it."""
        with tarfile.open(fileobj=file) as archive:
            for member in self._tar_members(archive):
                if member.isdir():
                    self._make_folder(member.name)
                    continue
                try:
                    content = archive.extractfile(member)  # follows links among the members
                except KeyError:
                    content = None
                if content is None:
                    raise self._error(member.name, "is not a file, nor a link to a packed file")
                if not member.isfile():
                    self._count(content.seek(0, os.SEEK_END), 0)
                    content.seek(0)
                self._write(member.name, content, member.mode)

    def _tar_members(self, archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
        """Yield the members, once the whole archive is known to be intact and within limits."""
        for member in archive:
            self._count(member.size, 1)
        # tarfile takes a cut or damaged header for the end, and stops short of gzip's checksum.
        stream = archive.fileobj
        assert stream is not None
        stream.seek(archive.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("its end is missing")
        while padding := stream.read(CHUNK_BYTES):
            self._count(len(padding), 0)
        yield from archive

    def _count(self, size: int, members: int) -> None:
        self._bytes += max(size, 0)
        self._members += members
        if self._members > MAX_FILES:
            raise StorageError(f"{self._source} holds more than {MAX_FILES:,} files")
        if self._bytes > self._limit:
            raise StorageError(
                f"{self._source} unpacks to more than {format_size(self._limit)}, the limit for an "
                "archive of its size; pack it without compression"
            )
        require_space(self._folder, self._bytes, self._source)

    def _make_folder(self, name: str) -> None:
        if name.strip("./") and not is_junk_file(name):
            self._prepare_path(name.rstrip("/"), is_folder=True)

    def _write(self, name: str, content: IO[bytes], mode: int) -> None:
        with content:
            if is_junk_file(name):
                return
            path = self._prepare_path(name, is_folder=False)
            with path.open("wb") as file:
                shutil.copyfileobj(content, file, CHUNK_BYTES)
                file.flush()
                os.fsync(file.fileno())
        if mode & stat.S_IXUSR:
            path.chmod(0o755)

    def _prepare_path(self, name: str, *, is_folder: bool) -> Path:
        path = self._folder / urls.safe_relative_path(name, self._source)
        try:
            (path if is_folder else path.parent).mkdir(parents=True, exist_ok=True)
            if is_folder or not path.is_dir():
                return path
        except (FileExistsError, NotADirectoryError):
            pass
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                raise self._error(name, "is too long a name for this disk") from None
            raise
        raise self._error(name, "clashes with another name: one is a file and one a folder")

    def _error(self, name: str, problem: str) -> StorageError:
        return StorageError(f"{self._source}: {quote(name)} {problem}")

"""Which of a project's files leave the machine."""

import json
import os
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from pathspec import GitIgnoreSpec

from cortex.core.capture import CAPTURE_FILE_SUFFIX
from cortex.jobs.state.records import OWNER_FILE
from cortex.lib.errors import SpecError, StorageError
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.base import MAX_FILES, Entry, is_junk_file
from cortex.lib.storage.local import LocalStorage, translate_os_errors
from cortex.lib.wording import listing

IGNORE_FILE = ".cortexignore"
CONTEXT_MARK = ".cortex-context"
MAX_IGNORE_BYTES = 1024**2

_NEVER = re.compile(rf"(?s)\..*|__pycache__|.*\.py[co]|.+{CAPTURE_FILE_SUFFIX}")
# A folder that holds one of these is a job's output, a Python environment or a build context.
_MARKS = (OWNER_FILE, "pyvenv.cfg", "conda-meta", CONTEXT_MARK)
# A private key in PEM, also inside JSON; an AWS secret key; a Hugging Face token.
_SECRET = re.compile(
    rb"PRIVATE KEY-----(\s|\\[nr]){0,100}[A-Za-z0-9+/]{40}"
    rb"|(?i:secret_?access_?key)[\s\"':=]{1,10}[A-Za-z0-9+/]{40}"
    rb"|\bhf_[A-Za-z]{34}\b"
)
_MAX_SEARCHED_BYTES = 1024**2


def project_files(folder: Path, left_out: Collection[str]) -> list[Entry]:
    """`left_out` are the absolute paths of files and folders. Raises StartError."""
    ignored = _read_patterns(folder / IGNORE_FILE)
    walk = _Walk(folder, left_out, ignored)
    with translate_os_errors(folder):
        files = list(islice(walk.below(folder, frozenset()), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise StorageError(f"{folder} holds over {MAX_FILES:,} files; name some in {IGNORE_FILE}")
    undecided = (each for each in files if ignored.check_file(each.name).include is None)
    if secrets := [each.name for each in undecided if holds_a_secret(each)]:
        raise SpecError(
            f"these files of {folder} seem to hold secrets: {listing(secrets)}; give those to the "
            f"container from a Secret, and name each file in {IGNORE_FILE}: as NAME to leave it "
            "here, or as !NAME to send it"
        )
    return files


def holds_a_secret(file: Entry) -> bool:
    """Return whether a local file's name or content shows that it has a key or a password."""
    if file.name.lower().endswith(".env"):
        return True
    with translate_os_errors(file.url):
        return file.size <= _MAX_SEARCHED_BYTES and bool(
            _SECRET.search(Path(file.url).read_bytes())
        )


class _Walk:
    def __init__(self, top: Path, left_out: Collection[str], ignored: GitIgnoreSpec) -> None:
        self._top, self._real_top = top, os.path.realpath(top)
        self._left_out = frozenset(map(os.path.realpath, left_out))
        self._ignored = ignored

    def below(self, folder: Path, above: frozenset[str]) -> Iterator[Entry]:
        """Through links, but not in a circle."""
        above |= {os.path.realpath(folder)}
        for path in sorted(folder.iterdir()):
            name, is_folder = path.relative_to(self._top).as_posix(), path.is_dir()
            if is_junk_file(name) or self._ignored.match_file(name + "/" * is_folder):
                continue
            if _NEVER.fullmatch(path.name) or (real := os.path.realpath(path)) in self._left_out:
                continue
            if path.is_symlink() and not self._may_follow(name, real):
                continue
            if is_folder:
                if real not in above and not any((path / mark).exists() for mark in _MARKS):
                    yield from self.below(path, above)
            elif path.is_file():
                if not name.isprintable() or "\\" in name:
                    raise StorageError(f"{name!a} cannot be a name in an archive; rename it")
                found = LocalStorage().stat(str(path))
                yield Entry(urls.confined(name, str(self._top)), found.url, found.size, found.tag)

    def _may_follow(self, name: str, real: str) -> bool:
        """A link must not carry off what would be left out under its own name."""
        inside = Path(os.path.relpath(real, os.path.commonpath([real, self._real_top])))
        if not os.path.exists(real):
            logger.warning("%s is left out: it is a link to nothing", name)
        elif any(map(_NEVER.fullmatch, inside.parts)):
            logger.warning("%s is left out: it is a link to %s, which is never sent", name, real)
        else:
            return True
        return False


def _read_patterns(path: Path) -> GitIgnoreSpec:
    data = b""
    if path.is_file():
        with translate_os_errors(path), path.open("rb") as file:
            data = file.read(MAX_IGNORE_BYTES + 1)
    if len(data) > MAX_IGNORE_BYTES:
        raise SpecError(f"{path} is over the limit of 1 MiB")
    try:
        return GitIgnoreSpec.from_lines(data.decode(json.detect_encoding(data)).splitlines())
    except UnicodeDecodeError:
        raise SpecError(f"{path}: this is not UTF-8; save the file as UTF-8") from None
    except (ValueError, re.error) as error:
        raise SpecError(f"{path}: {error}") from None

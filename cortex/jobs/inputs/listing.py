"""Finds a job's files: those named on the command line, or those that an HTTP caller may read."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from urllib.parse import unquote

from msgspec.structs import replace

from cortex.jobs.inputs.files import format_by_name
from cortex.jobs.state.records import InputFile
from cortex.lib.errors import BadInput, Forbidden, InputError, NotInStorage
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.stores import MAX_FILES, Entry, Stores, file_or_folder, is_junk_file
from cortex.lib.wording import listing, quote

MAX_GLOB_LENGTH = 256
_GLOB_TOKEN = re.compile(r"\*\*+|[*?]|\[!?\]?[^]]*\]|\{[^{}]*\}|\\.|[^*?[{\\]+", re.DOTALL)
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_HIDDEN = re.compile(r"(^|/)(\.|~\$|_(?![^/]*=[^/]*/))")  # _year=2024/ is a partition
_TABLE_LOG = re.compile(r"(^|/)(_delta_log/|\.hoodie/|metadata/[^/]*\.metadata\.json$)")


def named_files(
    stores: Stores, places: Sequence[str], output: str | None, *, any_suffix: bool
) -> list[InputFile]:
    """List the files at these paths or URLs, with a folder's in the order of their names.

    In a folder it skips `output`, names that start with ".", "_" or "~$", and unless `any_suffix`,
    names whose suffix gives no format.
    """

    def in_folder(url: str) -> list[Entry]:
        entries = list(stores.of(url).walk(url))
        for entry in entries:
            _refuse_table_log(url, entry.name)
        every = [x for x in entries if _is_data(x, output)]
        files = [x for x in every if any_suffix or format_by_name(x.url)]
        if not files:
            kinds = "" if any_suffix else " .csv, .json, .jsonl or .parquet"
            raise NotInStorage(f"there is no{kinds} file at or under {urls.shown(url)}")
        if others := [x.name for x in every if not (any_suffix or format_by_name(x.url))]:
            logger.warning("not read, as their names tell no format: %s", listing(others))
        return sorted(files, key=lambda each: each.name)

    found = (file_or_folder(x, lambda url: [stores.of(url).stat(url)], in_folder) for x in places)
    return as_inputs(entry for entries in found for entry in entries)


def as_inputs(entries: Iterable[Entry]) -> list[InputFile]:
    """Return the job's records of these files. Each entry is named from the input folder down."""
    some = islice(entries, MAX_FILES + 1)
    files = [InputFile(x.url, x.size, x.tag, partition_of(x.name)) for x in some]
    if len(files) > MAX_FILES:
        raise BadInput(f"a job reads at most {MAX_FILES:,} files")
    return files


def partition_of(name: str) -> dict[str, str | None]:
    """Return the columns that a file's folders give, such as `city=Paris`, without %-escapes."""
    pairs = [folder.split("=", 1) for folder in name.split("/")[:-1] if "=" in folder[1:]]
    try:
        texts = {unquote(k, errors="strict"): unquote(x, errors="strict") for k, x in pairs if k}
    except UnicodeError:
        raise BadInput(f"the folder of {quote(name)} has an escape that is not UTF-8") from None
    return {key: None if text == _NULL_PARTITION else text for key, text in texts.items()}


def _refuse_table_log(place: str, name: str) -> None:
    """Raise BadInput if a file belongs to the log of a Delta, Hudi or Iceberg table."""
    if _TABLE_LOG.search(name):
        raise BadInput(
            f"{urls.shown(place)} holds a Delta, Hudi or Iceberg table, whose files keep rows "
            "that were deleted or replaced; export the table as plain Parquet, "
            "or name a path that leaves it out"
        )


def _is_data(entry: Entry, output: str | None) -> bool:
    is_hidden = _HIDDEN.search(entry.name)
    return not (is_hidden or is_junk_file(entry.name) or (output and _is_under(entry.url, output)))


def _is_under(url: str, folder: str) -> bool:
    return url.startswith(folder.rstrip("/") + "/")


class Glob:
    """Matches whole URLs. `*` and `?` stop at a slash, and `**` does not; [a-z] and {a,b} work too.

    `fnmatch` has no `**` or braces. Callers write these patterns, so they are not turned into
    regular expressions, with which a crafted one could take exponential time.
    """

    def __init__(self, pattern: str) -> None:
        """Raises ValueError if the pattern is malformed or too long."""
        self._tokens: list[str] = _GLOB_TOKEN.findall(pattern[:MAX_GLOB_LENGTH])
        if "".join(self._tokens) != pattern:
            raise ValueError(f"{quote(pattern)} is no glob of up to {MAX_GLOB_LENGTH} characters")
        self._choices = {
            token: list(map(Glob, token[1:-1].split(",")))
            for token in self._tokens
            if token[0] == "{"
        }

    def matches(self, text: str) -> bool:
        """Tell whether the pattern matches all of the text."""
        return len(text) in self._ends(text, {0})

    def _ends(self, text: str, starts: set[int]) -> set[int]:
        """Return the offsets at which a match may end, if it starts at one of `starts`."""
        for token in self._tokens:
            if not starts:
                break
            if token[0] == "{":
                starts = {at for each in self._choices[token] for at in each._ends(text, starts)}
            else:
                starts = _match_token(token, text, starts)
        return starts


def _match_token(token: str, text: str, starts: set[int]) -> set[int]:
    if token.startswith("**"):
        return set(range(min(starts), len(text) + 1))
    if token == "*":
        reached = set(starts)
        for at in range(min(starts), len(text)):
            if at in reached and text[at] != "/":
                reached.add(at + 1)
        return reached
    if token == "?" or token[0] == "[":
        return {at + 1 for at in starts if at < len(text) and _matches_character(token, text[at])}
    word = token.removeprefix("\\")
    return {at + len(word) for at in starts if text.startswith(word, at)}


def _matches_character(token: str, letter: str) -> bool:
    if token == "?":
        return letter != "/"
    ranges = re.findall(r"(.)(?:-(.))?", token[1:-1].removeprefix("!"), re.DOTALL)
    return any(low <= letter <= (high or low) for low, high in ranges) != (token[1] == "!")


class AllowedPrefixes:
    """Keeps a job that is sent over HTTP inside `jobs.allowed_prefixes`.

    Each prefix is a folder, so `data` does not allow `data-secret`.
    """

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = [x if urls.is_remote(x) else os.path.realpath(x) for x in folders]

    def admit(self, place: str) -> str:
        """Return a path or URL with its links resolved. Raises HTTPError if it is not allowed."""
        if not (urls.is_s3(place) or os.path.isabs(place)) or not place.isprintable():
            raise InputError(f"expected s3://bucket/prefix or an absolute path, got {quote(place)}")
        if (real := self._resolve(place)) is None:
            raise Forbidden(f"{quote(place)} is not under any of jobs.allowed_prefixes")
        return real

    def _resolve(self, place: str) -> str | None:
        """Return a path or URL with its links resolved, or None if it is not allowed."""
        if urls.is_s3(place):
            real = urls.resolve("", place)
            if {".", ".."} & {*real.replace("\\", "/").split("/")}:  # some servers resolve them
                return None
        else:
            real = os.path.realpath(place) + "/" * place.endswith("/")
        if real in self._folders:
            return real.rstrip("/") + "/"
        return real if any(_is_under(real, each) for each in self._folders) else None

    def files(
        self,
        stores: Stores,
        prefixes: Sequence[str],
        includes: Sequence[Glob],
        excludes: Sequence[Glob],
    ) -> Iterator[Entry]:
        """Yield each matching file once. Raises HTTPError, BadInput or StorageError."""
        admitted = list(dict.fromkeys(map(self.admit, prefixes)))
        for prefix in admitted:
            if any(prefix != other and prefix.startswith(other) for other in admitted):
                continue
            for entry in stores.writable(prefix).starting_with(prefix):
                name = entry.url[prefix.rfind("/") + 1 :]
                _refuse_table_log(prefix, name)  # before the globs, which may hide the log
                if includes and not any(each.matches(entry.url) for each in includes):
                    continue
                if is_junk_file(entry.name) or any(each.matches(entry.url) for each in excludes):
                    continue
                if self._resolve(entry.url):  # a link must not lead outside
                    yield replace(entry, name=name)

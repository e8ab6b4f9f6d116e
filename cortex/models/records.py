"""Keeps what has been decided about each model's versions, so that a restart does not undo it."""

import hashlib
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cortex.config.spec import ApiSpec
from cortex.lib.errors import StorageError
from cortex.lib.examples import examples_in
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.artifact import digest
from cortex.lib.storage.stores import Stores
from cortex.models.discovery import output_inodes
from cortex.models.policy import Score, Verdict
from cortex.models.protocol import ControllerConfig, ProjectStamp
from cortex.models.version import Revision

FORMAT_VERSION = 1
MAX_RULINGS = 100  # for one model, and as many refusals; the oldest is forgotten
_NAME = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9_.-]{0,127}\.json")


class Decision(Struct, frozen=True, kw_only=True):
    """Names the files that a decision was about, and the project under which it was made."""

    key: str  # the edition's
    version: str
    content: str = ""  # the digest of local files, which a copy of them has too
    project: str = ""  # with none, it holds under any project
    is_lifted: bool = False  # the version has served since. A merge would undo a deletion


class Ruling(Decision, frozen=True, kw_only=True):
    """The outcome of a rollout."""

    against: str
    verdict: Verdict
    score: Score


class Refusal(Decision, frozen=True, kw_only=True):
    """A version has failed its examples or the signature check, or has killed a worker."""

    reason: str
    covers_version: bool = False  # it holds for the files that served under this number too
    is_overruled: bool = False  # by the administrator


class Record(Struct, frozen=True):
    format: int = FORMAT_VERSION
    model: str = ""
    current: Revision | None = None
    content: str = ""  # the digest of its files, if they are local
    is_unchecked: bool = False  # its signature check waits for its first use
    code: str = ""  # the digest of the predictor's file, as it was when that served
    former: tuple[str, ...] = ()  # the versions that have been current in a rollout, that one too
    rulings: tuple[Ruling, ...] = ()  # the latest last, here and below
    refusals: tuple[Refusal, ...] = ()


D = TypeVar("D", bound=Decision)


def needs_durable_state(spec: ApiSpec) -> bool:
    """Says whether the API has a rollout whose verdicts cannot be kept beside its models."""
    models = spec.predictor.models
    paths = [models.folder, *(each.path for each in models.named)] if models else []
    return spec.rollout is not None and any(path and urls.is_remote(path) for path in paths)


def merged(ours: Record, theirs: Record, seen: Record | None = None) -> Record:
    """Adds another process's decisions to ours. Theirs replace those that we had `seen` stored."""
    seen = seen or Record()
    return replace(
        ours if ours.current else theirs,
        rulings=_merged(ours.rulings, theirs.rulings, seen.rulings),
        refusals=_merged(ours.refusals, theirs.refusals, seen.refusals),
    )


def _merged(ours: Sequence[D], theirs: Sequence[D], seen: Sequence[D]) -> tuple[D, ...]:
    return latest_of([*ours, *theirs, *(each for each in ours if each not in seen)])


def latest_of(decisions: Sequence[D]) -> tuple[D, ...]:
    """Keeps the last decision about each edition under each project, up to the limit."""
    last: dict[tuple[str, str], D] = {}
    for each in reversed(decisions):
        last.setdefault((each.key, each.project), each)
    return tuple(reversed(last.values()))[-MAX_RULINGS:]


class Records:
    """Reads and writes records. Each method raises StorageError.

    A local model with a rollout has a second copy in its own folder, which a new container finds.
    """

    def __init__(self, stores: Stores, terms: ControllerConfig) -> None:
        self._stores = stores
        self._terms = terms
        self._has_warned = False

    def read_all(self) -> dict[str, Record]:
        """Reads the main copy of every model's record."""
        if (folder := self._terms.records) is None:
            return {}
        files = [x.url for x in self._stores.of(folder).walk(folder) if _NAME.fullmatch(x.name)]
        return {record.model: record for record in map(self._read, files)}

    def read(self, model: str) -> Record:
        return merged(self._read(self._url(model)), self.read_second_copy(model))

    def read_second_copy(self, model: str) -> Record:
        path = self._second_path(model)
        return self._read(path) if path else Record()

    def write(self, model: str, record: Record) -> None:
        data, url = msgspec.json.encode(replace(record, model=model)), self._url(model)
        try:
            if path := self._second_path(model):
                self._stores.of(path).write(path, data)
        except StorageError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("verdicts last only as long as %s does: %s", url, error)
        self._stores.writable(url).write_private(url, data)

    def places(self, model: str) -> str:
        """Names the files that hold a model's record, for a message."""
        return " and ".join(filter(None, [self._url(model), self._second_path(model)]))

    def _url(self, model: str) -> str:
        name = model if _NAME.fullmatch(f"{model}.json") else digest(model)
        return urls.join(self._terms.records or "", f"{name}.json")

    def _second_path(self, model: str) -> str | None:
        api, path = self._terms.second_copy, self._terms.models.of(model).path
        if api is None or path is None or urls.is_remote(path):
            return None
        if os.path.isfile(path):
            return urls.join(urls.parent(path), f".verdicts-{api}-{urls.basename(path)}.json")
        return urls.join(path, f".verdicts-{api}.json") if os.path.isdir(path) else None

    def _read(self, url: str) -> Record:
        try:
            data = self._stores.writable(url).fetch(url)
            record = Record() if data is None else msgspec.json.decode(data, type=Record)
        except msgspec.DecodeError as error:
            problem = f"it is damaged ({error})"
        else:
            if record.format == FORMAT_VERSION:
                return record
            problem = f"its format is {record.format}, and this release reads {FORMAT_VERSION}"
        raise StorageError(f"{url}: {problem}; remove it to forget this model's verdicts")


# Tells whether a project has changed in a way that could change a verdict on its models.

MAX_FOLDERS = 10_000  # that are searched
MAX_DATA_FILES = 10_000  # that count, beside the code
MAX_DATA_BYTES = 64 * 1024  # a larger data file is known by its size and time, and is not read
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}


def stamp_project(
    spec: ApiSpec, home: Path | None, cache_dir: Path, state_dir: Path
) -> ProjectStamp:
    """Digests the project in `home`, without its models and what the server writes there."""
    predictor, models, entry = spec.predictor, spec.predictor.models, spec.predictor.code
    assert models is not None
    written = cache_dir, state_dir, spec.metadata_root, spec.capture and spec.capture.to
    left_out = [*written, models.folder, *(model.path for model in models.named)]
    paths = list(_own_files(home, {os.path.realpath(x) for x in left_out if x})) if home else []
    sources = [path for path in paths if entry and path.suffix == ".py"]
    data = islice((path for path in paths if path.suffix != ".py"), MAX_DATA_FILES)
    examples = examples_in(home) if home else None

    def contents(files: Iterable[Path], max_bytes: float = math.inf) -> list[tuple[str, str]]:
        return [(str(path.relative_to(str(home))), _content(path, max_bytes)) for path in files]

    choices = [(model.name, model.choice, model.file) for model in models.named]
    config = dict(predictor.config)  # A job has another type of mapping than a server.
    settings = config, spec.rollout, models.allow_signature_change, models.choice, choices
    code = digest(
        entry and (entry.path, entry.class_name),
        contents([*sources, examples] if examples else sources),
        settings,
    )
    variables = sorted(predictor.env.items())
    return ProjectStamp(
        predictor=_content(home / entry.path) if home and entry else "",
        code=code,
        files=digest(code, contents(data, MAX_DATA_BYTES), variables, predictor.missing_values),
    )


def _content(path: Path, max_bytes: float = math.inf) -> str:
    """Digests a file. One that has gone, or cannot be read, gives an empty text."""
    with suppress(OSError):
        if (status := path.stat()).st_size > max_bytes:
            return digest(status.st_size, status.st_mtime_ns)
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return ""


def _own_files(top: Path, left_out: set[str]) -> Iterator[Path]:
    """Yields all but logs, Python environments, versions and what is hidden. `.env` counts."""
    logs = set(output_inodes())
    for folder, inner, names in islice(os.walk(top, followlinks=True), MAX_FOLDERS):
        if folder != str(top) and not _ENVIRONMENT_MARKS.isdisjoint([*names, *inner]):
            inner.clear()
            continue
        inner[:] = [
            name
            for name in sorted(inner)
            if not (name.startswith(".") or name.isdecimal() or name == "__pycache__")
            and os.path.realpath(os.path.join(folder, name)) not in left_out
        ]
        real_folder = os.path.realpath(folder)
        for name in sorted(names):
            is_ignored = (name.startswith(".") and name != ".env") or name.endswith(".log")
            if is_ignored or os.path.join(real_folder, name) in left_out:
                continue
            with suppress(OSError):
                if (path := Path(folder, name)).is_file() and path.stat().st_ino not in logs:
                    yield path

"""Keeps what has been decided about each model's versions, so that a restart does not undo it."""

import os
import re
from collections.abc import Sequence
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.errors import StorageError
from cortex.lib.lifecycle.protocol import Terms
from cortex.lib.lifecycle.verdict import Score, Verdict
from cortex.lib.log import logger
from cortex.lib.model.edition import Edition
from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.storage import urls
from cortex.lib.storage.bundles import digest
from cortex.lib.storage.stores import Stores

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
    current: Edition | None = None
    content: str = ""  # the digest of its files, if they are local
    is_unchecked: bool = False  # its signature check waits for its first use
    code: str = ""  # the digest of the predictor's file, as it was when that served
    former: tuple[str, ...] = ()  # the versions that have been current in a rollout, that one too
    rulings: tuple[Ruling, ...] = ()  # the latest last, here and below
    refusals: tuple[Refusal, ...] = ()


D = TypeVar("D", bound=Decision)


def needs_named_place(spec: ApiSpec) -> bool:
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

    def __init__(self, stores: Stores, terms: Terms) -> None:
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

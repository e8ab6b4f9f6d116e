"""Keeps what has been decided about each model's versions, so that a restart does not undo it.

A model's record is one JSON file. The field names of `ModelRecord`, and of the structs in it, are
a stored format. A refusal holds only until the project changes, so each decision names a digest of
the project, which `project_digest` makes.
"""

import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cortex.config.predictor_spec import ModelsSpec
from cortex.config.spec import ApiSpec
from cortex.lib.errors import FailedExamples, LiveModelRefused, Refused, StorageError
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.cache import digest
from cortex.lib.storage.stores import Stores
from cortex.models.policy import Revisions, Score, Verdict
from cortex.models.project_digest import ProjectDigest
from cortex.models.version import Revision

FORMAT_VERSION = 1
MAX_DECISIONS = 100  # kept for each model and kind; the oldest is forgotten
_FILE_NAME = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9_.-]{0,127}\.json")


class Decision(Struct, frozen=True, kw_only=True):
    """Identifies the files that a decision was about, and the project under which it was made."""

    key: str  # the revision's
    version: str
    content: str = ""  # the digest of local files, which is the same for a copy of them
    project: str = ""  # one of the `ProjectDigest`s. If empty, it holds under any project
    # The version has served since. Deleting the decision would not do, as a merge would restore it.
    is_lifted: bool = False


class Ruling(Decision, frozen=True, kw_only=True):
    """Records how a revision's rollout ended: the verdict, and the score that led to it."""

    against: str  # the version that was the latest
    verdict: Verdict
    score: Score


class Refusal(Decision, frozen=True, kw_only=True):
    """Says that a revision failed its examples or the signature check, or killed a worker."""

    reason: str
    covers_version: bool = False  # it also holds for the files that served under this number
    is_overruled: bool = False  # by the administrator
    caller: str = ""  # the other API whose examples it has failed, if any


class Pin(Struct, frozen=True):
    """Records the administrator's last choice of the latest version, for the model at one path.

    Another model may come to have the same name. So a pin holds only for a model that is at the
    same path, or that has the same files in that version, as a replica's copy has.
    """

    version: str | None  # None: the pin has been removed
    source: str  # the model's path
    files: str  # a digest of the names and sizes of the version's files
    time: float  # in seconds since the epoch. Of two replicas' pins, the later one holds


class ModelRecord(Struct, frozen=True):
    """Holds all that is stored about one model."""

    format: int = FORMAT_VERSION
    model: str = ""
    current: Revision | None = None  # the latest that has served
    content: str = ""  # the digest of its files, if they are local
    is_unchecked: bool = False  # its signature check waits for its first use
    code: str = ""  # the digest of the predictor's file when it served
    former: tuple[str, ...] = ()  # the versions that are or have been current, the newest last
    rulings: tuple[Ruling, ...] = ()  # the newest last
    refusals: tuple[Refusal, ...] = ()  # the newest last
    pins: tuple[Pin, ...] = ()  # the newest last


D = TypeVar("D", bound=Decision)


class ModelHistory:
    """Answers questions from one model's record, and adds decisions to it. It does no I/O.

    With no `project`, every decision holds, whichever project it was made under.
    """

    def __init__(self, record: ModelRecord, project: ProjectDigest | None) -> None:
        self.record = record
        self.contents: dict[str, str] = {}  # by key, the digests of the local files that were read
        self._project = project

    @property
    def decisions(self) -> list[Decision]:
        return [*self.record.rulings, *self.record.refusals]

    def current(self, stored: Revisions) -> Revision | None:
        """Return the revision that served last, or the one in `stored` that has the same files."""
        if (current := self.record.current) is None:
            return None
        noted = Decision(key=current.key, version=current.version, content=self.record.content)
        return next((each for each in stored if self._is_about(noted, each)), current)

    def ruling(self, revision: Revision) -> Ruling | None:
        """Return the outcome of the revision's rollout. A rejection ends if the project changes."""
        about = (each for each in reversed(self.record.rulings) if self._is_about(each, revision))
        return next((x for x in about if x.verdict.is_promoted or self._holds(x)), None)

    def refusal(self, revision: Revision) -> Refusal | None:
        """Return the revision's last refusal that still holds, even if it has been overruled."""
        about = (each for each in reversed(self.record.refusals) if self._is_about(each, revision))
        return next(filter(self._holds, about), None)

    def is_promoted(self, revision: Revision) -> bool:
        """Return whether the revision has won its rollout."""
        return bool((ruling := self.ruling(revision)) and ruling.verdict.is_promoted)

    def is_rejected(self, revision: Revision) -> bool:
        """Return whether the revision has lost its rollout."""
        return bool((ruling := self.ruling(revision)) and not ruling.verdict.is_promoted)

    def is_refused(self, revision: Revision) -> bool:
        """Return whether the revision has been refused, and has not been let in since."""
        return bool((refusal := self.refusal(revision)) and not refusal.is_overruled)

    def pins_for(self, source: str, stored: Revisions) -> list[Pin]:
        """Return the pins that hold for a model, given its path and revisions, the newest last."""

        def is_of_a_copy(pin: Pin) -> bool:
            return any(x.version == pin.version and _files_digest(x) == pin.files for x in stored)

        return [
            x for x in self.record.pins if x.version and (x.source == source or is_of_a_copy(x))
        ]

    def replace_pins(self, old: Iterable[Pin], revision: Revision | None) -> None:
        """Remove the `old` pins, and pin the revision if there is one."""
        # It must count as later than every other pin, even if the replicas' clocks differ.
        now = max([time.time(), *(pin.time + 1 for pin in self.record.pins)])
        new = [replace(pin, version=None, time=now) for pin in old]
        if revision:
            new.append(Pin(revision.version, revision.source, _files_digest(revision), now))
        self._update(pins=_newest_pins([*self.record.pins, *new]))

    def has_new_predictor(self) -> bool:
        """Return whether the predictor's file has changed since the current revision served."""
        before, now = self.record.code, self._project and self._project.predictor
        return bool(before and now and before != now)

    def add_ruling(self, revision: Revision, against: str, verdict: Verdict, score: Score) -> None:
        """Record a rollout's verdict. If it replaces an earlier one, it keeps that one's score."""
        earlier = self.ruling(revision)
        score = earlier.score if earlier else score
        ruling = Ruling(**self._about(revision), against=against, verdict=verdict, score=score)
        others = [each for each in self.record.rulings if each is not earlier]
        self.record = replace(self.record, rulings=_newest([*others, ruling]))

    def refuse(self, revision: Revision, problem: Refused) -> None:
        """Record a refusal. One for failed examples ends when any file of the project changes."""
        about, covers_version = self._about(revision), isinstance(problem, LiveModelRefused)
        if self._project and isinstance(problem, FailedExamples):
            about |= {"project": self._project.files, "caller": problem.caller}
        self._add_refusal(Refusal(**about, reason=str(problem), covers_version=covers_version))

    def overrule(self, revision: Revision) -> None:
        """Record that a refused revision is to be tried again, whatever its signature."""
        self._add_refusal(Refusal(**self._about(revision), reason="", is_overruled=True))

    def set_current(self, latest: Revision, *, is_unchecked: bool) -> None:
        """Record the revision that is now the latest."""
        if latest != self.record.current:
            self._update(current=latest, content=self.contents.get(latest.key, ""))
            # Lift its refusals, or going back to the project that made them would withdraw it.
            self._update_decisions(latest, is_lifted=True)
        former = [*(x for x in self.record.former if x != latest.version), latest.version]
        self._update(is_unchecked=is_unchecked, former=tuple(former[-MAX_DECISIONS:]))
        if self._project:
            self._update(code=self._project.predictor)

    def possible_copies(self, stored: Iterable[Revision]) -> list[Revision]:
        """Return the local revisions that must be read to tell whether the record is about them.

        A copy of a local file has a new key, as in a new container, but the same content.
        """
        named = [(x.version, x.key) for x in self.decisions if x.content]
        if self.record.current and self.record.content:
            named.append((self.record.current.version, self.record.current.key))
        return [
            each
            for each in stored
            if any(version == each.version and key != each.key for version, key in named)
            and each.is_local
            and each.key not in self.contents
        ]

    def lacking_content(self, stored: Revisions) -> list[Revision]:
        """Return the local revisions that the record names without the digest of their files."""
        lacking = [each for each in self.decisions if not each.content]
        return [
            each
            for each in stored
            if each.is_local
            and (
                any(self._is_about(decision, each) for decision in lacking)
                or (each == self.record.current and not self.record.content)
            )
        ]

    def set_content(self, revision: Revision, content: str) -> None:
        """Remember the digest of a revision's files, and add it wherever the record names them."""
        self.contents[revision.key] = content
        self._update_decisions(revision, content=content)
        if revision == self.record.current:
            self._update(content=content)

    def _update(self, **fields: object) -> None:
        """Change fields of the record. It stays the same object if their values are the same."""
        if (record := replace(self.record, **fields)) != self.record:
            self.record = record

    def _update_decisions(self, revision: Revision, **fields: object) -> None:
        def updated(decisions: tuple[D, ...]) -> tuple[D, ...]:
            return tuple(
                replace(x, **fields) if self._is_about(x, revision) else x for x in decisions
            )

        self._update(rulings=updated(self.record.rulings), refusals=updated(self.record.refusals))

    def _add_refusal(self, refusal: Refusal) -> None:
        self.record = replace(self.record, refusals=_newest([*self.record.refusals, refusal]))

    def _about(self, revision: Revision) -> dict[str, Any]:
        """Return the fields of a new `Decision` about the revision."""
        return {
            "key": revision.key,
            "version": revision.version,
            "content": self.contents.get(revision.key, ""),
            "project": self._project.code if self._project else "",
        }

    def _is_about(self, decision: Decision, revision: Revision) -> bool:
        if decision.version != revision.version:
            return False
        if decision.key == revision.key:
            return True
        if decision.content:
            return decision.content == self.contents.get(revision.key)
        return decision.key == revision.key_without_ctimes

    def _holds(self, decision: Decision) -> bool:
        project = self._project
        is_same_project = project is None or decision.project in ("", project.code, project.files)
        if project and isinstance(decision, Refusal) and decision.caller:
            is_same_project |= decision.caller in project.absent_callers  # Nobody could retry it.
        return is_same_project and not decision.is_lifted


def _files_digest(revision: Revision) -> str:
    return digest(sorted((entry.name, entry.size) for entry in revision.artifact.entries))


def merge_records(
    ours: ModelRecord, theirs: ModelRecord, seen: ModelRecord | None = None
) -> ModelRecord:
    """Add another process's decisions to our record.

    `seen` is the stored record as we last knew it. Where both have decided on one revision, ours
    wins only if `seen` lacks it, as it has then not been stored yet.
    """

    def merge(ours: Sequence[D], theirs: Sequence[D], seen: Sequence[D]) -> tuple[D, ...]:
        return _newest([*ours, *theirs, *(each for each in ours if each not in seen)])

    seen = seen or ModelRecord()
    return replace(
        ours if ours.current else theirs,
        rulings=merge(ours.rulings, theirs.rulings, seen.rulings),
        refusals=merge(ours.refusals, theirs.refusals, seen.refusals),
        pins=_newest_pins([*ours.pins, *theirs.pins]),
    )


def _newest_pins(pins: Iterable[Pin]) -> tuple[Pin, ...]:
    """Keep the last pin for each path, up to the limit."""
    last = {pin.source: pin for pin in sorted(pins, key=attrgetter("time", "source"))}
    return tuple(sorted(last.values(), key=attrgetter("time", "source")))[-MAX_DECISIONS:]


def _newest(decisions: Sequence[D]) -> tuple[D, ...]:
    """Keep the last decision about each revision under each project, up to the limit."""
    last: dict[tuple[str, str], D] = {}
    for each in reversed(decisions):
        last.setdefault((each.key, each.project), each)
    return tuple(reversed(last.values()))[-MAX_DECISIONS:]


class RecordStore:
    """Reads and writes the records in `folder`. Each method raises StorageError.

    With `backup_name`, a local model also has a copy of its record beside its files, which a new
    container finds though it has lost `folder`.
    """

    def __init__(
        self, stores: Stores, folder: str | None, models: ModelsSpec, backup_name: str | None
    ) -> None:
        self._stores = stores
        self._folder = folder
        self._models = models
        self._backup_name = backup_name
        self._has_warned = False
        self._tags: dict[str, str | None] = {}  # by model, as `changed` last saw them

    def read_all(self, on_error: Callable[[StorageError], None]) -> dict[str, ModelRecord]:
        """Return each record that can be read, without looking at the backups."""
        if (folder := self._folder) is None:
            return {}
        records = []
        try:
            for entry in self._stores.of(folder).walk(folder):
                try:
                    records += [self._read(entry.url)] if _FILE_NAME.fullmatch(entry.name) else []
                except StorageError as error:
                    on_error(error)
        except StorageError as error:
            on_error(error)
        return {record.model: record for record in records}

    def changed(self, models: Iterable[str]) -> list[str]:
        """Return the models whose records may differ from the last call's. It lists them once."""
        entries = self._stores.of(folder).walk(folder) if (folder := self._folder) else ()
        by_name, before = {each.name: each.tag for each in entries}, self._tags
        self._tags = {model: by_name.get(_file_name(model)) for model in models}
        return [x for x, tag in self._tags.items() if tag != before.get(x) or self._backup_path(x)]

    def forget_tag(self, model: str) -> None:
        """Have `changed` return a model again, as its record could not be read."""
        self._tags.pop(model, None)

    def read(self, model: str) -> ModelRecord:
        """Return a model's record, merged with its backup."""
        return merge_records(self._read(self._url(model)), self.read_backup(model))

    def read_backup(self, model: str) -> ModelRecord:
        """Return the record that lies beside a model, or an empty one."""
        path = self._backup_path(model)
        return self._read(path) if path else ModelRecord()

    def write(self, model: str, record: ModelRecord) -> None:
        """Write a model's record. A backup that cannot be written is only warned of."""
        data, url = msgspec.json.encode(replace(record, model=model)), self._url(model)
        try:
            if path := self._backup_path(model):
                self._stores.of(path).write(path, data)
        except StorageError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("verdicts last only as long as %s does: %s", url, error)
        self._stores.writable(url).write_private(url, data)

    def places(self, model: str) -> str:
        """Return the paths of a model's record, for a message."""
        return " and ".join(filter(None, [self._url(model), self._backup_path(model)]))

    def _url(self, model: str) -> str:
        return urls.join(self._folder or "", _file_name(model))

    def _backup_path(self, model: str) -> str | None:
        api, path = self._backup_name, self._models.of(model).path
        if api is None or path is None or urls.is_remote(path):
            return None
        if os.path.isfile(path):
            return urls.join(urls.parent(path), f".verdicts-{api}-{urls.basename(path)}.json")
        return urls.join(path, f".verdicts-{api}.json") if os.path.isdir(path) else None

    def _read(self, url: str) -> ModelRecord:
        try:
            data = self._stores.writable(url).fetch(url)
            record = ModelRecord() if data is None else msgspec.json.decode(data, type=ModelRecord)
        except msgspec.DecodeError as error:
            problem = f"it is damaged ({error})"
        else:
            if record.format == FORMAT_VERSION:
                return record
            problem = f"its format is {record.format}, and this release reads {FORMAT_VERSION}"
        raise StorageError(f"{url}: {problem}; remove it to forget this model's verdicts")


def _file_name(model: str) -> str:
    return f"{model if _FILE_NAME.fullmatch(f'{model}.json') else digest(model)}.json"


def needs_durable_state(spec: ApiSpec) -> bool:
    """Return whether the API has a rollout whose records cannot be kept beside its models."""
    models = spec.predictor.models
    paths = [models.folder, *(each.path for each in models.named)] if models else []
    return spec.rollout is not None and any(path and urls.is_remote(path) for path in paths)

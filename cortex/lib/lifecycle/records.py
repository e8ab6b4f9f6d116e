"""Keeps each model's rollout verdicts, so that a restart does not undo them."""

import re

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cortex.lib.errors import NotInStorage, StorageError
from cortex.lib.lifecycle.verdict import Score, Verdict
from cortex.lib.model.edition import Edition
from cortex.lib.storage import urls
from cortex.lib.storage.base import Entry, Writable
from cortex.lib.storage.bundles import digest

FORMAT_VERSION = 1
MAX_RULINGS = 100  # for one model; the oldest is forgotten
_NAME = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9_.-]{0,127}\.json")


class Ruling(Struct, frozen=True):
    key: str  # the edition's
    version: str
    against: str
    verdict: Verdict
    score: Score


class Record(Struct, frozen=True):
    format: int = FORMAT_VERSION
    model: str = ""
    current: Edition | None = None
    former: tuple[str, ...] = ()  # the versions that have been current, that one too
    rulings: tuple[Ruling, ...] = ()  # the latest last


class Records:
    """Each raises StorageError."""

    def __init__(self, storage: Writable, folder: str) -> None:
        self._storage = storage
        self._folder = folder

    def read_all(self) -> dict[str, Record]:
        files = [each for each in self._storage.walk(self._folder) if _NAME.fullmatch(each.name)]
        return {record.model: record for record in map(self._decode, files)}

    def read(self, model: str) -> Record:
        try:
            return self._decode(self._storage.stat(self.url(model)))
        except NotInStorage:
            return Record()

    def write(self, model: str, record: Record) -> None:
        data = msgspec.json.encode(replace(record, model=model))
        self._storage.write_private(self.url(model), data)

    def url(self, model: str) -> str:
        name = model if _NAME.fullmatch(f"{model}.json") else digest(model)
        return urls.join(self._folder, f"{name}.json")

    def _decode(self, entry: Entry) -> Record:
        try:
            data = b"".join(self._storage.read(entry, 0, entry.size))
            record = msgspec.json.decode(data, type=Record)
        except msgspec.DecodeError as error:
            problem = f"it is damaged ({error})"
        else:
            if record.format == FORMAT_VERSION:
                return record
            problem = f"its format is {record.format}, and this release reads {FORMAT_VERSION}"
        raise StorageError(f"{entry.url}: {problem}; remove it to forget this model's verdicts")

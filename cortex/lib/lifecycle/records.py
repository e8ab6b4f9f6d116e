"""Keeps each model's rollout verdicts, so that a restart does not undo them."""

from urllib.parse import quote, unquote

import msgspec
from msgspec import Struct

from cortex.lib.errors import NotInStorage, StorageError
from cortex.lib.lifecycle.verdict import Score, Verdict
from cortex.lib.model.edition import Edition
from cortex.lib.storage import urls
from cortex.lib.storage.base import Writable

FORMAT_VERSION = 1
MAX_RULINGS = 100  # for one model; the oldest is forgotten


class Ruling(Struct, frozen=True):
    key: str  # the edition's
    version: str
    against: str
    verdict: Verdict
    score: Score


class Record(Struct, frozen=True):
    format: int = FORMAT_VERSION
    current: Edition | None = None
    rulings: tuple[Ruling, ...] = ()  # the latest last


class Records:
    """Each raises StorageError."""

    def __init__(self, storage: Writable, folder: str) -> None:
        self._storage = storage
        self._folder = folder

    def read_all(self) -> dict[str, Record]:
        names = [x.name for x in self._storage.walk(self._folder) if x.name.endswith(".json")]
        models = (unquote(name.removesuffix(".json")) for name in names if name[0] != ".")
        return {model: self.read(model) for model in models}

    def read(self, model: str) -> Record:
        try:
            entry = self._storage.stat(url := self._url(model))
        except NotInStorage:
            return Record()
        try:
            data = b"".join(self._storage.read(entry, 0, entry.size))
            record = msgspec.json.decode(data, type=Record)
        except msgspec.DecodeError as error:
            problem = f"it is damaged ({error})"
        else:
            if record.format == FORMAT_VERSION:
                return record
            problem = f"its format is {record.format}, and this release reads {FORMAT_VERSION}"
        raise StorageError(f"{url}: {problem}; remove it to forget this model's rollout verdicts")

    def write(self, model: str, record: Record) -> None:
        self._storage.write_private(self._url(model), msgspec.json.encode(record))

    def _url(self, model: str) -> str:
        return urls.join(self._folder, f"{quote(model, safe='')}.json")

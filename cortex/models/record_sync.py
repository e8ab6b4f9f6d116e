"""Keeps a controller's records and the stored ones in step, so that replicas agree."""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress

from cortex.lib.errors import AccessDenied, StorageError
from cortex.lib.log import logger
from cortex.lib.storage.local import content_digest
from cortex.models.policy import Plan
from cortex.models.records import ModelRecord, RecordStore, merge_records
from cortex.models.state import ModelState
from cortex.models.version import Revision

_CLOSE_SECONDS = 2.0


class RecordSync:
    """Reads and writes the records of a controller's `models`, which `lock` guards.

    Its methods wait for storage, so none but `mark_unsaved` may be called under that lock.
    `on_merged` is called under it when another replica has decided something, with the model's
    name and its plan until then. `copies` keeps pins on local disk, for a start during an outage.
    """

    def __init__(
        self,
        store: RecordStore,
        copies: RecordStore | None,
        models: Mapping[str, ModelState],
        lock: AbstractContextManager[object],
        on_merged: Callable[[str, Plan], None],
        *,
        has_rollout: bool,
    ) -> None:
        self.store = store
        self.is_active = False  # Nothing is written until a worker has served.
        self._copies = copies
        self._models = models
        self._lock = lock
        self._on_merged = on_merged
        self._has_rollout = has_rollout
        self._unsaved: set[str] = set()  # guarded by `lock`
        self._saving = threading.Lock()  # guards the two below, and keeps the writes in order
        self.saved: dict[str, ModelRecord] = {}  # as they were last read or written
        self.write_errors: dict[str, StorageError] = {}  # of the models whose last write failed

    def load(self) -> None:
        """Read all records, for a start. Raises StorageError."""
        errors: list[StorageError] = []
        stored = self.store.read_all(errors.append)
        # The gate can find its refusals again, but a rollout's verdict is nowhere else.
        if errors and self._has_rollout:
            raise errors[0]
        if errors:
            logger.warning("starting with no record of refused or pinned versions: %s", errors[0])
        self.saved = self._copies.read_all(lambda _: None) if self._copies else {}
        removed = {} if errors else dict.fromkeys(self.saved, ModelRecord())
        for name, record in (removed | stored).items():
            self._remember(name, record)

    def mark_unsaved(self, name: str) -> None:
        """Have the next `save` write a model's record."""
        self._unsaved.add(name)

    def save_in_background(self) -> None:
        """Start a `save`, if there is anything to write."""
        if self._unsaved:
            threading.Thread(target=self.save, name="cortex-verdicts", daemon=True).start()

    def follow_replicas(self) -> None:
        """Read the records that have changed in storage since this was last called."""
        if self.is_active:
            with suppress(StorageError):
                self.save(self.store.changed(list(self._models)))

    def save(self, to_read: Iterable[str] = ()) -> None:
        """Write the records that have changed, and read those of the models `to_read` again.

        A record that cannot be written is tried again after the next poll.
        """
        if not self.is_active:
            return
        with self._saving:
            with self._lock:
                names = self._models.keys()
                changed = set(filter(self._needs_record, self._unsaved & names))
                models = {name: self._models[name] for name in {*changed, *to_read} & names}
                self._unsaved = set()
            for name, model in models.items():
                try:
                    self._merge_stored(name, model)
                    # Another replica may have written over the pin, having read before it was set.
                    if name in changed or model.history.record.pins != self._saved(name).pins:
                        self._write(name, model)  # first, as a large model takes long to read
                    if revisions := model.history.lacking_content(model.stored):
                        self.read_contents(model, revisions)
                        self._write(name, model)
                except StorageError as error:
                    self.store.forget_tag(name)
                    if name in changed:
                        self._retry_later(name, error)

    def read_contents(self, model: ModelState, revisions: list[Revision]) -> None:
        """Give the model's history the digests of these local revisions' files."""
        for revision in revisions:
            with suppress(StorageError):  # They have changed again, as the next poll will find.
                known = model.history.contents.get(revision.key)
                content = known or content_digest(revision.artifact.entries)
                with self._lock:
                    model.history.set_content(revision, content)

    def close(self) -> None:
        """Give a write that is under way a moment to end."""
        if self._saving.acquire(timeout=_CLOSE_SECONDS):
            self._saving.release()

    def _saved(self, name: str) -> ModelRecord:
        return self.saved.get(name, ModelRecord())

    def _needs_record(self, name: str) -> bool:
        """Return whether a start could choose the wrong version without this model's record."""
        model = self._models[name]
        has_decisions = model.history.record.refusals or model.history.record.pins
        return bool(
            len(model.stored) > 1 or has_decisions or self._has_rollout or name in self.saved
        )

    def _merge_stored(self, name: str, model: ModelState) -> None:
        """Take in the stored decisions, so that replicas all follow the first of them to decide."""
        try:
            stored = self.store.read(name)
        except AccessDenied:  # S3 may say this of a record that is not there yet.
            return
        history = model.history
        with self._lock:
            before, plan = history.record, model.plan
            decisions = ModelRecord(
                rulings=stored.rulings, refusals=stored.refusals, pins=stored.pins
            )
            history.record = merged = merge_records(before, decisions, self.saved.get(name))
        self._remember(name, stored)
        if merged == before:
            return
        self.read_contents(model, history.possible_copies(model.stored))
        with self._lock:
            if self._models.get(name) is model:
                self._on_merged(name, plan)

    def _write(self, name: str, model: ModelState) -> None:
        self.store.write(name, record := model.history.record)
        self._remember(name, record)
        self.write_errors.pop(name, None)

    def _remember(self, name: str, record: ModelRecord) -> None:
        if self._copies and record.pins != self._saved(name).pins:
            with suppress(StorageError):
                self._copies.write(name, ModelRecord(pins=record.pins))
        self.saved[name] = record

    def _retry_later(self, name: str, error: StorageError) -> None:
        if not self.write_errors:
            logger.warning("verdicts on versions would not survive a restart: %s", error)
        self.write_errors[name] = error
        with self._lock:
            self._unsaved.add(name)

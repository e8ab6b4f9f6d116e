"""Implements a queue in one SQLite file, for the processes of one machine.

The file needs a local disk, not a network share. Its format number is in `PRAGMA user_version`.
"""

import json
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from cortex.jobs.queues import QueueMessage
from cortex.lib.errors import NoRoom, StorageError, StorageUnavailable
from cortex.lib.storage.local import translate_os_errors

FORMAT = 1
MAX_BODY_BYTES = 4 * 1024**2
_BUSY_SECONDS = 30.0
_RECHECK_SECONDS = 0.02
# Bodies have their own table, as SQLite rewrites a whole row to change a lease.
_TABLES = (
    """CREATE TABLE IF NOT EXISTS messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        visible_at REAL NOT NULL DEFAULT 0,
        deliveries INTEGER NOT NULL DEFAULT 0
    )""",
    """CREATE TABLE IF NOT EXISTS bodies (
        id INTEGER PRIMARY KEY, attributes TEXT NOT NULL, body BLOB NOT NULL
    )""",
)


class SqliteQueue:
    """Is a `MessageQueue` in a SQLite file, which it creates if need be."""

    poll_seconds = 0.05
    lag_seconds = 0.0

    def __init__(self, path: Path) -> None:
        from filelock import FileLock  # slow to import, as it loads asyncio

        self.url = str(path)
        self._lock = threading.Lock()  # guards _database
        with translate_os_errors(path):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            # SQLite does not wait for another process that is changing the journal's mode.
            with FileLock(path.with_name("opening.lock")), self._storage_errors():
                self._database = sqlite3.connect(
                    path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
                )
                self._set_up()

    def _set_up(self) -> None:
        run = self._database.execute
        if (found := run("PRAGMA user_version").fetchone()[0]) > FORMAT:
            raise StorageError(
                f"{self.url} has format {found}, and this Cortex Serve reads {FORMAT}; upgrade it"
            )
        run("PRAGMA secure_delete = FAST")
        if not found:
            run("PRAGMA journal_mode = WAL")
            with self._transaction():
                for statement in (*_TABLES, f"PRAGMA user_version = {FORMAT}"):
                    run(statement)

    def can_carry(self, body: bytes) -> bool:
        return len(body) <= MAX_BODY_BYTES

    def send(self, bodies: Sequence[bytes], attributes: Mapping[str, str] = {}) -> None:
        text = json.dumps(dict(attributes))
        with self._transaction(is_durable=True) as database:
            for body in bodies:
                number = database.execute("INSERT INTO messages DEFAULT VALUES").lastrowid
                database.execute("INSERT INTO bodies VALUES (?, ?, ?)", (number, text, body))

    def receive(self, lease: float, wait: float) -> QueueMessage | None:
        until = time.monotonic() + wait
        while (message := self._lease_first(lease)) is None and time.monotonic() < until:
            time.sleep(_RECHECK_SECONDS)
        return message

    def _lease_first(self, lease: float) -> QueueMessage | None:
        first = "SELECT id, deliveries + 1 FROM messages WHERE visible_at <= ? ORDER BY id LIMIT 1"
        with self._lock, self._storage_errors():  # an idle worker takes no write lock
            if not self._database.execute(first, (time.time(),)).fetchall():
                return None
        with self._transaction() as database:
            if (found := database.execute(first, (now := time.time(),)).fetchone()) is None:
                return None
            number, count = found
            leased = "UPDATE messages SET visible_at = ?, deliveries = ? WHERE id = ?"
            database.execute(leased, (now + lease, count, number))
            content = "SELECT attributes, body FROM bodies WHERE id = ?"
            attributes, body = database.execute(content, (number,)).fetchone()
        return QueueMessage(str(number), body, str(count), count, json.loads(attributes))

    def hide(self, message: QueueMessage, seconds: float) -> None:
        with self._transaction() as database:
            database.execute(
                "UPDATE messages SET visible_at = ? WHERE id = ? AND deliveries = ?",
                (time.time() + seconds, message.id, message.deliveries),
            )

    def delete(self, message: QueueMessage) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM messages WHERE id = ?", (message.id,))
            database.execute("DELETE FROM bodies WHERE id = ?", (message.id,))

    def depth(self) -> int:
        with self._lock, self._storage_errors():
            return int(self._database.execute("SELECT count(*) FROM messages").fetchall()[0][0])

    def close(self) -> None:
        with self._lock, self._storage_errors():
            self._database.close()

    @contextmanager
    def _transaction(self, *, is_durable: bool = False) -> Iterator[sqlite3.Connection]:
        """Run a write transaction. A power cut may undo a lease or a delete, but never a send."""
        with self._lock, self._storage_errors():
            self._database.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                yield self._database

    @contextmanager
    def _storage_errors(self) -> Iterator[None]:
        """Turn SQLite's errors into StorageErrors."""
        try:
            yield
        except sqlite3.OperationalError as error:
            if "full" in str(error):
                raise NoRoom(f"{self.url}: {error}; free some space") from None
            raise StorageUnavailable(f"{self.url}: {error}") from None
        except sqlite3.Error as error:
            raise StorageError(f"{self.url}: {error}") from None


def delete_sqlite_queue(path: Path) -> None:
    """Delete a queue's files, if there are any. Raises StorageError."""
    with translate_os_errors(path):
        for suffix in ("", "-wal", "-shm"):
            path.with_name(path.name + suffix).unlink(missing_ok=True)

"""Opens, makes and removes the queue that a spec asks for."""

import hashlib
import re
from pathlib import Path

from cortex.config.spec import QueueSpec
from cortex.jobs.queues.base import Queue
from cortex.jobs.state.folder import StateFolder
from cortex.lib.storage import urls


def open_queue(spec: QueueSpec, api: str, purpose: StateFolder, state_dir: Path) -> Queue:
    """Unless the spec names one, each `purpose` has its own. Raises StorageError."""
    if spec.type == "sqs":
        from cortex.jobs.queues.sqs import SqsQueue

        return SqsQueue(spec.url or _name(spec, api, purpose))

    from cortex.jobs.queues.sqlite import SqliteQueue

    return SqliteQueue(_path(spec, api, purpose, state_dir))


def remove_queue(spec: QueueSpec, api: str, purpose: StateFolder, state_dir: Path) -> None:
    """Remove the queue that `open_queue` has made, if there is one. Raises StorageError."""
    if spec.type == "sqlite":
        from cortex.jobs.queues.sqlite import delete_sqlite_queue

        delete_sqlite_queue(_path(spec, api, purpose, state_dir))
    elif spec.url is None:
        from cortex.jobs.queues.sqs import delete_sqs_queue

        delete_sqs_queue(_name(spec, api, purpose))


def _name(spec: QueueSpec, api: str, purpose: StateFolder) -> str:
    digest = hashlib.sha256(purpose.url.encode(errors="replace")).hexdigest()[:16]
    return f"cortex-{re.sub('[^A-Za-z0-9_-]', '-', api)[:48]}-{digest}" + ".fifo" * spec.fifo


def _path(spec: QueueSpec, api: str, purpose: StateFolder, state_dir: Path) -> Path:
    if urls.is_remote(purpose.url):
        return state_dir / "queues" / f"{_name(spec, api, purpose)}.sqlite"
    return Path(purpose.url, "queue.sqlite")

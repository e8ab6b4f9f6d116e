"""Finds or makes the queue that a spec asks for."""

import hashlib
import re
from pathlib import Path

from cortex.jobs.state.folder import Folder
from cortex.lib.queue.base import Queue
from cortex.lib.spec.api_spec import QueueSpec
from cortex.lib.storage import urls


def open_queue(spec: QueueSpec, api: str, purpose: Folder, state_dir: Path) -> Queue:
    """Unless the spec names one, each `purpose` has its own. Raises StorageError."""
    digest = hashlib.sha256(purpose.url.encode(errors="replace")).hexdigest()[:16]
    name = f"cortex-{re.sub('[^A-Za-z0-9_-]', '-', api)[:48]}-{digest}"
    if spec.type == "sqs":
        from cortex.lib.queue.sqs import SqsQueue

        return SqsQueue(spec.url or name + ".fifo" * spec.fifo)

    from cortex.lib.queue.sqlite import SqliteQueue

    if urls.is_remote(purpose.url):
        return SqliteQueue(state_dir / "queues" / f"{name}.sqlite")
    return SqliteQueue(Path(purpose.url, "queue.sqlite"))

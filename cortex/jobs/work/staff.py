"""Which kinds of work a process takes from queues."""

import os
import threading
from collections.abc import Callable
from typing import Protocol

from cortex.jobs.state.folder import StateFolder
from cortex.jobs.work.clerk import Clerk, OwnTray
from cortex.jobs.work.foreman import Foreman
from cortex.jobs.work.workplace import Workplace
from cortex.lib.errors import SpecError
from cortex.lib.storage import urls

Loaded = Callable[[str | None], None]


class Member(Protocol):
    """It works on threads of its own."""

    done: threading.Event

    def start(self) -> None: ...

    def reload(self) -> None: ...

    def leave(self) -> None:
        """After the work in hand."""

    def abandon(self) -> None:
        """At once. The work in hand goes back to its queue."""


def for_server(place: Workplace, lanes: int | None, loaded: Loaded) -> tuple[Member, int]:
    """And how many times `loaded` is to be called before the server is ready."""
    spec = place.spec
    if not spec.jobs.takes_requests:
        return Foreman(place, spec.jobs.max_workers if lanes is None else lanes, is_server=True), 0
    if spec.kind != "async":
        return Clerk(place, OwnTray(place), 1 if lanes is None else lanes, None), 0
    lanes = spec.predictor.workers if lanes is None else lanes
    return Clerk(place, OwnTray(place), lanes, loaded), lanes


def for_worker(place: Workplace, lanes: int, loaded: Loaded) -> list[Member]:
    """Raises StartError."""
    spec = place.spec
    if spec.jobs.operator:
        return [_operated(place, spec.jobs.operator, loaded)]
    place.jobs.active()  # so that a fault in the settings is told now
    members: list[Member] = [Foreman(place, lanes, is_server=False)]
    if spec.jobs.takes_requests:
        members.append(Clerk(place, OwnTray(place), lanes, loaded))
    return members


def _operated(place: Workplace, url: str, loaded: Loaded) -> Member:
    from cortex.jobs.work.operated import OperatedJob
    from cortex.jobs.work.operated_requests import GatewayTray

    if place.spec.kind != "async":
        return OperatedJob(place, urls.resolve(os.getcwd(), url))
    if not (path := place.options.variables.get("CORTEX_ASYNC_WORKLOAD_PATH")):
        raise SpecError("CORTEX_QUEUE_URL is set, so CORTEX_ASYNC_WORKLOAD_PATH must be too")
    target = place.options.target
    home = urls.bucket_root(target) if urls.is_s3(target) else os.getcwd()
    workloads = StateFolder(place.jobs.root.stores, urls.resolve(home, path))
    return Clerk(place, GatewayTray(workloads, url, place.spec.jobs.queue.lease), 1, loaded)

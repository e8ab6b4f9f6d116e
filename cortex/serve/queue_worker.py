"""Wires together a process that only takes work from queues."""

import math
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic

from cortex.compat.cortex.probes import Probes
from cortex.config.options import RunOptions
from cortex.config.spec import ApiSpec
from cortex.jobs.work.staff import Member, for_worker
from cortex.jobs.work.workplace import Workplace, workplace
from cortex.lib.errors import StartError
from cortex.lib.log import logger
from cortex.lib.processes import reap_all
from cortex.serve.options import ProbeOptions
from cortex.serve.queued import TRANSLATION

_TICK_SECONDS = 0.1
_RESERVE_SECONDS = 2.0  # of the grace period, for handing work back


def work(
    spec: ApiSpec,
    options: RunOptions,
    lanes: int,
    probe_options: ProbeOptions,
    metrics: tuple[str, int] | None = None,
) -> None:
    """Returns once it has stopped. Raises StartError."""
    place, probes = workplace(spec, options, TRANSLATION), Probes(probe_options, spec.probe_files)
    events = SimpleQueue[Callable[[], None]]()
    problems: list[str] = []

    def loaded(problem: str | None) -> None:
        if problem:
            problems.append(problem)
            stop.begin()
        else:
            probes.set_ready(True)

    members = for_worker(place, lanes, lambda problem: events.put(partial(loaded, problem)))
    stop = _Stop(members, spec.limits.shutdown_grace)
    if metrics:
        _serve_metrics(place, *metrics)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda n, _: events.put(partial(stop.signalled, n)))
    logger.info("working for %s; its state is in %s", spec.name, place.jobs.root.url)
    logger.setLevel(spec.log_level.upper())
    for member in members:
        member.start()
    probes.set_ready(not spec.jobs.takes_requests)
    while not stop.is_over():
        with suppress(Empty):
            events.get(timeout=_TICK_SECONDS)()
        reap_all()  # a container's first process inherits the orphans
    probes.stopped()
    problems += filter(None, (getattr(each, "problem", None) for each in members))
    if problems:
        raise StartError(problems[0])
    logger.info("stopped")


class _Stop:
    def __init__(self, members: list[Member], grace: float) -> None:
        self._members, self._grace = members, grace
        self._abandon_at = math.inf

    def signalled(self, number: int) -> None:
        if number == signal.SIGHUP:
            for member in self._members:
                member.reload()
        elif self._abandon_at == math.inf:
            logger.info("stopping: finishing the work in hand")
            self.begin()
        elif number == signal.SIGINT:  # a second Ctrl-C does not wait
            self._abandon_at = monotonic()

    def begin(self) -> None:
        patience = self._grace - min(_RESERVE_SECONDS, self._grace / 2)
        self._abandon_at = min(self._abandon_at, monotonic() + patience)
        for member in self._members:
            member.leave()

    def is_over(self) -> bool:
        late = monotonic() - self._abandon_at
        for member in self._members if late >= 0 else ():
            member.abandon()
        return late > _RESERVE_SECONDS or all(each.done.is_set() for each in self._members)


def _serve_metrics(place: Workplace, host: str, number: int) -> None:
    import ipaddress
    import socket

    from cortex.serve.access import Access
    from cortex.serve.metrics_port import serve_metrics
    from cortex.serve.ports import bind

    listener = bind(host, number, "port for metrics", backlog=socket.SOMAXCONN)
    host, number = listener.getsockname()[:2]
    access = Access({}, ipaddress.ip_address(host).is_loopback, ())
    serve_metrics(listener, "/metrics", access, lambda: place.ledger.text(place.metrics.snapshot()))
    logger.info("the port for metrics is %s:%d", f"[{host}]" if ":" in host else host, number)

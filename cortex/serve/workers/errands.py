"""A worker's calls on the keeper, which is in the supervisor: both ends of them."""

import itertools
import threading
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import TYPE_CHECKING, Any

from cortex.lib.errors import HTTPError, StartError, Unavailable
from cortex.lib.log import logger
from cortex.serve.workers.link import Done, Errand, Link, Message, NewPlans
from cortex.serve.workers.switchboard import ERRANDS, Switchboard

if TYPE_CHECKING:
    from cortex.models.controller import ControllerPool, Member

# Those that a caller waits for. The others may wait for storage or TF Serving.
_HURRIED = {"status": 5.0, "decide": 120.0}


class RemoteSteward:
    """In a worker. It has each method of a `Steward`."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._follow: Callable[[Any], None] | None = None
        self._numbers = itertools.count()
        self._waiting: dict[int, futures.Future[Done]] = {}  # each use is one step

    def connect(self, follow: Callable[[Any], None]) -> Any:
        self._follow = follow
        return self

    def receive(self, message: NewPlans | Done) -> None:
        """In the order sent, so a call's plans have been followed by the time that it returns."""
        if isinstance(message, NewPlans):
            assert self._follow is not None
            self._follow(message.plans)
        elif waiting := self._waiting.pop(message.number, None):
            waiting.set_result(message)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: object) -> Any:
        number, done = next(self._numbers), futures.Future[Done]()
        self._waiting[number] = done
        self._send(Errand(number, method, arguments))
        try:
            result = done.result(_HURRIED.get(method))
        except futures.TimeoutError:
            raise Unavailable("the supervisor did not answer") from None
        if result.refusal:
            raise HTTPError(*result.refusal)
        if result.failure:
            raise result.failure
        return result.value


class Errands:
    """In the supervisor. Nothing here waits, so its main thread may call any of it."""

    def __init__(self, switchboard: Switchboard) -> None:
        self._switchboard = switchboard
        self._lock = threading.Lock()  # guards the two below
        self._stewardship: ControllerPool | None = None  # an API with no model needs none
        self._members: dict[int, Member] = {}  # by process id

    def run(self, pid: int, generation: int, link: Link, errand: Errand) -> None:
        if errand.method in ERRANDS:
            change = partial(getattr(self._switchboard, errand.method), pid, link)
            _in_a_thread(lambda: link.send(_done(errand, change)))
            return
        with self._lock:
            if self._stewardship is None:
                from cortex.models import controller as stewardship

                self._stewardship = stewardship.ControllerPool()
            if pid not in self._members:
                self._members[pid] = self._stewardship.member(
                    lambda plans: link.send(NewPlans(plans)), generation
                )
            method = getattr(self._members[pid], errand.method)
        _in_a_thread(lambda: link.send(_done(errand, method)))

    def excuse(self, pid: int) -> None:
        if member := self._members.get(pid):
            member.excuse()

    def leave(self, pid: int, crash: str | None) -> None:
        self._switchboard.leave(pid)
        with self._lock:
            member = self._members.pop(pid, None)
        if member:
            member.leave(crash)

    def tidy(self, generations: set[Any]) -> None:
        if self._stewardship:
            _in_a_thread(partial(self._stewardship.tidy, generations))

    def metrics(self) -> Any:
        return self._stewardship.metrics() if self._stewardship else {}

    def close(self) -> None:
        if self._stewardship:
            self._stewardship.close()


def _done(errand: Errand, method: Callable[..., Any]) -> Done:
    try:
        return Done(errand.number, method(*errand.arguments))
    except HTTPError as error:
        return Done(errand.number, refusal=(error.status, error.message))
    except StartError as error:
        return Done(errand.number, failure=error)
    except Exception as error:
        logger.error("the keeper of the models failed", exc_info=error)
        return Done(errand.number, failure=StartError(f"the supervisor failed: {error!a}"))


def _in_a_thread(work: Callable[[], object]) -> None:
    threading.Thread(target=work, name="cortex-errand", daemon=True).start()

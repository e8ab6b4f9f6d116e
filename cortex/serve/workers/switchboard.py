"""What an administrator changes through one worker, carried to all: both ends of it."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from cortex.compat.tf_serving import with_model_list
from cortex.lib.errors import HTTPError, InputError, ServerFault, SpecError, UnknownModel
from cortex.lib.log import logger
from cortex.lib.wording import quote
from cortex.serve.workers.link import Link, Switch

if TYPE_CHECKING:
    from cortex.core.api import Api

Refusal = tuple[int, str] | None
ERRANDS = ("subscribe", "switch", "switched", "reconfigure")


class Switchboard:
    """In the supervisor. Its ERRANDS wait, each on a thread of its own, and raise HTTPError."""

    def __init__(self, reconfigure: Callable[[bytes], Future[None]]) -> None:
        self._reconfigure = reconfigure
        self._numbers = itertools.count()
        self._links: dict[int, Link] = {}  # by process. Each use of these two is one step
        self._waiting: dict[tuple[int, int], Future[Refusal]] = {}  # by process and number
        self._changing = threading.Lock()  # one change at a time; guards the one below
        self._standing: dict[str, bool] = {}

    def subscribe(self, pid: int, link: Link) -> None:
        """A new worker is brought to where the others are."""
        with self._changing:
            self._links[pid] = link
            for name, is_on in self._standing.items():
                self._tell([pid], name, is_on, anew=False)

    def switch(self, pid: int, link: Link, name: str, is_on: bool) -> None:
        with self._changing:
            refusal = self._tell(list(self._links), name, is_on, anew=True)
            if refusal is not None:
                raise HTTPError(*refusal)
            self._standing[name] = is_on
        logger.info("%s has been %s", quote(name), "loaded" if is_on else "unloaded")

    def switched(self, pid: int, link: Link, number: int, refusal: Refusal) -> None:
        if done := self._waiting.pop((pid, number), None):
            done.set_result(refusal)

    def reconfigure(self, pid: int, link: Link, model_list: bytes) -> None:
        self._reconfigure(model_list).result()

    def leave(self, pid: int) -> None:
        self._links.pop(pid, None)
        for key in [key for key in self._waiting.copy() if key[0] == pid]:
            if done := self._waiting.pop(key, None):
                done.set_result(None)

    def _tell(self, pids: list[int], name: str, is_on: bool, *, anew: bool) -> Refusal:
        number, answers = next(self._numbers), []
        for pid in pids:
            answers.append(self._waiting.setdefault((pid, number), Future()))
            if link := self._links.get(pid):
                link.send(Switch(number, name, is_on, anew))
            else:
                self.leave(pid)
        return next(filter(None, [each.result() for each in answers]), None)


class RemoteAdmin:
    """In a worker: its API's `Admin`. `supervisor` has the ERRANDS."""

    def __init__(self, api: "Api", supervisor: Any) -> None:
        self._api = api
        self._supervisor = supervisor

    def switch(self, name: str, is_on: bool) -> None:
        try:
            self._supervisor.switch(name, is_on)
        except HTTPError as error:
            raise UnknownModel(error.message) if error.status == 404 else error from None

    def reconfigure(self, model_list: bytes) -> None:
        try:
            with_model_list(self._api.spec, model_list)
        except SpecError as error:
            raise InputError(str(error)) from None
        self._supervisor.reconfigure(model_list)

    def obey(self, order: Switch) -> None:
        threading.Thread(
            target=self._obey, args=(order,), name="cortex-switch", daemon=True
        ).start()

    def _obey(self, order: Switch) -> None:
        directory, refusal = self._api.directory, None
        try:
            if order.is_on:
                directory.load(order.name, order.anew)
            else:
                directory.unload(order.name)
        except BaseException as error:
            if not isinstance(error, HTTPError) or error.status >= 500:
                logger.error("%s could not be changed: %s", quote(order.name), error)
            known = error if isinstance(error, HTTPError) else ServerFault("see the server's log")
            refusal = known.status, known.message
        self._supervisor.switched(order.number, refusal)

"""The supervisor's side of the lifecycle: a keeper for each generation of workers."""

import os
import threading
from collections import Counter
from collections.abc import Hashable
from typing import TYPE_CHECKING

from cortex.lib.errors import StartError
from cortex.lib.lifecycle.figures import figures
from cortex.lib.lifecycle.keeper import Keeper
from cortex.lib.lifecycle.protocol import Baseline, Export, Follow, Terms
from cortex.lib.lifecycle.verdict import Score
from cortex.lib.metrics.samples import Snapshot
from cortex.lib.model.edition import Edition
from cortex.lib.wording import discreet

if TYPE_CHECKING:
    from cortex.lib.client.tensorflow.registration import Registrar


class Stewardship:
    """For any thread. A process with no supervisor has one of its own."""

    def __init__(self) -> None:
        self._events: Counter[tuple[str, str]] = Counter()
        self._lock = threading.Lock()  # guards the three below
        self._keepers: dict[tuple[Hashable, Terms], Keeper] = {}  # the oldest first
        self._registrars: dict[str, Registrar] = {}  # by address
        self._departed: list[Member] = []

    def member(self, follow: Follow, generation: Hashable = 0) -> "Member":
        return Member(self, follow, generation)

    def keeper(self, generation: Hashable, terms: Terms) -> Keeper:
        key = generation, terms.identity()
        with self._lock:
            if key not in self._keepers:
                os.environ.update(terms.variables)
                served = [keeper for keeper in self._keepers.values() if keeper.has_served]
                inherited = served[-1].records() if served else {}
                self._keepers[key] = Keeper(terms, self._events, inherited)
            return self._keepers[key]

    def registrar(self, export: Export) -> "Registrar":
        from cortex.lib.client.tensorflow.registration import Registrar  # it needs gRPC

        with self._lock:
            if export.server.address not in self._registrars:
                self._registrars[export.server.address] = Registrar(export)
            return self._registrars[export.server.address]

    def departed(self, member: "Member") -> None:
        with self._lock:
            self._departed.append(member)

    def tidy(self, generations: set[Hashable]) -> None:
        """Lets go of what only workers that have ended needed. `generations` still have a use.

        Not while a worker loads, which is likely to need the same.
        """
        with self._lock:
            departed, self._departed = self._departed, []
            registrars = list(self._registrars.values())
            has_heir = any(keeper.is_serving() for keeper in self._keepers.values())
            ended = [
                self._keepers.pop(key)
                for key, keeper in list(self._keepers.items())
                if keeper.is_deserted() and has_heir and key[0] not in generations
            ]
        for keeper in ended:
            keeper.poller.close(tidy=True)
        for registrar in registrars:
            registrar.forget(departed)

    def metrics(self) -> Snapshot:
        with self._lock:
            keepers = list(self._keepers.values())
        serving = [keeper for keeper in keepers if keeper.is_serving()] or keepers[:1]
        return figures(serving[-1], self._events) if serving else {}

    def close(self) -> None:
        with self._lock:
            keepers = list(self._keepers.values())
        for keeper in keepers:
            keeper.poller.close(tidy=False)
            keeper.finish_saving()


class Member:
    """One worker's `Steward`."""

    def __init__(self, stewardship: Stewardship, follow: Follow, generation: Hashable) -> None:
        self._stewardship = stewardship
        self._follow = follow
        self._generation = generation
        self._keeper: Keeper | None = None
        # A worker may end during a call of its own, which therefore looks at these afterwards.
        self._is_excused = self._has_left = False

    def join(self, terms: Terms) -> None:
        self._keeper = keeper = self._stewardship.keeper(self._generation, terms)
        try:
            keeper.join(self._follow)
        finally:
            if self._has_left:
                keeper.leave(self._follow, None)

    def ready(self) -> None:
        self._joined().ready(self._follow)
        if self._is_excused:
            self._joined().excuse(self._follow)

    def excuse(self) -> None:
        self._is_excused = True
        if self._keeper:
            self._keeper.excuse(self._follow)

    def leave(self, crash: str | None) -> None:
        self._is_excused = self._has_left = True
        if self._keeper:
            self._keeper.leave(self._follow, crash)
        self._stewardship.departed(self)

    def trying(self, edition: Edition) -> None:
        self._joined().trying(self._follow, edition)

    def report(self, edition: Edition, problem: StartError | None) -> bool:
        return self._joined().report(self._follow, edition, problem)

    def waive(self, edition: Edition) -> None:
        self._joined().waive(self._follow, edition)

    def before(self, edition: Edition) -> Edition | None:
        with self._joined().tracks() as tracks:
            offered = tracks[edition.model].offered
        return next((each for each in reversed(offered) if each.number < edition.number), None)

    def baselines(self) -> dict[Edition, Baseline]:
        with self._joined().tracks() as tracks:
            latest = [each for track in tracks.values() for each in track.plan.serving[-1:]]
            return {x: found for x in latest if (found := tracks[x.model].baseline(x))}

    def baseline(self, edition: Edition) -> Baseline | None:
        with self._joined().tracks() as tracks:
            track = tracks.get(edition.model)
            return track.baseline(edition) if track else None

    def why_signature_may_change(self, edition: Edition) -> str | None:
        with self._joined().tracks() as tracks:
            track = tracks.get(edition.model)
            return track.why_signature_may_change(edition) if track else None

    def score(self, edition: Edition, score: Score, can_compare: bool) -> None:
        self._joined().score(edition, score, can_compare)

    def status(self, for_callers: bool) -> list[dict[str, object]]:
        keeper = self._joined()
        errors = {name: discreet(error) for name, error in keeper.poller.errors.items()}
        with keeper.tracks() as tracks:
            return [
                track.status(for_callers=for_callers)
                | {"error": errors.get(name) or errors.get(None)}
                for name, track in tracks.items()
            ]

    def decide(self, model: str, promote: bool) -> dict[str, object]:
        return self._joined().decide(model, promote)

    def refresh(self) -> None:
        self._joined().poller.poll(is_settled=True)

    def register(self, export: Export) -> int:
        try:
            return self._stewardship.registrar(export).register(self, export)
        finally:
            if self._has_left:
                self._stewardship.departed(self)

    def unregister(self, export: Export) -> None:
        self._stewardship.registrar(export).unregister(self, export)

    def renew(self, export: Export, number: int, timeout: float) -> None:
        self._stewardship.registrar(export).renew(export.name, number, timeout)

    def _joined(self) -> Keeper:
        assert self._keeper is not None
        return self._keeper

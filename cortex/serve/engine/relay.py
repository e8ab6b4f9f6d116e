"""For a transport whose threads wait: takes a request past the door to the crew, and back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from queue import Empty, SimpleQueue
from time import monotonic

from msgspec import Struct

from cortex.lib.errors import HTTPError, TimedOut, TooSlow
from cortex.serve.answering import Answer, Answering
from cortex.serve.engine.contract import Caller, Parts
from cortex.serve.head import Head
from cortex.serve.protocols.http import HttpRequest, Reply, body_too_large


class Visit(Struct, eq=False):
    """A `Caller`. Whoever claims its ticket puts the one answer."""

    parts: Parts
    answering: Answering
    head: Head
    interrupt: Callable[[], object]  # ends the wait for a body
    answers: SimpleQueue[Answer]
    http: HttpRequest | None = None

    def serve(self) -> bool:
        http, self.http = self.http, None
        assert http is not None
        http.taken = monotonic()
        if (answer := self.answering.begin(http, self._deliver)) is not None:
            self.answering.conclude(answer)
            self._deliver(answer)
        return answer is None

    def abandon(self, error: HTTPError) -> None:
        ticket = self.head.ticket
        assert ticket is not None
        ticket.failure, ticket.gone = error, True  # a stream sends it itself
        if ticket.claim():
            if self.parts.crew.withdraw(self.serve):
                self.http = None
            self.answers.put(Answer(self.head, self.parts.door.refuse(self.head, error)))
            if self.head.received is None:
                self.interrupt()

    def wait(self) -> Answer:
        deadline = self.head.deadline
        try:
            return self.answers.get(timeout=deadline and max(deadline - monotonic(), 0))
        except Empty:
            self.abandon(TimedOut())
            return self.answers.get()

    def _deliver(self, answer: Answer) -> None:
        if not answer.is_late:
            self.answers.put(answer)


class Relay:
    def __init__(self, parts: Parts, answering: Answering) -> None:
        self.door, self.limits, self.explain = parts.door, parts.spec.limits, answering.explain
        self._parts = parts
        self._answering = answering
        self._visits: set[Visit] = set()  # each use is one step under the GIL

    @contextmanager
    def exchange(
        self,
        head: Head,
        read: Callable[[Visit], HttpRequest],
        interrupt: Callable[[], object],
    ) -> Iterator[Answer]:
        """It holds its ticket inside. `read`, which raises HTTPError, comes after admission."""
        if (refused := self.door.receive(head)) is not None:
            assert isinstance(refused, Reply)
            yield Answer(head, refused)
            return
        assert head.ticket is not None
        visit = Visit(self._parts, self._answering, head, interrupt, SimpleQueue())
        self._visits.add(visit)
        try:
            try:
                visit.http = read(visit)
                head.received = monotonic()
                if (size := len(visit.http.data)) > self.limits.max_body_size:
                    raise body_too_large(self.limits.max_body_size)
                self._parts.admission.grow(head.ticket, size)
                self._parts.crew.run(visit.serve)
            except HTTPError as error:
                visit.abandon(error)
            if (answer := visit.wait()).stream is None:
                yield answer
            else:
                with closing(answer.stream):
                    yield answer
        finally:
            self._parts.admission.release(head.ticket)
            self._visits.discard(visit)

    def callers(self) -> Sequence[Caller]:
        return list(self._visits.copy())

    def check(self, now: float) -> None:
        for visit in self._visits.copy():
            if visit.head.received is None and now > visit.head.arrived + self.limits.read_timeout:
                visit.abandon(TooSlow("the request came too slowly (limits.read_timeout)"))

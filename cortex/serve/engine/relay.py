"""For the transports beside HTTP: takes a request past the door to the crew, and back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from queue import SimpleQueue
from time import monotonic

from msgspec import Struct

from cortex.lib.errors import HTTPError, TimedOut, TooSlow
from cortex.serve.answering import Answer, Answering
from cortex.serve.engine.contract import Caller, Parts
from cortex.serve.head import Head
from cortex.serve.protocols.http import HttpRequest, Reply, body_too_large

Deliver = Callable[[Answer], None]


class Visit(Struct, eq=False):
    """A `Caller`, for any thread. Whoever claims its ticket delivers the one answer."""

    relay: "Relay"
    head: Head
    deliver: Deliver
    interrupt: Callable[[], object] | None = None  # ends a thread's wait for the body
    http: HttpRequest | None = None
    is_answered: bool = False  # so a stream keeps its own time

    def proceed(self, http: HttpRequest) -> None:
        """Once the body has come."""
        parts, ticket, self.head.received = self.relay.parts, self.head.ticket, monotonic()
        assert ticket is not None
        try:
            if len(http.data) > parts.spec.limits.max_body_size:
                raise body_too_large(parts.spec.limits.max_body_size)
            parts.admission.enqueue(ticket, len(http.data))
        except HTTPError as error:
            self.abandon(error)
        else:
            self.http = http
            parts.crew.run(self._serve)

    def abandon(self, error: HTTPError) -> None:
        parts, ticket = self.relay.parts, self.head.ticket
        assert ticket is not None
        ticket.failure, ticket.gone = error, True  # a stream sends it itself
        if ticket.claim():
            if parts.crew.withdraw(self._serve):
                self.http = None
            self.deliver(Answer(self.head, parts.door.refuse(self.head, error)))
            if self.interrupt and self.head.received is None:
                self.interrupt()

    def end(self) -> None:
        assert self.head.ticket is not None
        self.relay.parts.admission.release(self.head.ticket)
        self.relay.visits.discard(self)

    def _serve(self) -> bool:
        http, self.http, answering = self.http, None, self.relay.answering
        assert http is not None
        http.taken = monotonic()
        if (answer := answering.begin(http, self._answered)) is not None:
            answering.conclude(answer)
            self._answered(answer)
        return answer is None

    def _answered(self, answer: Answer) -> None:
        if not answer.is_late:
            self.is_answered = True
            self.deliver(answer)


class Relay:
    def __init__(self, parts: Parts, answering: Answering) -> None:
        self.door, self.limits, self.explain = parts.door, parts.spec.limits, answering.explain
        self.parts = parts
        self.answering = answering
        self.visits: set[Visit] = set()  # each use is one step under the GIL

    def admit(self, head: Head, deliver: Deliver) -> Visit | None:
        """None if the door's own answer has been delivered. A visit is to be ended."""
        if (reply := self.door.receive(head)) is not None:
            assert isinstance(reply, Reply)
            deliver(Answer(head, reply))
            return None
        self.visits.add(visit := Visit(self, head, deliver))
        return visit

    @contextmanager
    def exchange(
        self, head: Head, read: Callable[[Visit], HttpRequest], interrupt: Callable[[], object]
    ) -> Iterator[Answer]:
        """For a thread that waits. `read`, which raises HTTPError, comes after admission."""
        answers: SimpleQueue[Answer] = SimpleQueue()
        if (visit := self.admit(head, answers.put)) is None:
            yield answers.get()
            return
        try:
            try:
                visit.interrupt = interrupt
                visit.proceed(read(visit))
            except HTTPError as error:
                visit.interrupt = None
                visit.abandon(error)
            answer = answers.get()
            with closing(answer.stream) if answer.stream else nullcontext():
                yield answer
        finally:
            visit.end()

    def callers(self) -> Sequence[Caller]:
        return list(self.visits.copy())

    def check(self, now: float) -> None:
        for visit in self.visits.copy():
            head = visit.head
            if head.received is None and head.ticket and head.ticket.failure:
                visit.abandon(head.ticket.failure)
            elif head.received is None and now > head.arrived + self.limits.read_timeout:
                visit.abandon(TooSlow("the request came too slowly (limits.read_timeout)"))
            elif head.deadline and now > head.deadline and not visit.is_answered:
                visit.abandon(TimedOut())

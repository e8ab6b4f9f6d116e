"""Which worker to start next, and when. Pure, so that a table of cases can test it."""

import enum
from collections.abc import Sequence

from msgspec import Struct

# A worker that has served for this long did not end because of the fault that ended the last.
STABLE_SECONDS = 10.0
MAX_RESTARTS = 5
_LONGEST_PAUSE = 60.0


class State(enum.Enum):
    LOADING = enum.auto()
    LOADED = enum.auto()  # the first workers wait for one another
    SERVING = enum.auto()
    LEAVING = enum.auto()


class Standing(Struct):
    """One worker's. Its seat is its number, and passes to the worker that replaces it."""

    seat: int
    generation: int
    since: float  # in this state
    state: State = State.LOADING
    retiring: str | None = None  # why


class Seat(Struct):
    failures: int = 0
    not_before: float = 0.0


def most_processes(seats: int) -> int:
    return 2 * seats + 4


def pause_after(failures: int) -> float:
    return 0.0 if failures <= 1 else min(2.0 ** min(failures - 3, 10), _LONGEST_PAUSE)


def next_seat(
    seats: Sequence[Seat], workers: Sequence[Standing], generation: int, now: float, patience: float
) -> int | None:
    """Empty seats come first. Working ones change hands one at a time, which bounds the memory.

    A worker that is still finishing its requests after `patience` no longer holds that up.
    """
    room = most_processes(len(seats)) - len(workers)
    due = [index for index, seat in enumerate(seats) if now >= seat.not_before]
    taken = {each.seat for each in workers if each.state is not State.LEAVING}
    if room > 0 and (empty := [index for index in due if index not in taken]):
        return empty[0]
    others = [each for each in workers if each.state is not State.SERVING]
    if room <= 1 or any(x.state is not State.LEAVING or now < x.since + patience for x in others):
        return None
    serving = sorted((x for x in workers if x.state is State.SERVING), key=lambda x: x.since)
    stale = (x.seat for x in serving if x.retiring or x.generation != generation)
    return next((index for index in stale if index in due), None)

"""Which batches are done. Each leaves an empty file, whose name says how it went."""

import itertools
import re
import threading
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import astuple

from cortex.jobs.state.folder import Folder

_SHARD = 1000  # batches in a folder, which is one page of an S3 listing
_NAME = re.compile(r"[0-9]+(-[0-9]+){4}")


class Mark(Struct, frozen=True, order=True):
    index: int
    round: int
    microseconds: int
    rows: int
    failed: int


class Counts(Struct, frozen=True):
    batches: int = 0
    failed_batches: int = 0
    rows: int = 0
    failed_rows: int = 0
    microseconds: int = 0  # of the batches that succeeded

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class Tally:
    """As one round sees it: a batch that failed in an earlier round is not done. For any thread."""

    def __init__(self, folder: Folder, round: int) -> None:
        self._folder, self._round = folder, round
        self._lock = threading.Lock()  # guards the two below
        self._whole_shards, self._in_them = 0, Counts()

    def add(self, mark: Mark) -> None:
        name = "-".join(map(str, astuple(mark)))
        (self._folder / (mark.index // _SHARD)).put(name, b"")

    def is_done(self, mark: Mark | None) -> bool:
        return mark is not None and (not mark.failed or mark.round == self._round)

    def around(self, index: int) -> tuple[range, dict[int, Mark]]:
        """Some batches, that one among them, and the latest mark of each that has any."""
        shard = index // _SHARD
        names = filter(_NAME.fullmatch, (self._folder / shard).names())
        marks = sorted(Mark(*map(int, name.split("-"))) for name in names)
        return range(shard * _SHARD, (shard + 1) * _SHARD), {each.index: each for each in marks}

    def marks(self) -> Iterator[Mark]:
        for shard in itertools.count():
            if not (marks := self.around(shard * _SHARD)[1]):
                return
            yield from marks.values()

    def count(self) -> Counts:
        """It lists only the folders that can still change."""
        with self._lock:
            total = self._in_them
            for shard in itertools.count(self._whole_shards):
                if not (marks := self.around(shard * _SHARD)[1]):
                    break
                total += _counted(list(filter(self.is_done, marks.values())))
                if total.batches == (shard + 1) * _SHARD:
                    self._whole_shards, self._in_them = shard + 1, total
            return total


def _counted(marks: list[Mark]) -> Counts:
    return Counts(
        len(marks),
        sum(each.failed > 0 for each in marks),
        sum(each.rows for each in marks),
        sum(each.failed for each in marks),
        sum(each.microseconds for each in marks if not each.failed),
    )

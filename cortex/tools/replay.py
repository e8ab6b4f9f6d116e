"""Runs the lines of captures again, and sums up how the replies differ."""

import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import BinaryIO

from msgspec import Struct, field
from msgspec.structs import replace

from cortex.lib.errors import NotInStorage, ObjectChanged, SpecError
from cortex.lib.examples import MASKED, Example, ExampleResult, differences, each_example
from cortex.lib.log import escape, logger
from cortex.lib.storage import urls
from cortex.lib.storage.base import Entry, Storage
from cortex.lib.storage.local import translate_os_errors

MAX_SHOWN = 10  # changed requests, and changed fields
MAX_FIELDS = 1000  # that are counted apart
_PROGRESS_SECONDS = 5.0


class ReplayReport(Struct):
    requests: int = 0
    changed: int = 0
    failed: int = 0  # of those: they had succeeded
    unchecked: int = 0  # their lines have no reply
    masked: int = 0
    largest_difference: float = 0.0
    versions: set[str] = set()
    fields: Counter[str] = field(default_factory=Counter)  # requests in which each has changed
    first: list[str] = []

    def add(self, example: Example, heard: ExampleResult) -> None:
        self.requests += 1
        self.masked += MASKED.encode() in example.body
        self.versions |= {heard.version} if heard.version else set()
        fields: set[str] = set()
        for difference in differences(example, heard):
            if not fields and len(self.first) < MAX_SHOWN:
                self.first.append(f"{example.place}: {difference}")
            fields.add(difference.field(any_index=True))
            if difference.path != ("status",):
                self.largest_difference = max(self.largest_difference, difference.size or 0)
        self.changed += bool(fields)
        self.failed += heard.status >= 400 > (example.status or 200)
        self.unchecked += not (fields or example.has_response or example.status)
        self.fields.update(x for x in fields if x in self.fields or len(self.fields) < MAX_FIELDS)

    def as_json(self) -> dict[str, object]:
        facts = {name: getattr(self, name) for name in self.__struct_fields__}
        return facts | {
            "versions": sorted(self.versions),
            "fields": dict(self.fields.most_common()),
        }

    def as_text(self) -> str:
        against = f" against version {', '.join(sorted(self.versions))}" if self.versions else ""
        lines = [f"{self.changed:,} of {self.requests:,} replies changed{against}"]
        notes = (
            (self.failed, "of them now fail"),
            (self.unchecked, "have no reply to compare with"),
            (self.masked, f"were sent with {MASKED} in place of a field"),
        )
        lines += [f"{count:,} {note}" for count, note in notes if count]
        if self.largest_difference:
            lines.append(f"the largest difference between numbers: {self.largest_difference:.6g}")
        if self.changed:
            lines += ["", "changed in", *self._table(), "", "the first", *self._indented()]
        return "\n".join(map(escape, lines))

    def _table(self) -> list[str]:
        return [f"{count:>8,}  {name}" for name, count in self.fields.most_common(MAX_SHOWN)]

    def _indented(self) -> list[str]:
        return [f"  {line}" for line in self.first]


def replay(
    storage: Storage,
    files: Sequence[Entry],
    rehearse: Callable[[Example], ExampleResult],
    tolerance: float | None,
) -> ReplayReport:
    """One at a time, and in order. Raises StartError."""
    from tqdm import tqdm

    report, total, done = ReplayReport(), sum(each.size for each in files), 0
    say_at = monotonic() + _PROGRESS_SECONDS
    is_quiet = not sys.stderr.isatty()
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=is_quiet) as bar:
        for entry in files:
            folder = None if urls.is_remote(entry.url) else Path(entry.url).parent
            with _opened(storage, entry) as file:
                for example in each_example(file, entry.name, folder) if file else ():
                    if tolerance is not None:
                        example = replace(example, tolerance=tolerance)
                    report.add(example, rehearse(example))
                    assert file is not None
                    position = min(done + file.tell(), total)
                    bar.update(position - bar.n)
                    if is_quiet and monotonic() >= say_at:
                        say_at = monotonic() + _PROGRESS_SECONDS
                        logger.info("replayed %d (%d%%)", report.requests, 100 * position // total)
            done += entry.size
    if not report.requests:
        raise SpecError(f"{files[0].url} holds no requests")
    logger.info("replayed %d (100%%)", report.requests)
    return report


@contextmanager
def _opened(storage: Storage, entry: Entry) -> Iterator[BinaryIO | None]:
    """None if a server has swept it away meanwhile."""
    is_remote = urls.is_remote(entry.url)
    with translate_os_errors(entry.url), tempfile.TemporaryFile() as copy:
        try:
            if is_remote:
                _fetch(storage, entry.url, copy)
            file = copy if is_remote else open(entry.url, "rb")  # noqa: SIM115
        except (NotInStorage, FileNotFoundError):
            logger.warning("%s has gone, and is left out", entry.url)
            yield None
            return
        with file:
            yield file


def _fetch(storage: Storage, url: str, copy: BinaryIO, tries: int = 3) -> None:
    """A server may still be adding to it."""
    try:
        entry = storage.stat(url)
        copy.writelines(storage.read(entry, 0, entry.size))
    except ObjectChanged:
        if tries == 1:
            raise
        copy.truncate(copy.seek(0))
        _fetch(storage, url, copy, tries - 1)
    copy.seek(0)

"""Keeps each model's most recent rows, from all of a server's processes."""

import threading
from collections.abc import Iterable
from operator import itemgetter

from msgspec import Struct

from cortex.lib.drift.report import DriftReport, Profile, compare, count_bins

WINDOW_ROWS = 500
MAX_MODELS = 100  # of one API. The one that has gone longest without a request is forgotten

# When its request came, on the clock of time.monotonic, and its bin in each column.
TimedRow = tuple[float, bytes]


class NewRows(Struct, frozen=True):
    """Holds the rows that one process has had for one model since it last reported."""

    profile: Profile
    rows: list[TimedRow]


class DriftWindows:
    """Holds a window for each of one API's models. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards the windows, of which the last had rows last
        self._windows: dict[str, NewRows] = {}

    def add(self, updates: Iterable[NewRows]) -> None:
        """Add rows. A window starts afresh with another version or another reference."""
        with self._lock:
            for new in updates:
                profile, rows = new.profile, new.rows
                if not profile.file:  # The version that serves now has no reference.
                    self._windows.pop(profile.model, None)
                    continue
                if (old := self._windows.get(profile.model)) and _are_alike(old.profile, profile):
                    rows = sorted([*old.rows, *rows], key=itemgetter(0))
                if new.rows:
                    self._windows.pop(profile.model, None)
                self._windows[profile.model] = NewRows(profile, rows[-WINDOW_ROWS:])
            for model in list(self._windows)[:-MAX_MODELS]:
                del self._windows[model]

    def reports(self) -> list[DriftReport]:
        """Return the report of each model that has a reference."""
        with self._lock:
            windows = list(self._windows.values())
        return [
            compare(
                x.profile, count_bins(x.profile, [y for _, y in x.rows]), len(x.rows), "requests"
            )
            for x in windows
        ]


def _are_alike(one: Profile, other: Profile) -> bool:
    """Tell whether rows that were put in one profile's bins fit the other's."""
    bins = [[(x.name, len(x.counts)) for x in each.columns] for each in (one, other)]
    return (one.version, one.digest, bins[0]) == (other.version, other.digest, bins[1])

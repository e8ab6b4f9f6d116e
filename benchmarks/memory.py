"""The memory of a server's processes, taken together."""

import re
from collections import defaultdict
from pathlib import Path

from benchmarks.processes import family, figure

_MAPPING = re.compile(
    r"^\S+-\S+ \S+ (\S+ \S+ \d+).*?^Rss: +(\d+).*?^Anonymous: +(\d+)", re.MULTILINE | re.DOTALL
)


def resident_mib(pid):
    """What is resident now, with each page counted once.

    Plain PSS would favour Cortex Serve, whose libraries this process has loaded too. So only
    anonymous pages are counted by PSS, and a mapped file by the process that has most of it.
    """
    anonymous, mapped = 0, defaultdict(int)
    for member in family(pid):
        anonymous += figure(member, "Pss_Anon", "smaps_rollup")
        for place, resident, own in _MAPPING.findall(Path(f"/proc/{member}/smaps").read_text()):
            mapped[place] = max(mapped[place], int(resident) - int(own))
    return (anonymous + sum(mapped.values())) / 1024


def peak_mib(pid):
    """The sum of each process's highest resident size, which is good only for differences."""
    return sum(figure(member, "VmHWM") for member in family(pid)) / 1024


def forget_peak(pid):
    for member in family(pid):
        Path(f"/proc/{member}/clear_refs").write_text("5")

"""The core that servers run on, and the one that their callers do."""

import os
from contextlib import contextmanager

_USABLE = sorted(os.sched_getaffinity(0))
SERVER, CALLERS = _USABLE[0], _USABLE[-1]


@contextmanager
def on(core):
    """Moves this thread, and so whatever it starts meanwhile."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)

"""Gets this machine and process ready to put servers under load."""

import compileall
import os
import shutil
import signal
import sys
from pathlib import Path

import cortex
from benchmarks import cores


def check():
    if not shutil.which("wrk") or cores.SERVER == cores.CALLERS:
        sys.exit("the benchmark needs two cores and wrk (apt-get install wrk)")


def prepare():
    """Compile the package, as an install does, and move to the callers' core."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended
    compileall.compile_dir(Path(cortex.__file__).parent, quiet=1)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or some servers may compile at each launch
    os.sched_setaffinity(0, {cores.CALLERS})

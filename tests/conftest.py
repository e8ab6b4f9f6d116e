import os

from tests.support.fixtures import *  # noqa: F403

# Or OpenBLAS's idle threads spin for a tenth of a second in each server that imports NumPy.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

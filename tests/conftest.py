import os

import pytest

from tests.support.fixtures import *  # noqa: F403

# Or OpenBLAS's idle threads spin for a tenth of a second in each server that imports NumPy.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")


@pytest.fixture(autouse=True)
def own_folders(tmp_path_factory, monkeypatch):
    """For `cortex.load`, and any command that is not told where its cache and state are."""
    for name in ("XDG_CACHE_HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, str(tmp_path_factory.getbasetemp() / name.lower()))

"""Gives every test the shared fixtures, and a cache and state of its own."""

import pytest

from tests.support.fixtures import *  # noqa: F403


@pytest.fixture(autouse=True)
def own_folders(tmp_path_factory, monkeypatch):
    """Keep the default cache and state folders out of the real home folder."""
    for name in ("XDG_CACHE_HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, str(tmp_path_factory.getbasetemp() / name.lower()))

"""Starts Chromium, from PATH or as Playwright has installed it."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.process import TIMEOUT

# It is to look up no name, and so can reach nothing but the server under test.
_FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]
expect.set_options(timeout=TIMEOUT * 1000 / 2)


@contextmanager
def chromium():
    """Yield a browser, or None if Chromium is not installed."""
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or playwright.chromium.executable_path
        if not os.path.exists(path):
            yield None
            return
        with playwright.chromium.launch(executable_path=path, args=_FLAGS) as browser:
            yield browser

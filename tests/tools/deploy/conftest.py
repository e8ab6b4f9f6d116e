import subprocess

import pytest

from tests.support.process import TIMEOUT
from tests.support.server import CORTEX


@pytest.fixture
def cortex(tmp_path, monkeypatch):
    """Runs a command to its end. What it printed is in `stdout`, and its log in `stderr`."""
    monkeypatch.setenv("CORTEX_CACHE_DIR", str(tmp_path / "own-cache"))

    def cortex(*arguments, status=0, **options):
        command = list(map(str, [CORTEX, *arguments]))
        options.setdefault("cwd", tmp_path)
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr or status
        return done

    return cortex

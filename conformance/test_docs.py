"""Runs each page's commands in order, in a copy of the clone, on the ports that it names."""

import re
import shutil
import time

import pytest

from conformance.manual.reading import commands
from conformance.manual.setups import SETUPS
from conformance.manual.shell import Shell
from tests.support.process import TIMEOUT
from tests.support.server import ROOT
from tests.test_docs import PAGES

ID = re.compile(r"[0-9a-f]{32}")
# Where the page tells its reader to wait for a line in the log.
WAITS = {"python send.py": "is a shadow"}


def words_for(bucket):
    """Maps the addresses that the pages make up to real ones."""
    return {
        "s3://my-bucket": bucket.url,
        "http://localhost:4318": "http://127.0.0.1:1",
    }


def begin_rollout(shell):
    """Gives the admin routes a version to decide on."""
    version = max(int(each.name) for each in (shell.folder / "models").glob("[0-9]*")) + 1
    assert shell.run(f"python train.py {version}")[0] == 0
    shell.server.expect(f"version {version} .* is a shadow")


def follow(shell, command, words):
    text = command.text
    for word, ours in words.items():
        text = text.replace(word, ours)
    if line := WAITS.get(text):
        shell.server.expect(line)
    if "/admin/" in text:
        begin_rollout(shell)
    status, output = shell.run(text)
    if not command.shown:
        assert status == 0, f"{text}\n{output}"
        return
    deadline = time.monotonic() + TIMEOUT / 8
    may_lag = text.startswith(("curl", "cortex replay"))  # a result, a version or a capture
    while not command.printed(output) and may_lag and time.monotonic() < deadline:
        _, output = shell.run(text)
    assert command.printed(output), f"{text}\n{output[:2000]}"
    words |= dict(zip(ID.findall(command.shown), ID.findall(output), strict=False))


@pytest.mark.parametrize("name", sorted(str(x.relative_to(ROOT)) for x in PAGES if commands(x)))
def test_commands_work_and_print_what_is_shown(name, source, tmp_path, bucket, statsd):
    clone = shutil.copytree(source, tmp_path / "clone", symlinks=True)
    variables = {
        "CORTEX_HOST": "127.0.0.1",
        "CORTEX_STATSD": statsd.address,
        "CORTEX_CACHE_DIR": str(tmp_path / "cache"),
        "CORTEX_STATE_DIR": str(tmp_path / "state"),
        "CORTEX_ADMIN_KEY": "key",
    }
    with Shell(clone, tmp_path / "tools", variables) as shell:
        if set_up := SETUPS.get(name):
            set_up(shell, bucket)
        words = words_for(bucket)
        for command in commands(ROOT / name):
            follow(shell, command, words)

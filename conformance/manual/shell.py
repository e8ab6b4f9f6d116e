"""A reader's terminal: each command sees the folder and the variables that the last one left."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from conformance.environments import program
from tests.support.models import write_files
from tests.support.process import Process
from tests.support.server import ROOT

# What these would do is run by test_images.py and test_kubernetes.py.
FAKES = {
    "docker": "#!/bin/sh\n",
    "kubectl": '#!/bin/sh\n[ "$1" != apply ] || grep "^kind: "\n',
    ".curlrc": "fail-with-body\nsilent\nshow-error\n",
}
# The environments that hold what ours does not.
INSTALLED = {
    ".[mlserver]": "mlserver-host",
    ".[transformers]": "transformers",
    "examples/images/requirements.txt": "transformers",
}
_SERVER = re.compile(r"cortex serve|make serve|gunicorn --|run\.sh")
_SECONDS = 600


class Shell(ExitStack):
    def __init__(self, folder, tools, variables):
        super().__init__()
        self.folder, self.server, self._tools = folder, None, write_files(tools, FAKES)
        for name in FAKES:
            (tools / name).chmod(0o755)
        self.variables = os.environ | variables | {"CURL_HOME": str(tools)}
        self.variables |= {"MAKEFLAGS": "", "ARGS": ""}  # those of `make conformance`
        self._use(Path(sys.executable).parent)
        self.callback(self._stop)

    def run(self, text):
        """Gives its status and its standard output. A server stays, until the next one."""
        text = text.replace("0.0.0.0", "127.0.0.1")
        if text.startswith("pip install"):
            return self._install(shlex.split(text)[2:])
        if _SERVER.search(text):
            return self._serve(text)
        text = re.sub("^make ", "make --dry-run ", text)
        state = self._tools / "state"
        done = subprocess.run(
            ["bash", "-aeo", "pipefail", "-c", f"{text} || exit\nenv -0 >{state}"],
            cwd=self.folder,
            env=self.variables,
            stdout=subprocess.PIPE,
            text=True,
            timeout=_SECONDS,
        )
        if done.returncode == 0:
            self.variables = dict(x.split("=", 1) for x in state.read_text().split("\0")[:-1])
            self.folder = Path(self.variables["PWD"])
        return done.returncode, done.stdout

    def _use(self, programs):
        self.variables["PATH"] = f"{self._tools}:{programs}:{os.environ['PATH']}"

    def _install(self, wanted):
        """The commands that follow show whether it is enough."""
        extras = re.findall(r"(?m)^(\w+) = \[", (ROOT / "pyproject.toml").read_text())
        assert all({*x[2:-1].split(",")} <= {*extras} for x in wanted if x.startswith(".["))
        assert wanted[0] != "-r" or (self.folder / wanted[1]).is_file()
        other = INSTALLED.get(wanted[-1])
        self._use(Path(program(other) if other else sys.executable).parent)
        return 0, ""

    def _serve(self, text):
        self._stop()
        if text.startswith("make "):  # or its install would be taken for a start that hangs
            subprocess.run([shutil.which("make"), ".venv/.core"], cwd=self.folder, check=True)
        self.server = Process(["bash", "-c", text], self.variables, cwd=self.folder)
        self.server.expect(r"serving \S+ at http|Booting worker")
        return 0, ""

    def _stop(self):
        if server := self.server:
            self.server = None
            with server:
                server.stop()

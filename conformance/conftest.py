import shutil
import subprocess
import sys

import pytest

from scripts.install import PIP, install_with_uv, run_uv
from tests.support.fixtures import *  # noqa: F403
from tests.support.server import ROOT


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A copy of the working tree, as a git repository of its own."""
    folder = tmp_path_factory.mktemp("source") / "cortex-serve"
    shutil.copytree(
        ROOT,
        folder,
        ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__"),
    )
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (
        ["init", "-q", "-b", "main"],
        ["add", "."],
        [*identity, "commit", "-qm", "test"],
    ):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def wheel(source, tmp_path_factory):
    """Built from the sdist, so that what either one lacks is missed."""
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "build", "--outdir", folder, source]
    if not run_uv([*build, "--installer=uv"], stdout=subprocess.DEVNULL):
        run(*build, stdout=subprocess.DEVNULL)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture
def install(tmp_path):
    """Installs into a new environment, and gives the start-up script that landed in it."""

    def install(package, *others):
        environment = tmp_path / "environment"
        python = environment / "bin/python"
        run(sys.executable, "-m", "venv", "--without-pip", environment)
        if install_with_uv(python, [package, *others]):
            # uv is for the dependencies. The package itself is laid down by pip, as a user's is.
            again = ["install", "--quiet", "--no-deps", "--force-reinstall", package]
            run(*PIP, "--python", python, *again)
        else:
            run(python, "-m", "ensurepip")
            run(python, "-m", "pip", "install", "--quiet", package, *others)
        (script,) = environment.glob("lib/*/site-packages/cortex/serve/run.sh")
        return script

    return install

"""Finds a program that builds images, and runs it."""

import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from cortex.lib.errors import StartError
from cortex.lib.log import logger

# OCI's own format has no place for a health check.
_COMMANDS = {
    "docker": ["build"],
    "podman": ["build", "--format=docker"],
    "buildah": ["build", "--format=docker", "--layers"],
}
_ANSWER_SECONDS = 20


def find_builder() -> str | None:
    """The first that works: docker's client is often there with no engine."""
    for name in filter(shutil.which, _COMMANDS):
        with suppress(OSError, subprocess.SubprocessError):
            subprocess.run([name, "info"], capture_output=True, timeout=_ANSWER_SECONDS, check=True)
            return name
        logger.info("`%s info` fails, so %s is passed over", name, name)
    return None


def build_command(builder: str, context: Path, tag: str) -> list[str]:
    return [builder, *_COMMANDS[builder], f"--tag={tag}", str(context)]


def build(builder: str, context: Path, tag: str) -> None:
    """Its output goes to standard error. Raises StartError."""
    if not shutil.which(builder):
        raise StartError(f"{builder} is not on PATH; the build context is in {context}")
    logger.info("building %s with %s", tag, builder)
    if status := subprocess.call(build_command(builder, context, tag), stdout=2):
        raise StartError(f"{builder} failed with status {status}; its output is above")

"""Runs a project's shell script and installs its requirements, in an environment of their own.

    installs/<hash>/        a virtual environment that also sees the server's packages
    installs/<hash>/done    an InstallRecord, which is written last
    installs/<hash>/in-use  see `cortex.lib.storage.locks`

The hash covers all that the result depends on, so an unchanged project installs nothing.
"""

import hashlib
import importlib
import os
import re
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

from cortex.config.predictor_spec import Dependencies
from cortex.lib.client.runtimes import RUNTIMES
from cortex.lib.errors import UserCodeError
from cortex.lib.log import logger
from cortex.lib.storage import stores
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.storage.locks import locked, mark_in_use

FORMAT_VERSION = 1
_MAX_TRACKED = 1000  # files that are hashed, and paths that an InstallRecord lists
# The server imports these after the project's packages are on the path, so both share one version.
_ALWAYS_SHARED = {"boto3", "datadog", "flask", "numpy", "orjson", "pysimdjson", "waitress"}


class InstallRecord(msgspec.Struct, frozen=True):
    """Marks an installation as finished."""

    format: int
    made: list[bytes]  # paths that the script made in the project; a fresh clone lacks them


def install_dependencies(project: Path, files: Dependencies, kind: str | None, cache: Path) -> None:
    """Install a project's dependencies unless that is done, and put them on the import path."""
    if (project / files.conda).is_file():
        logger.warning("%s is not installed; put those packages in the image", files.conda)
    script, requirements = (
        path if path.is_file() else None for path in (project / files.shell, project / files.pip)
    )
    if script is None and requirements is None:
        logger.info("nothing to install: there is no %s and no %s", files.shell, files.pip)
        return
    needs = server_needs(kind)
    with translate_os_errors(cache):
        venv = cache / "installs" / _install_hash(project, script, requirements, needs)
        with locked(venv.with_suffix(".lock"), "the project's dependencies"):
            if _is_done(venv):
                logger.info("the project's dependencies are unchanged; not installing them again")
            else:
                before = _paths_in(project) if script else set()
                _install(project, script, requirements, needs, venv)
                made = sorted(_paths_in(project) - before)[:_MAX_TRACKED] if script else []
                (venv / "done").write_bytes(
                    msgspec.json.encode(InstallRecord(FORMAT_VERSION, made))
                )
            mark_in_use(venv)  # until this process ends
    _activate(venv)


def _install_hash(project: Path, script: Path | None, requirements: Path | None, needs: str) -> str:
    digest = hashlib.sha256(os.fsencode(f"{sys.prefix} {sys.version} {needs}"))
    if script:  # it may write to the project's folder
        digest.update(os.fsencode(project) + b"\0" + script.read_bytes())
    for path in named_files(requirements, project) if requirements else ():
        with path.open("rb") as file:
            while chunk := file.read(1024**2):
                digest.update(chunk)
        digest.update(b"\0")
    return digest.hexdigest()[:32]


def named_files(requirements: Path, project: Path) -> Iterator[Path]:
    """Yield a requirements file, and the local lists, wheels and sources that it names."""
    found = [requirements]
    for path in found:
        yield path
        if path.suffix not in (".txt", ".in") and path != requirements:
            continue
        for line in path.read_text(errors="replace").splitlines():
            for word in line.partition("#")[0].replace("=", " ").split():
                name = word.removeprefix("-r").removeprefix("-c").partition("[")[0]
                for place in (os.path.join(path.parent, name), os.path.join(project, name)):
                    if os.path.isdir(place) and name.startswith((".", "/")):
                        named = sorted(_source_files(Path(place)))
                    else:
                        named = [Path(os.path.normpath(place))] if os.path.isfile(place) else []
                    found += [x for x in named if x not in found][: _MAX_TRACKED - len(found)]


def _source_files(package: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(package):
        inner[:] = [name for name in inner if name != "build" and not name.startswith(".")]
        yield from (Path(folder, name) for name in names if name.endswith((".py", ".toml", ".cfg")))


def _is_done(venv: Path) -> bool:
    """Tell whether an installation has finished, and all that its script made is still there."""
    with suppress(OSError, msgspec.DecodeError):
        record = msgspec.json.decode((venv / "done").read_bytes(), type=InstallRecord)
        return record.format == FORMAT_VERSION and all(map(os.path.lexists, record.made))
    return False


def _paths_in(project: Path) -> set[bytes]:
    paths = map(os.fsencode, islice(project.rglob("*"), stores.MAX_FILES))
    return {path for path in paths if b"/__pycache__" not in path and b"/.git/" not in path}


def _install(
    project: Path, script: Path | None, requirements: Path | None, needs: str, venv: Path
) -> None:
    shutil.rmtree(venv, ignore_errors=True)
    _run([sys.executable, "-m", "venv", str(venv)], "making an environment", project, os.environ)
    server_packages = sys.path[first_package_folder(sys.path) :]
    (_site_packages(venv) / "server.pth").write_text(
        "".join(f"{entry}\n" for entry in server_packages)
    )
    # One process has one NumPy, so the project's packages must suit the server too.
    (venv / "cortex-serve-needs.txt").write_text(needs)
    constraints = f"{(venv / 'cortex-serve-needs.txt').as_uri()} {os.getenv('PIP_CONSTRAINT', '')}"
    environ = {
        **os.environ,
        "PATH": _path_with(venv),
        "VIRTUAL_ENV": str(venv),
        "PIP_CONSTRAINT": constraints.strip(),
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_NO_INPUT": "1",
    }
    if script:
        copy, text = venv / script.name, script.read_bytes()
        copy.write_bytes(tidied := tidy_script(text))
        command = [shutil.which("bash") or "sh", "-e", str(script if tidied == text else copy)]
        _run(command, f"running {script.name}", project, environ)
    if requirements:
        command = [str(venv / "bin/python"), "-m", "pip", "install", "-r", str(requirements)]
        _run(command, f"installing {requirements.name}", project, environ)


def tidy_script(text: bytes) -> bytes:
    """Remove a script's byte order mark and carriage returns, which the shell takes for text."""
    return text.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


def _run(command: list[str], doing: str, project: Path, environ: Mapping[str, str]) -> None:
    """Run a command in the project, with its output on standard error."""
    logger.info("%s", doing)
    process = subprocess.Popen(
        command,
        cwd=project,
        env=environ,
        stdin=subprocess.DEVNULL,
        stdout=2,
        start_new_session=True,
    )
    try:
        status = process.wait()
    except KeyboardInterrupt:
        os.killpg(process.pid, signal.SIGTERM)
        raise
    if status:
        raise UserCodeError(
            f"{doing} failed with status {status}; its output is above. If pip names a constraint, "
            "that is a version which the server needs: raise the project's pin to it"
        )


def server_needs(kind: str | None) -> str:
    """Return the server's own requirements, as constraints for pip."""
    from importlib.metadata import requires  # slow to import

    runtimes = [RUNTIMES[kind]] if kind else RUNTIMES.values()
    shared = _ALWAYS_SHARED.union(*(each.shared_packages for each in runtimes))
    listed = requires("cortex-serve") or ()
    return "\n".join(line for line in listed if re.split(r"[^\w-]", line)[0] in shared)


def _site_packages(venv: Path) -> Path:
    paths = {"base": str(venv), "platbase": str(venv)}
    return Path(sysconfig.get_path("purelib", "posix_prefix", paths))


def _path_with(venv: Path) -> str:
    return os.pathsep.join([str(venv / "bin"), os.environ.get("PATH", os.defpath)])


def _activate(venv: Path) -> None:
    """Put an environment's packages after the standard library, and before the server's."""
    before = list(sys.path)
    site.addsitedir(str(_site_packages(venv)))
    added = [entry for entry in sys.path if entry not in before]
    first = first_package_folder(before)
    sys.path[:] = [*before[:first], *added, *before[first:]]
    importlib.invalidate_caches()
    os.environ["PATH"] = _path_with(venv)


def first_package_folder(path: Sequence[str]) -> int:
    """Return the index of the first site-packages folder on an import path.

    A project's folders never go before it, as the server goes on importing from the standard
    library.
    """
    names = map(os.path.basename, path)
    return next((at for at, x in enumerate(names) if x.endswith("-packages")), len(path))

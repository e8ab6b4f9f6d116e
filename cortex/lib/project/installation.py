"""Runs a project's shell script and installs its requirements, in an environment of their own.

    installs/<hash>/        a virtual environment that also sees the server's packages
    installs/<hash>/done    written last; holds the format's version

The hash covers all that the result depends on, so an unchanged project installs nothing.
"""

import hashlib
import importlib
import importlib.metadata
import os
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path

from filelock import FileLock

from cortex.lib.errors import UserCodeError
from cortex.lib.log import logger
from cortex.lib.project.import_path import first_package_folder
from cortex.lib.spec.api_spec import Dependencies
from cortex.lib.storage.local import explained

FORMAT_VERSION = "1"
MAX_FILES = 1000


def install_dependencies(project: Path, files: Dependencies, cache: Path) -> None:
    if (project / files.conda).is_file():
        logger.warning("%s is not installed; put those packages in the image", files.conda)
    script, requirements = (
        path if path.is_file() else None for path in (project / files.shell, project / files.pip)
    )
    if script is None and requirements is None:
        return
    with explained(cache):
        home = cache / "installs" / _key(project, script, requirements)
        home.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{home}.lock"):
            done = home / "done"
            if done.is_file() and done.read_bytes() == FORMAT_VERSION.encode():
                logger.info("the project's dependencies are unchanged; not installing them again")
            else:
                _install(project, script, requirements, home)
                done.write_text(FORMAT_VERSION)
    _activate(home)


def _key(project: Path, script: Path | None, requirements: Path | None) -> str:
    digest = hashlib.sha256(os.fsencode(f"{sys.prefix} {sys.version} {_server_requirements()}"))
    if script:  # it may write to the project's folder
        digest.update(os.fsencode(project) + b"\0" + script.read_bytes())
    for path in _named_files(requirements, project) if requirements else ():
        with path.open("rb") as file:
            while chunk := file.read(1024**2):
                digest.update(chunk)
        digest.update(b"\0")
    return digest.hexdigest()[:32]


def _named_files(requirements: Path, project: Path) -> Iterator[Path]:
    """It, and the local files that it names: further lists, wheels and packages' sources."""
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
                        named = sorted(_sources(Path(place)))
                    else:
                        named = [Path(os.path.normpath(place))] if os.path.isfile(place) else []
                    found += [x for x in named if x not in found][: MAX_FILES - len(found)]


def _sources(package: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(package):
        inner[:] = [name for name in inner if name != "build" and not name.startswith(".")]
        yield from (Path(folder, name) for name in names if name.endswith((".py", ".toml", ".cfg")))


def _install(project: Path, script: Path | None, requirements: Path | None, home: Path) -> None:
    shutil.rmtree(home, ignore_errors=True)
    _run([sys.executable, "-m", "venv", str(home)], "making an environment", project, os.environ)
    servers = sys.path[first_package_folder(sys.path) :]
    (_packages(home) / "server.pth").write_text("".join(f"{entry}\n" for entry in servers))
    # One process has one NumPy, so the project's packages must suit the server too.
    (home / "cortex-serve-needs.txt").write_text("\n".join(_server_requirements()))
    constraints = f"{(home / 'cortex-serve-needs.txt').as_uri()} {os.getenv('PIP_CONSTRAINT', '')}"
    environ = {
        **os.environ,
        "PATH": _path_with(home),
        "VIRTUAL_ENV": str(home),
        "PIP_CONSTRAINT": constraints.strip(),
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_NO_INPUT": "1",
    }
    if script:
        copy = home / script.name  # a carriage return would become part of each line's last word
        text = script.read_bytes()
        tidy = text.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        copy.write_bytes(tidy)
        command = [shutil.which("bash") or "sh", "-e", str(script if tidy == text else copy)]
        _run(command, f"running {script.name}", project, environ)
    if requirements:
        command = [str(home / "bin/python"), "-m", "pip", "install", "-r", str(requirements)]
        _run(command, f"installing {requirements.name}", project, environ)


def _run(command: list[str], doing: str, project: Path, environ: Mapping[str, str]) -> None:
    """Its output goes to our log's stream."""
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
        raise UserCodeError(f"{doing} failed with status {status}; its output is above")


def _server_requirements() -> list[str]:
    listed = importlib.metadata.requires("cortex-serve") or ()
    return [line for line in listed if "extra ==" not in line]


def _packages(home: Path) -> Path:
    paths = {"base": str(home), "platbase": str(home)}
    return Path(sysconfig.get_path("purelib", "posix_prefix", paths))


def _path_with(home: Path) -> str:
    return os.pathsep.join([str(home / "bin"), os.environ.get("PATH", os.defpath)])


def _activate(home: Path) -> None:
    """Its packages come after the standard library, and before the server's."""
    before = list(sys.path)
    site.addsitedir(str(_packages(home)))
    added = [entry for entry in sys.path if entry not in before]
    first = first_package_folder(before)
    sys.path[:] = [*before[:first], *added, *before[first:]]
    importlib.invalidate_caches()
    os.environ["PATH"] = _path_with(home)

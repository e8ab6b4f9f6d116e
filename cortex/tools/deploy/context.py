"""Writes a build context: our Dockerfile, and after it a stage with the project."""

import json
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

from cortex.core.dependencies import named_files, server_needs, tidy_script
from cortex.lib.errors import StorageError
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.download import download
from cortex.lib.storage.local import translate_os_errors
from cortex.lib.storage.stores import Stores
from cortex.tools.deploy.packages import requirements_of
from cortex.tools.deploy.project_files import CONTEXT_MARK
from cortex.tools.deploy.shipment import Parcel, Shipment, is_program, lay_out
from cortex.tools.deploy.stored_spec import LAID_OUT, stored_spec
from cortex.tools.deploy.wheel import write_wheel

_PIP = "PIP_CONSTRAINT=/app/packages/server-needs.txt"


def write_context(
    shipment: Shipment,
    folder: Path,
    stores: Stores,
    base: str,
    variants: Sequence[str],
    extras: Collection[str],
) -> None:
    """An earlier context there is replaced. Raises StartError."""
    spec = stored_spec(shipment, LAID_OUT)
    for note in spec.notes:
        logger.warning("%s", note)
    with translate_os_errors(folder):
        _clear(folder)
        lay_out(shipment, folder, partial(_copy, stores))
        stages = _our_stages(base, write_wheel(folder), variants)
        steps = _steps(shipment, folder, requirements_of(extras))
        stage = [f"FROM {variants[-1]}", "USER 0", "WORKDIR /app/project", *steps]
        path = spec.write_in(folder).relative_to(folder)
        stage += ["USER 65532:65532", f"ENV CORTEX_API_SPEC=/app/{path}"]
        (folder / "Dockerfile").write_text(stages + "\n".join(stage) + "\n")
        for each in folder.rglob("*"):  # whatever the umask, another user is to read them
            each.chmod(0o755 if each.stat().st_mode & 0o100 else 0o644)


def _clear(folder: Path) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)  # the files in it are made readable by all
    if any(folder.iterdir()) and not (folder / CONTEXT_MARK).is_file():
        raise StorageError(f"{folder} holds files that `cortex image` did not write; name another")
    (folder / CONTEXT_MARK).write_text("`cortex image` replaces everything in this folder.\n")
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != CONTEXT_MARK:
            path.unlink()
    (folder / ".gitignore").write_text("*\n")


def _copy(stores: Stores, parcel: Parcel, folder: Path) -> None:
    if parcel.files:
        source = parcel.files[0].url
        download(stores.of(source), parcel.files, folder, urls.shown(source))
    for entry in filter(is_program, parcel.files):
        (folder / entry.name).chmod(0o755)


def _our_stages(base: str, wheel: str, variants: Sequence[str]) -> str:
    """Only those that are needed, as some builders run every stage. Each variant is on the last."""
    _, *stages = re.split(r"(?m)^(?=FROM )", Path(__file__).with_name("Dockerfile").read_text())
    by_name = {stage.split()[3]: stage.rstrip() + "\n\n" for stage in stages}
    text = f"ARG BASE={base}\n\n"
    text += by_name["build"].replace("ARG SOURCE=.", f"ARG SOURCE={wheel}") + by_name["base"]
    for below, variant in zip(["base", *variants], variants, strict=False):
        text += by_name[variant].replace("FROM base", f"FROM {below}")
    return text


def _steps(shipment: Shipment, folder: Path, extras: Sequence[str]) -> Iterator[str]:
    """What changes least comes first, so that a change of code installs nothing again."""
    project, packages = folder / "project", folder / "packages"
    listed = [x.spec.predictor.code.dependencies for x in shipment.apis if x.spec.predictor.code]
    scripts, lists, condas = (
        sorted({name for each in listed if (project / (name := getattr(each, key))).is_file()})
        for key in ("shell", "pip", "conda")
    )
    for name in condas:
        logger.warning("%s is not installed; put those packages in the --base image", name)
    packages.mkdir()
    (packages / "server-needs.txt").write_text(server_needs(None) + "\n")
    yield "COPY packages /app/packages"
    if extras:
        (packages / "extras.txt").write_text("\n".join(extras) + "\n")
        yield _run("pip", "install", "-r", "/app/packages/extras.txt")
    is_entangled = bool(scripts) or any(_needs_the_project(project, name) for name in lists)
    if is_entangled:
        yield "COPY project /app/project"
    for name in scripts:
        (project / name).write_bytes(tidy_script((project / name).read_bytes()))
        yield _run("HOME=/root", "bash", "-e", f"./{name}")
    for at, name in enumerate(lists):
        if not is_entangled:
            shutil.copyfile(project / name, packages / f"requirements-{at}.txt")
        path = f"./{name}" if is_entangled else f"/app/packages/requirements-{at}.txt"
        yield _run("pip", "install", "-r", path)
    if shipment.models:
        yield "COPY models /app/models"
    if not is_entangled:
        yield "COPY project /app/project"


def _needs_the_project(project: Path, requirements: str) -> bool:
    return len(list(named_files(project / requirements, project))) > 1


def _run(*words: str) -> str:
    """With no shell, so a file's name stays a name."""
    return "RUN " + json.dumps(["env", _PIP, *words])
